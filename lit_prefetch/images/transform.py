"""``ImageTransform``: a transform that says what it needs of an image before the image is decoded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from PIL import Image

from lit_prefetch._core.sample import Size, empty_images
from lit_prefetch.images import _kernel
from lit_prefetch.images.decode import Decoded, convert
from lit_prefetch.images.view import View


class ImageTransform(ABC):
    """The base of transforms for the tuned path. A subclass defines ``views``, and draws from ``sample_rng()``.

    Set ``thread_safe = True`` on the class if several threads may call it at once.
    """

    @abstractmethod
    def views(self, size: Size) -> Sequence[View]:
        """The views to cut from an upright image of this (height, width)."""

    def finish(self, images: list[torch.Tensor]) -> Any:
        """The result, from a uint8 tensor of 3 x H x W for each view. By default the one image, or the list."""
        return images[0] if len(images) == 1 else images

    def reduction(self, size: Size) -> int:
        """1, 2, 4 or 8: by how much the decode may be reduced. It must not depend on a draw, for caches keep it."""
        return 1

    def __call__(self, image: Image.Image | torch.Tensor | np.typing.ArrayLike) -> Any:
        """Transform a Pillow image, a uint8 array (H x W x C) or a uint8 tensor (C x H x W)."""
        if isinstance(image, Image.Image):
            image = np.array(convert(image, "RGB"))
        elif isinstance(image, torch.Tensor) and image.ndim == 3:
            image = image.permute(1, 2, 0).numpy()
        pixels = np.atleast_3d(image)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
            raise TypeError(f"{self!r} takes a grey or RGB uint8 image, not {pixels.dtype} of {pixels.shape}")
        pixels = np.require(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels, requirements=["C", "W"])
        views = self.views(size := (pixels.shape[0], pixels.shape[1]))
        images = [empty_images(1, view.size)[0] for view in views]
        _kernel.cut(Decoded(pixels, 1, size), 1, views, images)
        return self.finish(images)


def is_tuned(transform: object) -> TypeGuard[ImageTransform]:
    """A subclass with a ``__call__`` of its own wants that to run."""
    return isinstance(transform, ImageTransform) and type(transform).__call__ is ImageTransform.__call__
