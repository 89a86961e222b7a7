"""The images of Parquet files as ``Records``, from row groups that are kept with an offset for each row."""

import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._utils import files
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._labels import Cells, Labels, column_names, numbered, numbered_by_file
from lit_prefetch.datasets._parquet.groups import Group, ParquetShards, Unpacking
from lit_prefetch.datasets.records import Place, Record, ShardRecords, read_many


def _tagged(cell: object) -> tuple[bytes, bytes]:
    """Return ``B`` and an image's bytes, or ``P`` and its path, or ``-``."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return b"B", cell
    if isinstance(cell, str):
        return b"P", cell.encode()
    return b"-", b""


def _write(group: Group, batches: Iterator[Any], target: IO[bytes]) -> None:
    """Write the number of rows, each row's edge in the file, and then the tagged rows."""
    edges = [target.seek(8 * (group.rows + 2))]
    for batch in batches:
        for cell in batch.column(0).to_pylist():
            tag, content = _tagged(cell)
            edges.append(edges[-1] + target.write(tag) + target.write(content))
    target.seek(0)
    target.write(np.array([group.rows, *edges], "<i8").tobytes())


def _edges(path: str) -> NDArray[np.int64]:
    count = int.from_bytes(files.read(path, 0, 8), "little")
    return np.frombuffer(files.read(path, 8, min(os.path.getsize(path), 8 * (count + 2))), "<i8")


IMAGES = Unpacking("parquet-images-v1", _write)


def labels_of(shards: ParquetShards, label: str | Sequence[str] | None, classes: Sequence[Any] | None) -> Labels:
    names = column_names(label)
    columns = {name: Cells() for name in names}
    for table in in_parallel(lambda shard: shard.read_columns(list(columns)), shards.all if names else [], "Labels"):
        for name, cells in columns.items():
            for chunk in table.column(name).chunks:
                cells.add(chunk.to_pylist())
    if isinstance(label, str):
        stated = {shard.class_names(label) for shard in shards.all}
        if len(stated) > 1:
            raise DataError(f"the files of {shards.files[0]} differ in the class names of {label!r}")
        class_names = stated.pop()
        if class_names:
            return numbered_by_file(columns[label], label, class_names, classes, shards.where)
    return numbered(columns, label, classes, len(shards), shards.where)


class ParquetImageRecords(ShardRecords):
    thread_safe = True
    known_code = True
    may_name_files = True

    def __init__(self, shards: ParquetShards, image: str, targets: NDArray[Any]) -> None:
        self._shards = shards
        self.store = shards.store
        self._image = image
        self.targets = targets
        self._files: dict[Group, tuple[str, NDArray[np.int64]]] = {}

    def __len__(self) -> int:
        return len(self._shards)

    def _unpack(self, group: Group) -> None:
        path = self._shards.unpacked(group, IMAGES)
        self._files[group] = (path, _edges(path))

    def __getitem__(self, index: int) -> Record:
        return self.many([index])[0]

    def many(self, indices: Sequence[int]) -> list[Record]:
        places = self._shards.locate_in_groups(indices)
        packed = list(dict.fromkeys(group for group, _ in places if group not in self._files))
        in_parallel(self._unpack, packed, "Unpacking", self._shards.threads_for(packed))
        unpacked = [(*self._files[group], row) for group, row in places]
        rows = read_many(self.store, [(path, edges.item(row), edges.item(row + 1)) for path, edges, row in unpacked])
        records = list[Record]()
        for index, (group, _), row in zip(indices, places, rows, strict=True):
            if row[:1] not in (b"B", b"P"):
                raise DataError(f"{self.where(index)} holds no image's bytes or path in {self._image!r}")
            source = row[1:] if row[:1] == b"B" else files.beside(group.shard.path, row[1:].decode())
            records.append((source, self.label(index)))
        return records

    def spans(self, indices: Sequence[int]) -> list[Span]:
        """Row groups are not read ahead. But a loader asks this once for each batch, so here it can be warned."""
        self._shards.warn_of_scattered_rows(indices, IMAGES)
        return []

    def label(self, index: int) -> Any:
        value = self.targets[index]
        return value.copy() if isinstance(value, np.ndarray) else int(value)

    def places(self, indices: Sequence[int]) -> list[Place]:
        return self._shards.places(indices, self._image)

    def where(self, index: int) -> str:
        return self._shards.where(index)

    def fingerprint(self) -> str:
        return digest(self._shards.fingerprint().encode(), np.ascontiguousarray(self.targets))
