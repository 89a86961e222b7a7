"""``TarRecords`` and ``TarImages``: WebDataset shards, read by sample number."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch._utils.traits import TraitOf
from lit_prefetch.datasets._base import BuiltIn, Transform
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.datasets._shards import MAX_INFLATED, MAX_SAMPLE, MAX_SHARDS, write_indexes
from lit_prefetch.datasets._tar.samples import TarImageRecords, TarShards
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.images.view import MAX_PIXELS


def _all(index: int, endings: Sequence[str]) -> Sequence[str]:
    return endings


class TarRecords(BuiltIn):
    """A dict for each sample of WebDataset shards, by the members' endings, with ``__key__`` and ``__url__``.

    ``cls`` members become numbers, ``txt`` text and ``json`` its value. All others stay bytes: nothing is unpickled.

    Members with the same name up to the first dot are one sample. A gzip shard is inflated once into the cache folder.

    Args:
        files: A path, a folder, a glob, a brace pattern such as ``train-{000..127}.tar``, a list of these, or a
            ``.txt`` file that names them. Local or fsspec; plain or gzip.
        transform: A function of the dict.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        max_sample: The largest member that is read.
        max_shards: The most files that a brace pattern may name.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    thread_safe = TraitOf("transform")
    known_code = TraitOf("transform")

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        max_inflated: int | str = MAX_INFLATED,
        max_sample: int | str = MAX_SAMPLE,
        max_shards: int = MAX_SHARDS,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        shards = TarShards(store, files, max_inflated, max_sample, max_shards)
        self.__shards = shards
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.transform = transform

    def __len__(self) -> int:
        return len(self.__shards)

    def __getitem__(self, index: int) -> Any:
        ((shard, number),) = self.__shards.locate([index])
        record = {"__key__": shard.key(number), "__url__": shard.path, **self.__shards.read([index], _all)[0]}
        return record if self.transform is None else self.transform(record)

    def _start_remote_reads(self, indices: Sequence[int]) -> None:
        self.__shards.store.read_ahead(self.__shards.spans(indices, _all))

    def write_indexes(self) -> list[str]:
        return write_indexes(self.__shards.all)

    def sample_path(self, index: int) -> str:
        return self.__shards.where(index)

    def _hash_of_samples(self) -> str:
        return self.__shards.fingerprint()


class TarImages(ImageRecords):
    """``(image, label)`` for each sample of WebDataset shards.

    Args:
        files: As in ``TarRecords``.
        transform: As in ``ImageFolder``.
        image: The ending of the image's member, such as ``"jpg"``. By default it is the one member that is an image.
        label: A member's ending, such as ``"cls"`` or ``"txt"``, or a key of the ``json`` member. ``None`` gives -1.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        max_sample: The largest member that is read.
        max_shards: The most files that a brace pattern may name.
        max_pixels: A larger image is refused before it is decoded.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        image: str | None = None,
        label: str | None = "cls",
        cache: int | str | None = None,
        max_inflated: int | str = MAX_INFLATED,
        max_sample: int | str = MAX_SAMPLE,
        max_shards: int = MAX_SHARDS,
        max_pixels: int = MAX_PIXELS,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        shards = TarShards(store, files, max_inflated, max_sample, max_shards)
        self.__shards = shards
        super().__init__(TarImageRecords(shards, image, label), transform, cache=cache, max_pixels=max_pixels)
        self.files = shards.files
        self.records_per_file = shards.records_per_file

    def write_indexes(self) -> list[str]:
        return write_indexes(self.__shards.all)

    @cached_property
    def targets(self) -> NDArray[Any]:
        """Every label. The first use reads each sample's label member."""
        runs = (range(first, min(len(self), first + 1024)) for first in range(0, len(self), 1024))
        return np.array([label for run in runs for label in self._current_records().labels(run)])
