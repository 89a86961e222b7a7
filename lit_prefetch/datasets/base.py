"""What the built-in datasets share: how they describe themselves, and how they load an image."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.sample import claim_image, finished
from lit_prefetch.images.cache import ImageCache, parse_bytes
from lit_prefetch.images.crops import CenterCrop, Crop, RandomResizedCrop
from lit_prefetch.images.decode import Decoded, Encoded, upright
from lit_prefetch.images.render import View, render, stored_box

Transform = Callable[[Any], Any]


class BuiltIn(Dataset[Any], ABC):
    transform: Transform | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample_path(self, index: int) -> str:
        """Where a sample comes from, for messages."""

    @abstractmethod
    def _fingerprint(self) -> str:
        """A hash that changes with the list of samples, and not with where they are mounted."""

    def _suits_threads(self) -> bool:
        own_code = type(self).__getitem__.__module__.startswith("lit_prefetch.")
        return own_code and (self.transform is None or type(self.transform) in (RandomResizedCrop, CenterCrop))

    def _checked(self, index: int) -> int:
        number, size = operator.index(index), len(self)
        if not -size <= number < size:
            raise IndexError(f"index {index} is out of range for {size} samples")
        return number % size


class Images(BuiltIn):
    """A dataset of encoded images. A built-in crop takes the tuned path; other transforms get Pillow's."""

    def __init__(self, transform: Transform | None, cache: int | str | None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        self.transform = transform
        self._cache = None if cache is None else ImageCache(parse_bytes("cache", cache))

    @abstractmethod
    def _image_bytes(self, index: int) -> bytes: ...

    @cached_property
    def image_sizes(self) -> NDArray[np.int32]:
        """Each image's upright (height, width). The first use reads every file."""
        sizes = np.ones((len(self), 2), np.int32)

        def fill(start: int) -> None:
            for index in range(start, len(self), 8):
                try:
                    sizes[index] = Encoded(self._image_bytes(index), "").size
                except (DataError, OSError):
                    continue  # It is reported, or replaced, when it is loaded.

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fill, range(8)))
        return sizes

    def _image(self, index: int, data: bytes | None = None) -> Any:
        crop = self.transform if type(self.transform) in (RandomResizedCrop, CenterCrop) else None
        image, view = self._decode(index, data, crop if isinstance(crop, Crop) else None)
        finished("decode")
        if view is not None:
            return render(image, view, claim_image(view.size))
        pixels = upright(image.pixels, image.orientation)
        if self.transform is None:
            return torch.from_numpy(pixels.copy()).permute(2, 0, 1)
        return self.transform(Image.fromarray(pixels))

    def _decode(self, index: int, data: bytes | None, crop: Crop | None) -> tuple[Decoded, View | None]:
        cache = self._cache
        image = None if cache is None else cache.get(index)
        if image is not None and image.shrink == (crop._shrink(image.size) if crop else 1):
            return image, crop._choose(image.size, image.shrink, image.orientation) if crop else None
        data = self._image_bytes(index) if data is None else data
        finished("read")
        encoded = Encoded(data, self.sample_path(index))
        size, shrink = encoded.size, crop._shrink(encoded.size) if crop else 1
        view = crop._choose(size, shrink, encoded.orientation) if crop else None
        if cache is not None and cache.has_room(3 * size[0] * size[1] // shrink**2):
            image = encoded.decode(shrink)
            cache.put(index, image)
            return image, view
        rows = None if view is None else stored_box(view, size, encoded.orientation, shrink)[1]
        return encoded.decode(shrink, rows), view
