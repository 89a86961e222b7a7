"""Follow a nested index down to its files of records."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._table.json_records import JSON_LINES, Records, json_lines, parse_json, store_records
from lit_prefetch.datasets._table.options import TableOptions
from lit_prefetch.datasets._table.record_file import RecordFile
from lit_prefetch.datasets._table.text import TextFile, open_text
from lit_prefetch.datasets._table.text_scan import has_cached_offsets, scan_text

MAX_LEVELS = 8
# A `.json` file is read whole, and is often one line. It may be so many times `max_line`.
_LINES_IN_A_JSON_FILE = 16

Opener = Callable[[], RecordFile]


def _read_json(text: TextFile) -> tuple[int, list[Any]]:
    path = text.path
    limit = _LINES_IN_A_JSON_FILE * text.max_line
    if os.path.getsize(text.readable) > limit:
        raise DataError(
            f"{path} is past the limit of {limit:,} bytes for a JSON file, which is {_LINES_IN_A_JSON_FILE} times "
            "that for a line; use JSON Lines, or raise max_line"
        )
    index = parse_json(text.decoded(files.read(text.readable, text.start), 1), path)
    level, entries = (index.get("index_level"), index.get("list")) if isinstance(index, dict) else (None, None)
    if type(level) is not int or level < 1 or not isinstance(entries, list):
        raise DataError(f'{path} must look like {{"index_level": 2, "list": ["part-0.txt"]}}')
    if level > MAX_LEVELS:
        raise DataError(f"{path}: index_level is {level}, past the limit of {MAX_LEVELS}")
    return level, entries


def _with_places(path: str, entries: list[Any]) -> Records:
    return ((f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1))


def _leaves(store: Store, path: str, level: int, above: tuple[str, ...], options: TableOptions) -> Iterator[Opener]:
    """Yield a function for each file of records, which opens it."""
    real = path if files.is_url(path) else os.path.realpath(path)
    if real in above:
        raise DataError(f"the index has a cycle: {' -> '.join((*above, real))}")
    if len(above) >= MAX_LEVELS:
        raise DataError(f"{path} is nested past the limit of {MAX_LEVELS} levels")
    text = partial(open_text, store, path, options.encoding, options.max_line)
    ending = files.ending(path)
    children: Records
    if ending == ".json" and has_cached_offsets(store, path, options):  # Only level 1 has them.
        yield lambda: store_records(store, path, lambda: _with_places(path, _read_json(text())[1]), options)
        return
    if ending == ".json":
        level, entries = _read_json(text())
        children = _with_places(path, entries)
        if level == 1:
            file = store_records(store, path, lambda: _with_places(path, entries), options)
            yield lambda: file
            return
    elif level > 1:
        children = [(f"{path}, line {number}", name) for number, name in text().lines()]
    elif ending in JSON_LINES:
        yield lambda: store_records(store, path, lambda: json_lines(text()), options)
        return
    else:
        yield lambda: scan_text(store, path, options)
        return
    for where, name in children:
        child = store.path(files.beside(path, name)) if isinstance(name, str) else None
        if child is None or not store.find(child):
            raise FileNotFoundError(f"{where}: there is no file {name!r} beside it; check the name and index_level")
        yield from _leaves(store, child, level - 1, (*above, real), options)


def record_files(store: Store, path: str, options: TableOptions) -> list[RecordFile]:
    if not store.find(path):
        raise FileNotFoundError(f"there is no index file {path}")
    # The whole tree is checked before the first text file, which may be long, is scanned.
    openers = list(_leaves(store, path, 1, (), options))
    return in_parallel(lambda opener: opener(), openers, "Indexing")
