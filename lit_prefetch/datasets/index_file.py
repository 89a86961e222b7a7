"""``IndexFile``: records listed in text or JSON files."""

import codecs
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError, parse_bytes
from lit_prefetch._utils.keys import digest
from lit_prefetch._utils.shares import Parts
from lit_prefetch._utils.traits import TraitOf
from lit_prefetch.datasets._base import Transform
from lit_prefetch.datasets._table.dialect import TableOptions
from lit_prefetch.datasets._table.index_tree import record_files
from lit_prefetch.datasets._table.text import MAX_LINE
from lit_prefetch.datasets._table.text_scan import index_column
from lit_prefetch.datasets.image_records import ImageRecords, RecordsSetting
from lit_prefetch.datasets.records import Record, Records, read_many
from lit_prefetch.images.crops import CenterCrop
from lit_prefetch.images.view import MAX_PIXELS


class _IndexRecords(Records):
    """Each record's label is the dict of its fields."""

    thread_safe = True
    known_code = True

    def __init__(self, store: Store, path: str, options: TableOptions, path_prefix: str, prompt_prefix: str) -> None:
        self.path = path
        self.fields = options.fields
        self.path_prefix = path_prefix
        self.prompt_prefix = prompt_prefix
        self._options = options
        self._path_field = options.path_field
        self._files = record_files(store, path, options)
        self.store = store
        self.records_per_file = np.array(list(map(len, self._files)), np.int64)
        self._parts = Parts(self.records_per_file)
        if not len(self):
            raise DataError(f"{path} holds no records")
        self._remote = files.is_url(path) or files.is_url(str(self[0][0]))

    def spans(self, indices: Sequence[int]) -> list[Span]:
        return [(str(path), 0, None) for path, _ in self.many(indices)] if self._remote else []

    def __len__(self) -> int:
        return self._parts.total

    def __getitem__(self, index: int) -> Record:
        return self.many([index])[0]

    def many(self, indices: Sequence[int]) -> list[Record]:
        return [(files.beside(self.path, str(record[self._path_field])), record) for record in self.labels(indices)]

    def label(self, index: int) -> dict[str, Any]:
        return self.labels([index])[0]

    def labels(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if not indices:
            return []
        places = [(self._files[part], number) for part, number in self._parts.locate(indices)]
        lines = read_many(self.store, [file.span(number) for file, number in places])
        return [self._record(file.values(number, line)) for (file, number), line in zip(places, lines, strict=True)]

    def _record(self, values: list[Any]) -> dict[str, Any]:
        record = dict(zip(self.fields, values, strict=True))
        if self.path_prefix:
            record[self._path_field] = files.join(self.path_prefix, str(record[self._path_field]))
        if self.prompt_prefix and "prompt" in record:
            record["prompt"] = f"{self.prompt_prefix}{record['prompt']}"
        return record

    def column(self, field: str) -> NDArray[Any]:
        return index_column(self._files, self._options, self.fields.index(field))

    def fingerprint(self) -> str:
        return digest(self.records_per_file, np.array([file.offsets.checksum for file in self._files], np.int64))


class IndexFile(ImageRecords):
    """A dict for each record of an index. With ``image_size`` or a ``transform`` it has the ``image`` too.

    Only the offsets of the records are kept in memory. The path is in the field ``img_path``, or else in
    the first field.

    The last field may contain the delimiter, and spaces around a field are dropped. An index that is replaced during a
    run is an error.

    A ``.json`` index is ``{"index_level": L, "list": [...]}``. At level 1 the list holds records: lines, lists or
    dicts. At level 2 it names text files of records. Each further level, up to 8, adds a layer of files that name
    files. A name is relative to the file that holds it.

    Args:
        path: A text, CSV, TSV, JSON Lines or JSON file, local or a URL.
        fields: The names of each record's fields, in the order of the columns unless a header names them.
        delimiter: Any string. The default is a comma, and a tab in a ``.tsv``.
        path_prefix: A folder or URL to join each path to. A relative result is read from the index's folder.
        prompt_prefix: Text to put before the field ``prompt``.
        image_size: Resize and centre-crop each image to this size, unless a ``transform`` is given.
        transform: A built-in crop, or any function of a Pillow image.
        encoding: For files that are neither UTF-8 nor UTF-16.
        header: Whether the first line is a header. By default it is one if it names the fields.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        max_pixels: A larger image is refused before it is decoded.
        max_line: The longest line or record of a text file, such as ``"1GB"``.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    thread_safe = TraitOf("_ImageRecords__records", "transform")
    known_code = TraitOf("_ImageRecords__records", "transform")
    path = RecordsSetting[str]()
    path_prefix = RecordsSetting[str]()
    prompt_prefix = RecordsSetting[str]()
    fields = RecordsSetting[tuple[str, ...]]()
    records_per_file = RecordsSetting[NDArray[np.int64]]()
    _samples_are_dicts = True

    def __init__(
        self,
        path: files.PathLike,
        fields: Sequence[str] = ("img_path", "prompt"),
        delimiter: str | None = None,
        path_prefix: files.PathLike = "",
        *,
        prompt_prefix: str = "",
        image_size: int | Sequence[int] | None = None,
        transform: Transform | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        cache: int | str | None = None,
        max_pixels: int = MAX_PIXELS,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        if isinstance(fields, str) or not fields or len(set(fields)) != len(fields):
            raise ValueError(f"fields must be a list of different names, not {fields!r}")
        if delimiter is not None and (not delimiter or "\n" in delimiter):
            raise ValueError(f"delimiter must be some text without a line break, not {delimiter!r}")
        if encoding is not None:
            codecs.lookup(encoding)
        if transform is None and image_size is not None:
            transform = CenterCrop(image_size, min(image_size) if isinstance(image_size, Sequence) else image_size)
        path_field = "img_path" if "img_path" in fields else fields[0]
        options = TableOptions(
            tuple(fields), path_field, delimiter, encoding, header, parse_bytes("max_line", max_line)
        )
        store = Store(storage_options, retries, read_timeout, disk_cache)
        prefix = store.path(path_prefix) if files.is_url(str(path_prefix)) else str(path_prefix)
        records = _IndexRecords(store, store.path(path), options, prefix, prompt_prefix)
        if transform is not None:
            store.check_cached(len(records), records.spans)
        super().__init__(records, transform, cache=cache, max_pixels=max_pixels)

    @cached_property
    def targets(self) -> NDArray[Any] | None:
        """The field ``label`` of every record, if there is one. Samplers read it."""
        return self._current_records().column("label") if "label" in self.fields else None
