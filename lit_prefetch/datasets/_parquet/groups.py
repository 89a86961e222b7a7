"""Parquet can be read only a row group at a time. So each is unpacked into the cache folder when it is first needed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from lit_prefetch._adapters.pyarrow import arrow
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import derive, digest
from lit_prefetch.datasets._parquet.shard import Limits, ParquetShard, Wanted
from lit_prefetch.datasets._patterns import Files, Format
from lit_prefetch.datasets._shards import ShardSet

MAX_ROW_GROUP = "2GiB"
_PARQUET = Format("Parquet", (".parquet", ".pq"))
# The groups that a process unpacks at once have so many bytes, unless one is larger. Each takes several times its size.
_BYTES_AT_ONCE = 48 << 20
_MAX_THREADS = 16
# A first batch gets a warning if it downloads many groups or most of the data, for a small part of their rows.
_FEW_GROUPS = 4
_FEW_BYTES = 16 << 20
_SMALL_PART = 1 / 8


class Group(NamedTuple):
    shard: ParquetShard
    number: int

    @property
    def rows(self) -> int:
        return int(self.shard.records_per_group[self.number])


class Unpacking(NamedTuple):
    """A format in the cache folder."""

    kind: str
    # Writes a group from its record batches.
    write: Callable[[Group, Iterator[Any], IO[bytes]], None]


class _MemoryBudget:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._taken = 0

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + size <= _BYTES_AT_ONCE)
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


_budget = _MemoryBudget()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_budget.reset)


class ParquetShards(ShardSet[ParquetShard]):
    """``columns`` are those that are unpacked. ``None`` is all."""

    def __init__(
        self, store: Store, files: Files, wanted: Wanted, columns: list[str] | None, limits: Limits, max_shards: int
    ) -> None:
        super().__init__(
            store, files, _PARQUET, max_shards, lambda path: ParquetShard(store, path, wanted, columns, limits)
        )
        self.records_per_group = np.array([rows for shard in self.all for rows in shard.records_per_group], np.int64)
        self._columns = columns
        self._has_seen_a_batch = False

    def locate_in_groups(self, indices: Sequence[int]) -> list[tuple[Group, int]]:
        places = []
        for shard, number in self.locate(indices):
            ((group, row),) = shard.groups.locate([number])
            places.append((Group(shard, group), row))
        return places

    def _kind(self, unpacking: Unpacking) -> str:
        return f"{unpacking.kind}/{derive(repr(self._columns)):016x}"

    def unpacked(self, group: Group, unpacking: Unpacking) -> str:
        shard, number = group

        def build(target: IO[bytes]) -> None:
            with _budget.taking(shard.stated_size(number)):
                unpacking.write(group, shard.batches(number), target)
                # Otherwise each thread that has unpacked a group keeps several times its size.
                arrow().default_memory_pool().release_unused()

        kind = self._kind(unpacking)
        return self.store.derived(shard.path, kind, build, part=f"#{number}", version=shard.version)

    def threads_for(self, groups: Sequence[Group]) -> int:
        """Return how many threads can be unpacking these groups at once. Each thread keeps some memory of its own."""
        largest = max((group.shard.stated_size(group.number) for group in groups), default=0)
        return min(_MAX_THREADS, _BYTES_AT_ONCE // max(1, largest))

    def warn_of_scattered_rows(self, indices: Sequence[int], unpacking: Unpacking) -> None:
        """Call with each batch. Only the first can make the user wait for most of the data."""
        if self._has_seen_a_batch:
            return
        self._has_seen_a_batch = True
        kind = self._kind(unpacking)
        remote = {group for group, _ in self.locate_in_groups(indices) if is_url(group.shard.path)}
        packed = [group for group in remote if not self.store.find_derived(group.shard.path, kind, f"#{group.number}")]
        size = sum(group.shard.stated_size(group.number) for group in packed)
        rows = sum(group.rows for group in packed)
        are_many = len(packed) > _FEW_GROUPS or 2 * rows > len(self)
        if are_many and size > _FEW_BYTES and len(indices) < _SMALL_PART * rows:
            warn(
                f"a batch of {len(indices)} rows waits for {len(packed)} of {len(self.records_per_group)} row groups "
                f"({size / 1e6:,.0f} MB), as Parquet can be downloaded only a row group at a time. To start sooner, "
                "shuffle a few groups at a time with sampler=samplers.RowGroups(), or write smaller row groups"
            )

    def fingerprint(self) -> str:
        return digest(self.records_per_file, np.array([shard.version.size for shard in self.all], np.int64))
