"""Read the records of a set of TFRecord shards."""

import importlib
from collections import deque
from collections.abc import Iterator, Sequence

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import parse_bytes
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._patterns import Files, Format
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets._shards import ShardSet, too_large
from lit_prefetch.datasets._tfrecord.shard import Shard


class TFRecordShards(ShardSet[Shard]):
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
        super().__init__(store, files, Format("TFRecord"), max_shards, lambda path: Shard(store, path, inflated_limit))
        self._is_remote = any(is_url(shard.plain) for shard in self.all)

    def _spans(self, places: Sequence[tuple[Shard, int]]) -> list[Span]:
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
