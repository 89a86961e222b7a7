"""``ImageRecords``: the one image dataset. Folders, index files and shards differ only in their records."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.sample import Indexed, claim_image, mark_phase
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage import files
from lit_prefetch.datasets.base import BuiltIn, Transform, checked_index
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images import _kernel
from lit_prefetch.images.cache import ImageCache, parse_bytes
from lit_prefetch.images.decode import Decoded, Encoded, upright
from lit_prefetch.images.transform import is_tuned


class ImageRecords(BuiltIn):
    """``(image, label)`` for each record. An ``ImageTransform`` takes the tuned path; others get a Pillow image.

    Args:
        records: A ``Records``, or any sequence of ``(bytes or path, label)``.
        transform: Without one, the image is a uint8 tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"``.
    """

    thread_safe = TraitOf("records", "transform")
    known_code = TraitOf("records", "transform")

    def __init__(self, records: Indexed, transform: Transform | None = None, *, cache: int | str | None = None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        self.records = records if isinstance(records, Records) else AnySequence(records)
        self.transform = transform
        self._cache = None if cache is None else ImageCache(parse_bytes("cache", cache))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        tuned = self.transform if is_tuned(self.transform) else None
        image: Encoded | Decoded | None = None if self._cache is None else self._cache.get(index)
        if isinstance(image, Decoded) and image.shrink == (shrink := tuned.reduction(image.size) if tuned else 1):
            label = self.records.label(index)
        else:
            image, label = self._read(index)
            shrink = tuned.reduction(image.size) if tuned else 1
            if self._cache is not None and self._cache.has_room(3 * image.size[0] * image.size[1] // shrink**2):
                self._cache.put(index, image := image.decode(shrink))
        if tuned is not None:
            views = tuned.views(image.size)
            _kernel.cut(image, shrink, views, images := [claim_image(view.size) for view in views])
            return tuned.finish(images), label
        pixels = upright((image.decode() if isinstance(image, Encoded) else image).pixels, image.orientation)
        mark_phase("decode")
        if self.transform is None:
            return torch.from_numpy(pixels.copy()).permute(2, 0, 1), label
        return self.transform(Image.fromarray(pixels)), label

    @cached_property
    def image_sizes(self) -> NDArray[np.int32]:
        """Each image's upright (height, width). The first use reads every file."""
        sizes = np.ones((len(self), 2), np.int32)

        def fill(start: int) -> None:
            for index in range(start, len(self), 8):
                try:
                    sizes[index] = self._read(index)[0].size
                except (DataError, OSError):
                    continue  # It is reported, or replaced, when it is loaded.

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fill, range(8)))
        return sizes

    @property
    def cache_budget(self) -> int:
        return 0 if self._cache is None else self._cache.budget

    def sample_path(self, index: int) -> str:
        return self.records.where(index)

    def fingerprint(self) -> str:
        return self.records.fingerprint()

    def _read(self, index: int) -> tuple[Encoded, Any]:
        source, label = self.records[index]
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source) if type(self).sample_path is ImageRecords.sample_path else self.sample_path(index)
            data = files.read(name)
        elif isinstance(source, bytes | bytearray | memoryview):
            # A user's `where` may read the record a second time.
            name, data = f"record {index}" if isinstance(self.records, AnySequence) else self.sample_path(index), source
        else:
            raise TypeError(f"record {index} must hold an image file's bytes or path, not {type(source).__name__}")
        mark_phase("read")
        return Encoded(bytes(data), name), label
