"""Follow a nested index down to its files of records."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import files
from lit_prefetch._storage.store import Store, in_parallel
from lit_prefetch.datasets._table.json_records import json_lines, store_records
from lit_prefetch.datasets._table.record_file import Options, RecordFile
from lit_prefetch.datasets._table.text import listed_names, read_text
from lit_prefetch.datasets._table.text_scan import scan_text

MAX_LEVELS = 8


def _read_json(store: Store, path: str, options: Options) -> tuple[int, list[Any]]:
    try:
        index = json.loads(read_text(store, path, options.encoding))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise DataError(f"{path}: the JSON is nested too deeply") from None
    level, entries = (index.get("index_level"), index.get("list")) if isinstance(index, dict) else (None, None)
    if type(level) is not int or level < 1 or not isinstance(entries, list):
        raise DataError(f'{path} must look like {{"index_level": 2, "list": ["part-0.txt"]}}')
    if level > MAX_LEVELS:
        raise DataError(f"{path}: index_level is {level}, past the limit of {MAX_LEVELS}")
    return level, entries


def _leaves(
    store: Store, path: str, level: int, above: tuple[str, ...], options: Options
) -> Iterator[tuple[str, Iterable[tuple[str, object]] | None]]:
    real = path if files.is_url(path) else os.path.realpath(path)
    if real in above:
        raise DataError(f"the index has a cycle: {' -> '.join((*above, real))}")
    store.note_listing(path)
    if len(above) >= MAX_LEVELS:
        raise DataError(f"{path} is nested past the limit of {MAX_LEVELS} levels")
    if path.lower().endswith(".json"):
        level, entries = _read_json(store, path, options)
        if level == 1:
            yield path, ((f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1))
            return
        children = [(name, f"{path}, entry {number}") for number, name in enumerate(entries, 1)]
    elif level == 1:
        yield path, json_lines(store, path, options.encoding) if path.lower().endswith((".jsonl", ".ndjson")) else None
        return
    else:
        children = listed_names(store, path, options.encoding)
    for name, where in children:
        child = store.path(files.beside(path, name)) if isinstance(name, str) else None
        if child is None or not store.find(child):
            raise FileNotFoundError(f"{where}: there is no file {name!r} beside it; check the name and index_level")
        yield from _leaves(store, child, level - 1, (*above, real), options)


def record_files(store: Store, path: str, options: Options) -> list[RecordFile]:
    if not store.find(path):
        raise FileNotFoundError(f"there is no index file {path}")
    # The whole tree is checked before the first file of records, which may be long, is scanned.
    found = [
        leaf if records is None else store_records(store, leaf, records, options)
        for leaf, records in _leaves(store, path, 1, (), options)
    ]
    return in_parallel(
        lambda leaf: scan_text(store, leaf, options) if isinstance(leaf, str) else leaf, found, "Indexing"
    )
