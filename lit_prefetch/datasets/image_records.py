"""``ImageRecords``: the one image dataset. Folders, index files and shards differ only in their records."""

from collections.abc import Sequence
from functools import cached_property
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.batch_buffer import BatchBuffer
from lit_prefetch._core.errors import check_int
from lit_prefetch._core.overrides import method_of
from lit_prefetch._core.sample import Indexed
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage.secrets import shown
from lit_prefetch.datasets._attributes import (
    RECORDS,
    RECORDS_TOKEN,
    PublicName,
    PublicRecords,
    current_records,
    set_records,
)
from lit_prefetch.datasets._base import BuiltIn, Transform, checked_index
from lit_prefetch.datasets._images.reader import ImageReader
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._context import current
from lit_prefetch.images.cache import ImageCache, cache_from
from lit_prefetch.images.view import MAX_PIXELS


class ImageRecords(BuiltIn):
    """``(image, label)`` for each record. An ``ImageTransform`` crops before decoding; others get a Pillow image.

    Args:
        records: A ``Records``, or any sequence of ``(bytes or path, label)``.
        transform: Without one, the image is a uint8 tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_pixels: A larger image is refused before it is decoded.
    """

    thread_safe = TraitOf(RECORDS, "transform")
    known_code = TraitOf(RECORDS, "transform")
    records = PublicRecords[Records](Records)
    cache = PublicName[ImageCache | None](ImageCache, NoneType)
    _builtin_gives_dicts = False

    def __init__(
        self,
        records: Indexed,
        transform: Transform | None = None,
        *,
        cache: int | str | None = None,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        records = records if isinstance(records, Records) else AnySequence(records)
        set_records(self, records)
        self.transform = transform
        self._builtin_cache = cache_from(cache)
        self._builtin_max_pixels = check_int("max_pixels", max_pixels)
        cpu_backend()  # Check the kernel now, so that forked workers inherit the result.

    def __len__(self) -> int:
        return len(current_records(self))

    def __getitem__(self, index: int) -> Any:
        return method_of(self, ImageRecords.load)(index)

    def load(self, index: int, defer: bool = False) -> Any:
        """The sample at ``index``. ``defer`` is accepted and ignored."""
        return image_reader(self).sample(checked_index(index, len(self)))

    @cached_property
    def image_sizes(self) -> NDArray[np.int32]:
        """Each image's upright (height, width). The first use reads every file."""
        return image_reader(self).sizes(len(self))

    def sample_path(self, index: int) -> str:
        return shown(current_records(self).where(index))

    def fingerprint(self) -> str:
        return image_reader(self).records.fingerprint()

    def read_ahead(self, indices: Sequence[int]) -> None:
        image_reader(self).prefetch(indices)

    # Loaders use the `ImageReader` itself. These two stay for programs that call them.

    @property
    def loads_in_runs(self) -> bool:
        return image_reader(self).reads_runs_natively()

    def load_run(self, run: dict[int, int], key: int, position: int, buffer: BatchBuffer) -> list[Any] | None:
        return image_reader(self).read_run(run, key, position, buffer)


def own_cache(dataset: ImageRecords) -> ImageCache | None:
    return dataset._builtin_cache


def image_reader(dataset: ImageRecords) -> ImageReader:
    has_own_path = type(dataset).sample_path is not ImageRecords.sample_path
    cache = own_cache(dataset)
    return ImageReader(
        records=current_records(dataset),
        cache=current.cache if cache is None else cache,
        records_token=None if cache is None else vars(dataset).get(RECORDS_TOKEN),
        transform=dataset.transform,
        own_path=dataset.sample_path if has_own_path else None,
        gives_dicts=dataset._builtin_gives_dicts,
        max_pixels=dataset._builtin_max_pixels,
    )
