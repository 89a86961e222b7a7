"""One pass over a text index, which checks every record and notes where each is."""

import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from lit_prefetch._adapters.pyarrow import compute, joined
from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.keys import derive
from lit_prefetch.datasets._table.delimited import DelimitedFile
from lit_prefetch.datasets._table.options import Options
from lit_prefetch.datasets._table.record_file import (
    WORTH_CACHING,
    Offsets,
    RecordFile,
    compact,
    load_offsets,
    offsets_in,
)
from lit_prefetch.datasets._table.text import open_text


def _kind(version: int, options: Options) -> str:
    return f"text-scan-v{version}/{derive(options.cache_key()):016x}"


def stored_offsets(store: Store, path: str, options: Options, version: int = 2) -> Offsets | None:
    stored = store.find_derived(path, _kind(version, options))
    with suppress(zipfile.BadZipFile, ValueError, EOFError, OSError):  # One of version 1 has no check beside it.
        return None if stored is None else load_offsets(stored)
    return None


def cached_offsets(store: Store, path: str, options: Options, scan: Callable[[], Offsets]) -> Offsets:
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
            stored = store.derived(path, _kind(2, options), lambda file: file.write(checked_scan().dumps()))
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
        stripped, _ = joined(compute("utf8_trim_whitespace", rows.texts))
        checksum = zlib.crc32(stripped, checksum)
    return offsets_in(readable, np.concatenate(starts), np.concatenate(lengths), checksum, file.layout.dialect)


def scan_text(store: Store, path: str, options: Options) -> RecordFile:
    text = open_text(store, path, options.encoding, options.max_line)
    file = DelimitedFile(text, options)
    offsets = stored_offsets(store, path, options, version=1)
    # An earlier release chose the wrong columns for some files.
    if offsets is None or offsets.dialect != file.layout.dialect:
        offsets = cached_offsets(store, path, options, lambda: _scan(file, text.readable))
    return RecordFile(text, offsets)
