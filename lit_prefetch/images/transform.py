"""``ImageTransform``: a transform that says what it needs of an image before the image is decoded."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._fusing.deferred import undecoded_picture
from lit_prefetch.images.decode import Decoded, convert
from lit_prefetch.images.picture import Picture, PictureTransform
from lit_prefetch.images.view import View


class ImageTransform(PictureTransform):
    """The base of transforms that crop before decoding. A subclass defines ``views``, and draws from ``sample_rng()``.

    Set ``thread_safe = True`` on the class if several threads may call it at once.
    """

    @abstractmethod
    def views(self, size: Size) -> Sequence[View]:
        """The views to cut from an upright image of this (height, width)."""

    def finish(self, images: list[torch.Tensor]) -> Any:
        """The result, from a uint8 tensor of 3 x H x W for each view. By default the one image, or the list."""
        return images[0] if len(images) == 1 else images

    def from_picture(self, picture: Picture) -> Any:
        return self.finish(picture.tensors(self.views(picture.size)))

    def __call__(self, image: Image.Image | torch.Tensor | np.typing.ArrayLike) -> Any:
        """Transform a Pillow image, a uint8 array (H x W x C) or a uint8 tensor (C x H x W)."""
        if isinstance(image, Image.Image):
            picture = undecoded_picture(image)
            if picture is not None:
                return self.from_picture(picture)
            image = np.asarray(convert(image, "RGB"))
        elif isinstance(image, torch.Tensor) and image.ndim == 3:
            image = image.permute(1, 2, 0).numpy()
        pixels = np.atleast_3d(image)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
            raise TypeError(f"{self!r} takes a grey or RGB uint8 image, not {pixels.dtype} of {pixels.shape}")
        pixels = np.require(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels, requirements=["C"])
        return self.from_picture(Picture(Decoded(pixels, 1, (pixels.shape[0], pixels.shape[1]))))
