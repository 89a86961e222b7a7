"""Rows of Parquet files, one by one or a batch at a time, from row groups that are kept as Arrow files."""

import itertools
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any

import torch

from lit_prefetch._adapters import pyarrow
from lit_prefetch._adapters.pyarrow import arrow
from lit_prefetch._utils.batch_reader import CannotGather
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.file_versions import FileVersion, local_version
from lit_prefetch._utils.keys import Indices
from lit_prefetch._utils.shares import Parts
from lit_prefetch._utils.typed_values import typed
from lit_prefetch.datasets._gather.arrow_rows import ArrowRows, Selection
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


ROWS = Unpacking("parquet-rows-v1", _write)


def _number_types(fields: Iterable[Any]) -> dict[str, Any]:
    """Return the type of each column of numbers, and for a struct another such dict."""
    found = {}
    for field in fields:
        kind = pyarrow.number_type(field.type)
        found[field.name] = _number_types(pyarrow.struct_fields(field.type)) if kind is None else kind
    return found


def _add_types(record: dict[str, Any], number_types: dict[str, Any]) -> None:
    for name, kind in number_types.items():
        value = record[name]
        if value is None:
            continue
        if isinstance(kind, dict):
            _add_types(value, kind)
        else:
            record[name] = typed(value, kind)


class _MappedGroup(ArrowRows):
    def __init__(self, path: str) -> None:
        super().__init__(pyarrow.with_nan_for_null(arrow().ipc.open_file(arrow().memory_map(path)).read_all()))
        self.number_types = _number_types(self.table.schema)


@lru_cache(maxsize=128)
def _mapped(path: str, version: FileVersion | None) -> _MappedGroup:
    """``version`` tells a file that was built again from the one that is mapped."""
    return _MappedGroup(path)


class ParquetRows:
    def __init__(self, shards: ParquetShards) -> None:
        self._shards = shards
        self._files: dict[Group, tuple[str, FileVersion | None]] = {}
        self._groups = [Group(shard, number) for shard in shards.all for number in range(len(shard.records_per_group))]
        self._parts = Parts(shards.records_per_group)
        self.can_gather = all(shard.has_plain_columns for shard in shards.all)

    def row(self, index: int) -> dict[str, Any]:
        ((group, row),) = self._shards.locate_in_groups([index])
        mapped = self._mapped(group)
        self._shards.store.record_use()
        record: dict[str, Any] = mapped.table.slice(row, 1).to_pylist()[0]
        _add_types(record, mapped.number_types)
        return record

    def gather(self, indices: Indices) -> dict[str, Any]:
        """Return what default collation makes of these rows."""
        self._shards.warn_of_scattered_rows(indices.tolist(), ROWS)
        by_group = self._parts.shares(indices)
        packed = [self._groups[share.part] for share in by_group if self._groups[share.part] not in self._files]
        in_parallel(self._unpack, packed, "Unpacking", self._shards.threads_for(packed))
        self._shards.store.record_use()
        groups = [self._mapped(self._groups[share.part]) for share in by_group]
        if len({tuple(group.table.column_names) for group in groups}) > 1:
            raise CannotGather
        selections = [group.select(share.indices) for group, share in zip(groups, by_group, strict=True)]
        selection = Selection.joined(by_group, selections)
        batch: dict[str, Any] = {}
        for field in groups[0].table.schema:
            if pyarrow.is_text(field.type):
                batch[field.name] = selection.texts(field.name)
            else:
                batch[field.name] = torch.from_numpy(selection.numbers(field.name))
        return batch

    def _unpack(self, group: Group) -> None:
        path = self._shards.unpacked(group, ROWS)
        self._files[group] = (path, local_version(path))

    def _mapped(self, group: Group) -> _MappedGroup:
        if group not in self._files:
            self._unpack(group)
        return _mapped(*self._files[group])
