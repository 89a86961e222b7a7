"""``ParquetRecords`` and ``ParquetImages``: Parquet files, read by row number.

Parquet can only be read a row group at a time. So each group is unpacked into the cache folder when it is first
needed, once for a node, and its rows are read from there by offset.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters import hugging_face
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import derive, digest
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage import disk_cache
from lit_prefetch._storage import files as paths
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store, in_parallel
from lit_prefetch.datasets._attributes import RecordsSetting
from lit_prefetch.datasets._base import BuiltIn, Parts, Transform
from lit_prefetch.datasets._labels import column_names, numbered
from lit_prefetch.datasets._patterns import Files, shard_paths
from lit_prefetch.datasets._reading import read_many
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.records import Place, Record, ShardRecords


def arrow(module: str = "") -> Any:
    try:
        return import_module(f"pyarrow{module}")
    except ImportError as error:
        raise ImportError("Parquet files need the `parquet` extra: pip install pyarrow") from error


def read_parquet(store: Store, path: str, read: Callable[[Any], Any], footer: object = None) -> Any:
    """Open a Parquet file, and return what ``read`` takes from it."""
    with store.open(path, 1 << 16) as file:
        try:
            return read(arrow(".parquet").ParquetFile(file, metadata=footer))
        except (StorageError, DataError):
            raise
        except (arrow().ArrowException, OSError) as error:
            raise DataError(f"{path} is cut short or damaged, or is no Parquet file ({error})") from None


def require_columns(where: str, present: Sequence[str], wanted: Mapping[str, Sequence[str]]) -> None:
    for option, names in wanted.items():
        if missing := [name for name in names if name not in present]:
            raise DataError(f"{where} has no column {missing[0]!r}; set {option} to one of {list(present)}")


class _File(NamedTuple):
    path: str
    stamp: tuple[int, str]
    footer: Any
    groups: Parts
    # Hugging Face's description of the columns.
    features: dict[str, Any]


class _Files:
    def __init__(self, store: Store, files: Files, wanted: Mapping[str, Sequence[str]]) -> None:
        def describe(path: str) -> _File:
            footer, schema = read_parquet(store, path, lambda file: (file.metadata, file.schema_arrow))
            require_columns(path, schema.names, wanted)
            features = hugging_face.parquet_features(schema.metadata)
            groups = Parts(footer.row_group(n).num_rows for n in range(footer.num_row_groups))
            return _File(path, store.stamp(path), footer, groups, features)

        arrow()
        self.store = store
        self.files = shard_paths(store, files, "Parquet", (".parquet", ".pq"))
        self.all = in_parallel(describe, self.files, "Indexing")
        self.records_per_file = np.array([file.groups.total for file in self.all], np.int64)
        self.parts = Parts(self.records_per_file)

    def locate(self, indices: Sequence[int]) -> list[tuple[int, int, int]]:
        """Each row's file, its group there, and its number in the group."""
        return [(part, *self.all[part].groups.locate([row])[0]) for part, row in self.parts.locate(indices)]

    def where(self, index: int) -> str:
        ((part, row),) = self.parts.locate([index])
        return f"{self.files[part]}, row {row}"

    def unpacked(
        self, part: int, group: int, columns: list[str] | None, kind: str, write: Callable[[Any, IO[bytes]], object]
    ) -> str:
        file = self.all[part]

        def build(target: IO[bytes]) -> None:
            if self.store.stamp(file.path) != file.stamp and not read_parquet(
                self.store, file.path, lambda f: f.metadata.equals(file.footer)
            ):
                raise DataError(f"{file.path} has changed since it was opened; build the dataset again")
            write(
                read_parquet(self.store, file.path, lambda f: f.read_row_group(group, columns, False), file.footer),
                target,
            )

        return disk_cache.derived(f"{file.path}#{group}", file.stamp, f"{kind}/{derive(repr(columns)):016x}", build)

    def fingerprint(self) -> str:
        return digest(self.records_per_file, np.array([file.stamp[0] for file in self.all], np.int64))


def _write_table(table: Any, target: IO[bytes]) -> None:
    with arrow().ipc.new_file(target, table.schema) as writer:
        writer.write_table(table)


@lru_cache(maxsize=128)
def _mapped_table(path: str) -> Any:
    return arrow().ipc.open_file(arrow().memory_map(path)).read_all()


class ParquetRecords(BuiltIn):
    """A dict of plain values for each row of Parquet files.

    Args:
        files: A path, a folder, a glob, a brace pattern, a list of these, or a ``.txt`` file that names them.
        transform: A function of the dict.
        columns: The columns to read. The default is all.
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
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        self._builtin_columns = None if columns is None else column_names(columns)
        found = _Files(
            Store(storage_options, retries, read_timeout, disk_cache), files, {"columns": self._builtin_columns or []}
        )
        self._builtin_files = found
        self.files = found.files
        self.records_per_file = found.records_per_file
        self.transform = transform
        self._builtin_groups: dict[tuple[int, int], str] = {}

    def __len__(self) -> int:
        return self._builtin_files.parts.total

    def __getitem__(self, index: int) -> Any:
        ((part, group, row),) = self._builtin_files.locate([index])
        if (part, group) not in self._builtin_groups:
            self._builtin_groups[part, group] = self._builtin_files.unpacked(
                part, group, self._builtin_columns, "parquet-rows-v1", _write_table
            )
        (record,) = _mapped_table(self._builtin_groups[part, group]).slice(row, 1).to_pylist()
        return record if self.transform is None else self.transform(record)

    def sample_path(self, index: int) -> str:
        return self._builtin_files.where(index)

    def fingerprint(self) -> str:
        return self._builtin_files.fingerprint()


def _tagged(cell: object) -> bytes:
    """Return ``B`` and an image's bytes, or ``P`` and its path, or ``-``."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return b"B" + cell
    if isinstance(cell, str):
        return b"P" + cell.encode()
    return b"-"


def _write_images(table: Any, target: IO[bytes]) -> None:
    """Write the number of rows, each row's edge in the file, and then the tagged rows."""
    rows = [_tagged(cell) for cell in table.column(0).to_pylist()]
    edges = np.cumsum([8 * (len(rows) + 2), *map(len, rows)])
    target.writelines([np.append(len(rows), edges).astype("<i8").tobytes(), *rows])


class _Images(ShardRecords):
    thread_safe = True
    known_code = True

    def __init__(self, files: _Files, image: str, targets: NDArray[Any]) -> None:
        self._files = files
        self.store = files.store
        self._image = image
        self.targets = targets
        self._groups: dict[tuple[int, int], tuple[str, NDArray[np.int64]]] = {}

    def __len__(self) -> int:
        return self._files.parts.total

    def _unpack(self, place: tuple[int, int]) -> None:
        path = self._files.unpacked(*place, [self._image], "parquet-images-v1", _write_images)
        count = int.from_bytes(paths.read(path, 0, 8), "little")
        self._groups[place] = (path, np.frombuffer(paths.read(path, 8, 8 * (count + 2)), "<i8"))

    def __getitem__(self, index: int) -> Record:
        return self.many([index])[0]

    def many(self, indices: Sequence[int]) -> list[Record]:
        places = self._files.locate(indices)
        records = list[Record]()
        packed = {(part, group) for part, group, _ in places if (part, group) not in self._groups}
        in_parallel(self._unpack, sorted(packed), "Unpacking")
        groups = [(*self._groups[part, group], row) for part, group, row in places]
        rows = read_many(self.store, [(path, edges.item(row), edges.item(row + 1)) for path, edges, row in groups])
        for index, (part, _, _), row in zip(indices, places, rows, strict=True):
            if row[:1] not in (b"B", b"P"):
                raise DataError(f"{self.where(index)} holds no image's bytes or path in {self._image!r}")
            source = row[1:] if row[:1] == b"B" else paths.beside(self._files.files[part], row[1:].decode())
            records.append((source, self.label(index)))
        return records

    def label(self, index: int) -> Any:
        value = self.targets[index]
        return value.copy() if isinstance(value, np.ndarray) else int(value)

    def places(self, indices: Sequence[int]) -> list[Place]:
        located = [(self._files.all[part], row) for part, row in self._files.parts.locate(indices)]
        return [(file.path, f"{file.stamp} {row} {self._image!r}") for file, row in located]

    def where(self, index: int) -> str:
        return self._files.where(index)

    def fingerprint(self) -> str:
        return digest(self._files.fingerprint().encode(), np.ascontiguousarray(self.targets))


class ParquetImages(ImageRecords):
    """``(image, label)`` for each row of Parquet files, such as Hugging Face's. It has ``classes`` and ``targets``.

    Args:
        files: As in ``ParquetRecords``.
        transform: As in ``ImageFolder``.
        image: The column of images: Hugging Face's, plain binary, or paths from the file's folder.
        label: As in ``ImageTable``. Class names come from the file's metadata, if they are there.
        classes: As in ``ImageTable``.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    targets = RecordsSetting[NDArray[Any]]()

    def __init__(
        self,
        files: Files,
        transform: Transform | None = None,
        *,
        image: str = "image",
        label: str | Sequence[str] | None = "label",
        classes: Sequence[Any] | None = None,
        cache: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        names = column_names(label)
        found = _Files(store, files, {"image": [image], "label": names})
        tables = in_parallel(
            lambda f: read_parquet(store, f.path, lambda p: p.read(names, False), f.footer), found.all, "Labels"
        )
        columns = {name: [value for table in tables for value in table.column(name).to_pylist()] for name in names}
        stated = (
            {tuple(file.features.get(label, {}).get("names", ())) for file in found.all}
            if isinstance(label, str)
            else {()}
        )
        if len(stated) > 1:
            raise DataError(f"the files of {found.files[0]} differ in the class names of {label!r}")
        own = list(stated.pop())
        if own and isinstance(label, str):
            targets = np.array([-1 if n is None else n for n in columns[label]], np.int64)
            self.classes = own
            if classes is not None and list(classes) != own:
                targets, self.classes = numbered(
                    {label: [own[n] for n in targets]}, label, classes, len(targets), found.where
                )
        else:
            targets, self.classes = numbered(columns, label, classes, found.parts.total, found.where)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        super().__init__(_Images(found, image, targets), transform, cache=cache)
        self.files = found.files
        self.records_per_file = found.records_per_file
