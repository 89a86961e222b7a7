"""``TFRecords`` and ``TFRecordImages``: shards read by record number, without TensorFlow."""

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
from lit_prefetch.datasets._tfrecord.example_proto import parse, value_of
from lit_prefetch.datasets._tfrecord.payloads import ExampleImages, TFRecordShards
from lit_prefetch.datasets.image_records import ImageRecords, RecordsSetting
from lit_prefetch.images.view import MAX_PIXELS


class TFRecords(BuiltIn):
    """A dict of features for each Example or SequenceExample, in plain, gzip or zlib files.

    A feature is an int64 array, a float32 array or a list of bytes, even if it has one value. A feature
    list is a list of those.

    If a feature and a feature list have the same name, the list's key is ``feature_lists/NAME``. Both CRCs are checked
    on every read. A DALI index at ``FILE.idx`` is used if it matches.

    Args:
        files: A path, a folder, a glob, a brace pattern, a list of these, or a ``.txt``, ``.list`` or ``.lst``
            file that names them a line each. Local or fsspec.
        transform: A function of the dict.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        max_sample: The largest record that is read.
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
        shards = TFRecordShards(store, files, max_inflated, max_sample, max_shards)
        self.__shards = shards
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.transform = transform

    def __len__(self) -> int:
        return len(self.__shards)

    def __getitem__(self, index: int) -> Any:
        (payload,) = self.__shards.payloads([index])
        features, sequences = parse(bytes(payload), self.sample_path(index))
        record = {name: value_of(features[name]) for name in sorted(features)}
        for name in sorted(sequences):
            record[f"feature_lists/{name}" if name in features else name] = list(map(value_of, sequences[name]))
        return record if self.transform is None else self.transform(record)

    def _start_remote_reads(self, indices: Sequence[int]) -> None:
        shards = self.__shards
        shards.store.read_ahead(shards.spans(indices))

    def write_indexes(self) -> list[str]:
        return write_indexes(self.__shards.all)

    def sample_path(self, index: int) -> str:
        return self.__shards.where(index)

    def _hash_of_samples(self) -> str:
        return self.__shards.fingerprint()


class TFRecordImages(ImageRecords):
    """``(image, label)`` for each Example.

    Args:
        files: As in ``TFRecords``.
        transform: As in ``ImageFolder``.
        label_offset: Subtracted from each label: 1 turns 1..1000 into 0..999.
        image_key: The feature that holds the image file's bytes.
        label_key: The feature that holds the label. With ``None`` each label is -1.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        max_sample: The largest record that is read.
        max_shards: The most files that a brace pattern may name.
        max_pixels: A larger image is refused before it is decoded.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    image_key = RecordsSetting[str]()
    label_key = RecordsSetting[str | None]()
    label_offset = RecordsSetting[int]()

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        label_offset: int = 0,
        *,
        image_key: str = "image/encoded",
        label_key: str | None = "image/class/label",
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
        shards = TFRecordShards(store, files, max_inflated, max_sample, max_shards)
        self.__shards = shards
        records = ExampleImages(shards, image_key, label_key, label_offset)
        super().__init__(records, transform, cache=cache, max_pixels=max_pixels)
        self.files = shards.files
        self.records_per_file = shards.records_per_file

    def write_indexes(self) -> list[str]:
        return write_indexes(self.__shards.all)

    @cached_property
    def targets(self) -> NDArray[np.int64]:
        """Every label. The first use reads every record."""
        records = self._current_records()
        return np.array([records.label(index) for index in range(len(self))], np.int64)
