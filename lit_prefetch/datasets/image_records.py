"""``ImageRecords``: the one image dataset. Folders, index files and shards differ only in their records."""

import copy
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.dataset_parts import reads_as
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.traits import TraitOf
from lit_prefetch._utils.urls import shown
from lit_prefetch.datasets._base import BuiltIn, Transform
from lit_prefetch.datasets._images.reader import ImageReader
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._cache.cache import ImageCache, cache_from
from lit_prefetch.images._context import current
from lit_prefetch.images._datasets import ImageDataset
from lit_prefetch.images.view import MAX_PIXELS

T = TypeVar("T")


class RecordsSetting(Generic[T]):
    """Declares a plain instance attribute, such as ``targets``, that the dataset's records also have.

    The value lives in the instance's ``__dict__``, so a copy has its own. ``_current_records`` passes it on.
    """

    def __set_name__(self, owner: type["ImageRecords"], name: str) -> None:
        self._name = name
        owner._records_settings = (*owner._records_settings, name)

    def __get__(self, dataset: "ImageRecords | None", owner: type | None = None) -> T:
        # Python calls this only through the class or through `super()`, or before the records are set.
        return self if dataset is None else getattr(dataset._current_records(), self._name)  # type: ignore[return-value]


class ImageRecords(BuiltIn, ImageDataset):
    """``(image, label)`` for each record. An ``ImageTransform`` crops before decoding; others get a Pillow image.

    Args:
        records: A ``Records``, or any sequence of ``(bytes or path, label)``.
        transform: Without one, the image is a uint8 tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_pixels: A larger image is refused before it is decoded.
    """

    thread_safe = TraitOf("_ImageRecords__records", "transform")
    known_code = TraitOf("_ImageRecords__records", "transform")
    # The names of the class's `RecordsSetting` attributes.
    _records_settings: tuple[str, ...] = ()
    _samples_are_dicts = False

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
        self.__records = records if isinstance(records, Records) else AnySequence(records)
        # It tells these records from any others in the cache.
        self.__records_token = uuid.uuid4().hex
        for name in self._records_settings:
            vars(self)[name] = getattr(self.__records, name)
        self.transform = transform
        self.__cache = cache_from(cache)
        self.__max_pixels = check_int("max_pixels", max_pixels)
        cpu_backend()  # Check the kernel now, so that forked workers inherit the result.

    def __len__(self) -> int:
        return len(self._current_records())

    def __getitem__(self, index: int) -> Any:
        return self._image_reader().sample(index)

    @cached_property
    def image_sizes(self) -> NDArray[np.int32]:
        """Each image's upright (height, width). The first use reads every file."""
        return self._image_reader().sizes()

    def sample_path(self, index: int) -> str:
        return shown(self._current_records().where(index))

    def _hash_of_samples(self) -> str:
        return str(self._current_records().fingerprint())

    def _start_remote_reads(self, indices: Sequence[int]) -> None:
        self._image_reader().prefetch(indices)

    def _own_image_cache(self) -> ImageCache | None:
        return self.__cache

    def _file_reader(self) -> ImageReader | None:
        return self._image_reader() if reads_as(self, ImageRecords) else None

    def _current_records(self) -> Any:
        """Return the records, with any setting that was assigned since the last call."""
        attributes = vars(self)
        for name in self._records_settings:
            if name in attributes and attributes[name] is not getattr(self.__records, name):
                # Copies of the dataset share the records, so change a copy of them.
                records = copy.copy(self.__records)
                setattr(records, name, attributes[name])
                self.__records = records
        return self.__records

    def _image_reader(self) -> ImageReader:
        has_own_path = type(self).sample_path is not ImageRecords.sample_path
        return ImageReader(
            records=self._current_records(),
            count=len(self),
            cache=current.cache if self.__cache is None else self.__cache,
            records_token=None if self.__cache is None else self.__records_token,
            transform=self.transform,
            own_path=self.sample_path if has_own_path else None,
            gives_dicts=self._samples_are_dicts,
            max_pixels=self.__max_pixels,
        )
