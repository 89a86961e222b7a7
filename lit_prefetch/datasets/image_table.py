"""``ImageTable``: a table of file names and labels."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import files
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch.datasets._attributes import RecordsSetting
from lit_prefetch.datasets._base import Transform
from lit_prefetch.datasets._images.path_records import PathRecords
from lit_prefetch.datasets._labels import column_names, numbered
from lit_prefetch.datasets._table import columns as tables
from lit_prefetch.datasets.image_records import ImageRecords

_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")


def _file_names(table: tables.Columns, column: str, suffix: str) -> list[str]:
    names = []
    for row, cell in enumerate(table.values[column]):
        name = "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
        if not name or ("E+" in name and _ROUNDED_ID.fullmatch(name)):
            problem = f"is {name}, an id that a spreadsheet has rounded; save it as text" if name else "is empty"
            raise DataError(f"{table.where(row)}: {column!r} {problem}")
        names.append(name if name.lower().endswith(suffix.lower()) else name + suffix)
    return names


class ImageTable(ImageRecords):
    """``(image, label)`` for each row of a table. It has ``classes`` and ``targets``.

    Args:
        table: A CSV, TSV, JSON Lines or Parquet file, local or a URL; or a DataFrame.
        transform: As in ``ImageFolder``.
        path: The column of file names.
        label: The column of labels. Whole numbers from 0 stay as they are, and names are numbered in sorted
            order. A list of columns gives a float32 vector, and ``None`` gives -1.
        root: The folder or URL of the images. The default is the table's own folder.
        suffix: Added to each name that does not end in it, such as ``".jpg"``.
        classes: The names or numbers to number by, so that a split which lacks a class keeps the labels.
        encoding: For text files that are neither UTF-8 nor UTF-16.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    root = RecordsSetting[str]()
    targets = RecordsSetting[NDArray[Any]]()

    def __init__(
        self,
        table: Any,
        transform: Transform | None = None,
        *,
        path: str,
        label: str | Sequence[str] | None,
        root: files.PathLike = "",
        suffix: str = "",
        classes: Sequence[Any] | None = None,
        encoding: str | None = None,
        cache: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        wanted = {"path": [path], "label": column_names(label)}
        if isinstance(table, str | os.PathLike):
            file = store.path(table)
            store.note_listing(file)
            found = tables.of_file(store, file, wanted, encoding)
            root = root or os.path.dirname(file.partition("?")[0])
        elif hasattr(table, "columns"):
            found = tables.of_frame(table, wanted)
        else:
            raise TypeError(f"table must be a file or a DataFrame, not {type(table).__name__}")
        if not (names := _file_names(found, path, suffix)):
            raise DataError("the table has no rows")
        targets, self.classes = numbered(found.values, label, classes, len(names), found.where)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        super().__init__(PathRecords(store, store.path(root).rstrip("/"), names, targets), transform, cache=cache)
