"""Passes over a text index: one that checks every record and notes where it is, and one for a whole column."""

import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import derive
from lit_prefetch.datasets._labels import Cells
from lit_prefetch.datasets._table.delimited import DelimitedFile
from lit_prefetch.datasets._table.dialect import TableOptions
from lit_prefetch.datasets._table.record_file import (
    WORTH_CACHING,
    Offsets,
    RecordFile,
    compact,
    load_offsets,
    offsets_in,
)
from lit_prefetch.datasets._table.text import open_text


def _column(file: RecordFile, options: TableOptions, field: int) -> NDArray[Any]:
    file.check_unchanged()
    if file.offsets.dialect is None:
        return np.array([json.loads(line)[field] for _, line in file.text.lines()])
    cells = Cells()
    for rows in DelimitedFile(file.text, options).rows([field]):
        cells.add(rows.columns[0])
    # Records that were added at the end since are not the dataset's.
    return cells.for_rows(np.array([cell.strip() for cell in cells.distinct]))[: len(file)]


def index_column(files: Sequence[RecordFile], options: TableOptions, field: int) -> NDArray[Any]:
    return np.concatenate([_column(file, options, field) for file in files if len(file)])


def _kind(options: TableOptions) -> str:
    return f"text-scan-v2/{derive(options.cache_key()):016x}"


def has_cached_offsets(store: Store, path: str, options: TableOptions) -> bool:
    return store.find_derived(path, _kind(options)) is not None


def cached_offsets(store: Store, path: str, options: TableOptions, scan: Callable[[], Offsets]) -> Offsets:
    """A long file is scanned once for a node, and its offsets are kept in the cache folder."""
    version = store.version(path)
    scanned = []

    def checked_scan() -> Offsets:
        scanned.append(scan())
        if not is_url(path):  # A remote one is scanned in a copy.
            store.check_unchanged(path, version)
        return scanned[0]

    stored = None
    if version.size >= WORTH_CACHING:
        with suppress(disk_cache.Unavailable):
            stored = store.derived(path, _kind(options), lambda file: file.write(checked_scan().dumps()))
    if scanned:
        return scanned[0]
    return checked_scan() if stored is None else load_offsets(stored)


def _scan(file: DelimitedFile, readable: str) -> Offsets:
    starts = [np.zeros(0, np.uint8)]
    lengths = [np.zeros(0, np.uint8)]
    checksum = 0
    for rows in file.rows([]):
        starts.append(compact(rows.starts))
        lengths.append(compact(rows.lengths))
        checksum = zlib.crc32("".join(map(str.strip, rows.texts)).encode(), checksum)
    return offsets_in(readable, np.concatenate(starts), np.concatenate(lengths), checksum, file.layout.dialect)


def scan_text(store: Store, path: str, options: TableOptions) -> RecordFile:
    text = open_text(store, path, options.encoding, options.max_line)
    file = DelimitedFile(text, options)
    return RecordFile(text, cached_offsets(store, path, options, lambda: _scan(file, text.readable)))
