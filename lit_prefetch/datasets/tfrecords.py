"""``TFRecords`` and ``TFRecordImages``: shards read by record number, without TensorFlow."""

import glob
import importlib
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch._core.sample import mark_phase
from lit_prefetch._core.traits import KeptOn, TraitOf
from lit_prefetch._storage import files as storage
from lit_prefetch.datasets.base import BuiltIn, Parts, Transform
from lit_prefetch.datasets.example_proto import parse, value_of
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.reading import read_many
from lit_prefetch.datasets.records import Record, Records
from lit_prefetch.datasets.shard import Shard
from lit_prefetch.datasets.text import listed_names
from lit_prefetch.images.cache import parse_bytes

Files = storage.PathLike | Sequence[storage.PathLike]


def _glob(pattern: str) -> list[str]:
    if not storage.is_url(pattern):
        return glob.glob(pattern, recursive=True)
    fs, inner = storage.filesystem(pattern)
    return [fs.unstrip_protocol(name) for name in fs.glob(inner)]


def _shard_paths(path: str, may_list: bool = True) -> list[str]:
    if not storage.is_file(path):
        pattern = os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path
        found = [name for name in _glob(pattern) if not name.endswith(".idx") and storage.is_file(name)]
        if not found:
            raise FileNotFoundError(f"no TFRecord file matches {path}")
        return sorted(found)
    if may_list and path.lower().endswith((".txt", ".list", ".lst")):
        return [shard for name, _ in listed_names(path) for shard in _shard_paths(storage.beside(path, name), False)]
    return [path]


class TFRecords(BuiltIn):
    """A dict of features for each Example or SequenceExample, in plain, gzip or zlib files.

    A feature is an int64 array, a float32 array or a list of bytes, even if it has one value. A feature
    list is a list of those.

    Args:
        files: A path, a folder, a glob, a list of these, or a ``.txt``, ``.list`` or ``.lst`` file that
            names them a line each. Local or fsspec.
        transform: A function of the dict.
        max_inflated: The most that one compressed file may inflate to in the cache folder.
    """

    thread_safe = TraitOf("transform")
    known_code = TraitOf("transform")

    def __init__(self, files: Files, transform: Transform | None = None, *, max_inflated: int | str = "16GiB") -> None:
        for module in ("google.protobuf", "google_crc32c"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ImportError(
                    "TFRecord files need the `tfrecord` extra: pip install protobuf google-crc32c"
                ) from error
        given = [files] if isinstance(files, str | os.PathLike) else list(files)
        self.files = [path for entry in given for path in _shard_paths(storage.absolute(entry))]
        if not self.files:
            raise DataError(f"{files!r} names no TFRecord file")
        self.transform = transform
        self._shards = [Shard(path, parse_bytes("max_inflated", max_inflated)) for path in self.files]
        self.records_per_file = np.array([len(shard) for shard in self._shards], np.int64)
        self._parts = Parts(self.records_per_file)

    def __len__(self) -> int:
        return self._parts.total

    def __getitem__(self, index: int) -> Any:
        features, sequences = parse(self.payload(index), self.sample_path(index))
        mark_phase("read")
        record = {name: value_of(features[name]) for name in sorted(features)}
        for name in sorted(sequences):
            record[f"feature_lists/{name}" if name in features else name] = list(map(value_of, sequences[name]))
        mark_phase("decode")
        return record if self.transform is None else self.transform(record)

    def payload(self, index: int) -> bytes:
        """The bytes of a record, checked against its CRC."""
        return bytes(self.payloads([index])[0])

    def payloads(self, indices: Sequence[int]) -> list[memoryview]:
        places = [(self._shards[part], number) for part, number in self._parts.locate(indices)]
        records = read_many([shard.plain for shard, _ in places], [shard.span(number) for shard, number in places])
        return [shard.payload(number, record) for (shard, number), record in zip(places, records, strict=True)]

    def sample_path(self, index: int) -> str:
        ((part, number),) = self._parts.locate([index])
        return self._shards[part].where(number)

    def fingerprint(self) -> str:
        return digest(*(part for shard in self._shards for part in (shard.edges, shard.content_mark())))


class ExampleImages(Records):
    thread_safe = known_code = True

    def __init__(self, shards: TFRecords, image_key: str, label_key: str, label_offset: int) -> None:
        self.shards, self.image_key, self.label_key, self.label_offset = shards, image_key, label_key, label_offset
        # Those read so far, so that a cached image costs no read.
        self._stored_labels = np.full(len(shards), -1, np.int64)

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return self._parsed(index, self.shards.payloads([index])[0])

    def many(self, indices: Sequence[int]) -> list[Record]:
        return list(map(self._parsed, indices, self.shards.payloads(indices)))

    def _parsed(self, index: int, payload: bytes | memoryview) -> tuple[bytes, int]:
        where = self.where(index)
        features, _ = parse(payload, where)
        values = []
        for option, kind in (("image_key", "bytes"), ("label_key", "ints")):
            key = getattr(self, option)
            if key not in features:
                raise DataError(f"{where} has no {key!r}; set {option} to one of {', '.join(sorted(features))}")
            found = getattr(features[key], kind).value
            if len(found) != 1:
                raise DataError(f"{where}: {key!r} holds {len(found)} values of {kind}, not one; check {option}")
            values.append(found[0])
        data, label = values[0], values[1] - self.label_offset
        if label < 0 <= values[1]:
            raise DataError(f"{where} has the label {values[1]}, which label_offset={self.label_offset} makes negative")
        self._stored_labels[index] = values[1]
        return data, label

    def label(self, index: int) -> int:
        stored = int(self._stored_labels[index])
        return self[index][1] if stored < max(0, self.label_offset) else stored - self.label_offset

    def where(self, index: int) -> str:
        return self.shards.sample_path(index)

    def fingerprint(self) -> str:
        return self.shards.fingerprint()


class TFRecordImages(ImageRecords):
    """``(image, label)`` for each Example. ``files`` is as in ``TFRecords``, the rest as in ``ImageFolder``.

    Args:
        label_offset: Subtracted from each label: 1 turns 1..1000 into 0..999.
    """

    image_key, label_key, label_offset = KeptOn[str]("records"), KeptOn[str]("records"), KeptOn[int]("records")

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
    ) -> None:
        shards = TFRecords(files, max_inflated=max_inflated)
        super().__init__(ExampleImages(shards, image_key, label_key, label_offset), transform, cache=cache)
        self.files, self.records_per_file = shards.files, shards.records_per_file

    @cached_property
    def targets(self) -> NDArray[np.int64]:
        """Every label. The first use reads every record."""
        return np.array([self.records.label(index) for index in range(len(self))], np.int64)
