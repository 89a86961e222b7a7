"""Read the records of a set of TFRecord shards: as bytes, or as ``Records`` of images."""

import importlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError, parse_bytes
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._patterns import Files, Format
from lit_prefetch.datasets._shards import ShardSet, too_large
from lit_prefetch.datasets._tfrecord.example_proto import features_of, value_of
from lit_prefetch.datasets._tfrecord.shard import TFRecordShard
from lit_prefetch.datasets.records import Place, Record, ShardRecords, read_many


class TFRecordShards(ShardSet[TFRecordShard]):
    def __init__(
        self, store: Store, files: Files, max_inflated: int | str, max_sample: int | str, max_shards: int
    ) -> None:
        for module in ("google.protobuf", "google_crc32c"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ImportError(
                    "TFRecord files need the `tfrecord` extra: pip install protobuf google-crc32c"
                ) from error
        inflated_limit = parse_bytes("max_inflated", max_inflated)
        self._max_sample = parse_bytes("max_sample", max_sample)
        super().__init__(
            store, files, Format("TFRecord"), max_shards, lambda path: TFRecordShard(store, path, inflated_limit)
        )
        self._is_remote = any(is_url(shard.plain) for shard in self.all)

    def _spans(self, places: Sequence[tuple[TFRecordShard, int]]) -> list[Span]:
        spans: list[Span] = []
        for shard, number in places:
            path, start, stop = shard.span(number)
            if stop - start > self._max_sample:
                raise too_large(shard.where(number), stop - start, self._max_sample)
            spans.append((path, start, stop))
        return spans

    def payloads(self, indices: Sequence[int]) -> Iterator[memoryview]:
        """Each is checked as it is asked for, and then let go of. Its parser so finds it in the CPU's cache."""
        places = self.locate(indices)
        records = deque(read_many(self.store, self._spans(places)))
        return (shard.payload(number, records.popleft()) for shard, number in places)

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return self._spans(self.locate(indices)) if self._is_remote else []

    def fingerprint(self) -> str:
        return digest(*(part for shard in self.all for part in (shard.edges, shard.last_checksum())))


class ExampleImages(ShardRecords):
    thread_safe = True
    known_code = True

    def __init__(self, shards: TFRecordShards, image_key: str, label_key: str | None, label_offset: int) -> None:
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
        return len(self.shards)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return self._parsed(index, next(self.shards.payloads([index])))

    def many(self, indices: Sequence[int]) -> list[Record]:
        return list(map(self._parsed, indices, self.shards.payloads(indices)))

    def _parsed(self, index: int, payload: bytes | memoryview) -> tuple[bytes, int]:
        features = features_of(payload, lambda: self.where(index))
        data = self._only_value(index, features, "image_key", "bytes")
        if self.label_key is None:
            return data, UNLABELLED
        feature = features.get(self.label_key)
        if feature is not None and not feature.ints.value and not len(value_of(feature)):  # An Example's null.
            return data, UNLABELLED
        stored = self._only_value(index, features, "label_key", "ints")
        if stored == UNLABELLED and self.label_offset > 0:
            return data, UNLABELLED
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
        return self.shards.places(indices, self.image_key)

    def where(self, index: int) -> str:
        return self.shards.where(index)

    def fingerprint(self) -> str:
        return self.shards.fingerprint()
