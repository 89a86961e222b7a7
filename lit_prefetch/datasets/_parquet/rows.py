"""Rows of Parquet files as dicts, from row groups that are kept as Arrow files."""

import itertools
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from lit_prefetch._adapters.pyarrow import arrow
from lit_prefetch._storage.versions import FileVersion, local_version
from lit_prefetch.datasets._parquet.groups import Group, ParquetShards, Unpacking
from lit_prefetch.datasets._parquet.shard import BATCH_BYTES

_MAGIC = b"ARROW1"


def _joined(batches: Iterator[Any]) -> Iterator[Any]:
    """Join small batches, as finding a row takes longer with each."""
    waiting = []
    size = 0
    for batch in batches:
        waiting.append(batch)
        size += batch.get_total_buffer_size()
        # An Arrow file has one dictionary for a categorical column, so such a group is joined whole.
        if size >= BATCH_BYTES and "dictionary<" not in str(batch.schema.types):
            yield arrow().Table.from_batches(waiting).combine_chunks()
            waiting = []
            size = 0
    if waiting:
        yield arrow().Table.from_batches(waiting).combine_chunks()


def _write(group: Group, batches: Iterator[Any], target: IO[bytes]) -> None:
    tables = _joined(batches)
    first = next(tables)
    with arrow().ipc.new_file(target, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _is_whole(path: str) -> bool:
    with open(path, "rb") as file:
        file.seek(-len(_MAGIC), os.SEEK_END)
        return file.read() == _MAGIC


ROWS = Unpacking("parquet-rows-v1", _write, _is_whole)


@lru_cache(maxsize=128)
def _mapped_table(path: str, version: FileVersion | None) -> Any:
    """``version`` tells a file that was built again from the one that is mapped."""
    return arrow().ipc.open_file(arrow().memory_map(path)).read_all()


class ParquetRows:
    def __init__(self, shards: ParquetShards) -> None:
        self._shards = shards
        self._files: dict[Group, tuple[str, FileVersion | None]] = {}

    def row(self, index: int) -> dict[str, Any]:
        ((group, row),) = self._shards.locate_in_groups([index])
        if group not in self._files:
            path = self._shards.unpacked(group, ROWS)
            self._files[group] = (path, local_version(path))
        self._shards.store.note_use()
        (record,) = _mapped_table(*self._files[group]).slice(row, 1).to_pylist()
        return dict(record)
