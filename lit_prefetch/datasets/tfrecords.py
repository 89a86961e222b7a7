"""``TFRecords`` and ``TFRecordImages``: shards read by record number, without TensorFlow."""

import importlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError, parse_bytes
from lit_prefetch._core.keys import digest
from lit_prefetch._core.overrides import method_of
from lit_prefetch._core.sample import end_phase
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage.files import is_url
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Span, Store, in_parallel
from lit_prefetch.datasets._attributes import PublicName, RecordsSetting, current_records
from lit_prefetch.datasets._base import BuiltIn, Parts, Transform
from lit_prefetch.datasets._patterns import Files, shard_paths
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets._tfrecord.example_proto import features_of, parse, value_of
from lit_prefetch.datasets._tfrecord.shard import Shard
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.records import Place, Record, ShardRecords


class _Shards:
    """The files of a dataset, with their records numbered from file to file."""

    def __init__(self, store: Store, files: Files, max_inflated: int | str) -> None:
        for module in ("google.protobuf", "google_crc32c"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ImportError(
                    "TFRecord files need the `tfrecord` extra: pip install protobuf google-crc32c"
                ) from error
        limit = parse_bytes("max_inflated", max_inflated)
        self.store = store
        self.files = shard_paths(store, files, "TFRecord")
        self.all = in_parallel(lambda path: Shard(store, path, limit), self.files, "Indexing")
        self.records_per_file = np.array([len(shard) for shard in self.all], np.int64)
        self.parts = Parts(self.records_per_file)
        self._is_remote = any(is_url(shard.plain) for shard in self.all)

    def payloads(self, indices: Sequence[int]) -> Iterator[memoryview]:
        """Each is checked as it is asked for, and then let go of. Its parser so finds it in the CPU's cache."""
        places = [(self.all[part], number) for part, number in self.parts.locate(indices)]
        records = deque(read_many(self.store, [shard.span(number) for shard, number in places]))
        return (shard.payload(number, records.popleft()) for shard, number in places)

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return [self.all[part].span(number) for part, number in self.parts.locate(indices)] if self._is_remote else []

    def where(self, index: int) -> str:
        ((part, number),) = self.parts.locate([index])
        return self.all[part].where(number)

    def fingerprint(self) -> str:
        return digest(*(part for shard in self.all for part in (shard.edges, shard.last_checksum())))


class TFRecords(BuiltIn):
    """A dict of features for each Example or SequenceExample, in plain, gzip or zlib files.

    A feature is an int64 array, a float32 array or a list of bytes, even if it has one value. A feature
    list is a list of those.

    Args:
        files: A path, a folder, a glob, a brace pattern, a list of these, or a ``.txt``, ``.list`` or ``.lst``
            file that names them a line each. Local or fsspec.
        transform: A function of the dict.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    thread_safe = TraitOf("transform")
    known_code = TraitOf("transform")
    store = PublicName[Store]()

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        max_inflated: int | str = "16GiB",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        shards = _Shards(Store(storage_options, retries, read_timeout, disk_cache), files, max_inflated)
        self._builtin_shards = shards
        self._builtin_store = shards.store
        self.files = shards.files
        self.records_per_file = shards.records_per_file
        self.transform = transform

    def __len__(self) -> int:
        return self._builtin_shards.parts.total

    def __getitem__(self, index: int) -> Any:
        features, sequences = parse(self.payload(index), self.sample_path(index))
        end_phase("read")
        record = {name: value_of(features[name]) for name in sorted(features)}
        for name in sorted(sequences):
            record[f"feature_lists/{name}" if name in features else name] = list(map(value_of, sequences[name]))
        end_phase("decode")
        return record if self.transform is None else self.transform(record)

    def payload(self, index: int) -> bytes:
        """The bytes of a record, checked against its CRC."""
        return bytes(method_of(self, TFRecords.payloads)([index])[0])

    def payloads(self, indices: Sequence[int]) -> list[memoryview]:
        return list(self._builtin_shards.payloads(indices))

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return self._builtin_shards.spans(indices)

    def read_ahead(self, indices: Sequence[int]) -> None:
        shards = self._builtin_shards
        shards.store.read_ahead(shards.spans(indices))

    def write_indexes(self) -> list[str]:
        return [shard.write_index() for shard in self._builtin_shards.all]

    def sample_path(self, index: int) -> str:
        return self._builtin_shards.where(index)

    def fingerprint(self) -> str:
        return self._builtin_shards.fingerprint()


class ExampleImages(ShardRecords):
    thread_safe = True
    known_code = True

    def __init__(self, shards: _Shards, image_key: str, label_key: str, label_offset: int) -> None:
        self.shards = shards
        self.image_key = image_key
        self.label_key = label_key
        self.label_offset = label_offset
        self.store = shards.store
        # The labels read so far, so that a cached image costs no read.
        self._stored_labels = np.full(len(self), -1, np.int64)

    def __copy__(self) -> "ExampleImages":
        """The copy starts with no stored labels, as it may get another ``label_key``."""
        return ExampleImages(self.shards, self.image_key, self.label_key, self.label_offset)

    def __len__(self) -> int:
        return self.shards.parts.total

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return self._parsed(index, next(self.shards.payloads([index])))

    def many(self, indices: Sequence[int]) -> list[Record]:
        return list(map(self._parsed, indices, self.shards.payloads(indices)))

    def _parsed(self, index: int, payload: bytes | memoryview) -> tuple[bytes, int]:
        features = features_of(payload, lambda: self.where(index))
        data = self._only_value(index, features, "image_key", "bytes")
        stored = self._only_value(index, features, "label_key", "ints")
        label = stored - self.label_offset
        if label < 0 <= stored:
            problem = f"has the label {stored}, which label_offset={self.label_offset} makes negative"
            raise DataError(f"{self.where(index)} {problem}")
        self._stored_labels[index] = stored
        return data, label

    def _only_value(self, index: int, features: dict[str, Any], option: str, kind: str) -> Any:
        key = getattr(self, option)
        if key not in features:
            raise DataError(f"{self.where(index)} has no {key!r}; set {option} to one of {', '.join(sorted(features))}")
        found = getattr(features[key], kind).value
        if len(found) != 1:
            raise DataError(
                f"{self.where(index)}: {key!r} holds {len(found)} values of {kind}, not one; check {option}"
            )
        return found[0]

    def label(self, index: int) -> int:
        stored = int(self._stored_labels[index])
        return self[index][1] if stored < max(0, self.label_offset) else stored - self.label_offset

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return self.shards.spans(indices)

    def places(self, indices: Sequence[int]) -> list[Place]:
        located = [(self.shards.all[part], number) for part, number in self.shards.parts.locate(indices)]
        return [(shard.path, f"{shard.version} {number} {self.image_key!r}") for shard, number in located]

    def where(self, index: int) -> str:
        return self.shards.where(index)

    def fingerprint(self) -> str:
        return self.shards.fingerprint()


class TFRecordImages(ImageRecords):
    """``(image, label)`` for each Example.

    Args:
        files: As in ``TFRecords``.
        transform: As in ``ImageFolder``.
        label_offset: Subtracted from each label: 1 turns 1..1000 into 0..999.
        image_key: The feature that holds the image file's bytes.
        label_key: The feature that holds the label.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    image_key = RecordsSetting[str]()
    label_key = RecordsSetting[str]()
    label_offset = RecordsSetting[int]()

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        label_offset: int = 0,
        *,
        image_key: str = "image/encoded",
        label_key: str = "image/class/label",
        cache: int | str | None = None,
        max_inflated: int | str = "16GiB",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        shards = _Shards(Store(storage_options, retries, read_timeout, disk_cache), files, max_inflated)
        self._builtin_shards = shards
        super().__init__(ExampleImages(shards, image_key, label_key, label_offset), transform, cache=cache)
        self.files = shards.files
        self.records_per_file = shards.records_per_file

    def write_indexes(self) -> list[str]:
        return [shard.write_index() for shard in self._builtin_shards.all]

    @cached_property
    def targets(self) -> NDArray[np.int64]:
        """Every label. The first use reads every record."""
        records = current_records(self)
        return np.array([records.label(index) for index in range(len(self))], np.int64)
