"""``ImageTable``: a table of file names and labels."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import parse_bytes
from lit_prefetch.datasets._base import Transform
from lit_prefetch.datasets._images.files import PathRecords
from lit_prefetch.datasets._labels import column_names, numbered
from lit_prefetch.datasets._table import columns
from lit_prefetch.datasets._table.columns import ImageRows
from lit_prefetch.datasets._table.text import MAX_LINE
from lit_prefetch.datasets.image_records import ImageRecords, RecordsSetting
from lit_prefetch.images.view import MAX_PIXELS


class ImageTable(ImageRecords):
    """``(image, label)`` for each row of a table. It has ``classes`` and ``targets``.

    Args:
        table: A CSV, TSV, JSON Lines or Parquet file, local or a URL; or a DataFrame.
        transform: As in ``ImageFolder``.
        path: The column of file names.
        label: The column of labels. Whole numbers from 0 stay as they are, and names are numbered in sorted
            order. A null or -1 means unlabelled. A list of columns gives a float32 vector, and ``None`` gives -1.
        root: The folder or URL of the images. The default is the table's own folder.
        suffix: Added to each name that does not end in it, such as ``".jpg"``.
        classes: The names or numbers to number by, so that a split which lacks a class keeps the labels.
        encoding: For text files that are neither UTF-8 nor UTF-16.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_pixels: A larger image is refused before it is decoded.
        max_line: The longest line or record of a text file, such as ``"1GB"``.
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
        max_pixels: int = MAX_PIXELS,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        wanted = {"path": [path], "label": column_names(label)}
        if isinstance(table, str | os.PathLike):
            file = store.path(table)
            parts = columns.of_file(store, file, wanted, encoding, parse_bytes("max_line", max_line))
            root = root or files.parent(file)
        elif hasattr(table, "columns"):
            parts = columns.of_frame(table, wanted)
        else:
            raise TypeError(f"table must be a file or a DataFrame, not {type(table).__name__}")
        rows = ImageRows(path, suffix, wanted["label"])
        for part in parts:
            rows.add(part)
        names = rows.names()
        labels = numbered(rows.labels, label, classes, len(rows), rows.where)
        self.classes = labels.classes
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        records = PathRecords(store, files.without_final_slash(store.path(root)), names, labels.targets)
        super().__init__(records, transform, cache=cache, max_pixels=max_pixels)
