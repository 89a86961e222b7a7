"""Follow a nested index down to its files of records. Those of JSON files are written to the cache, a line each."""

import json
import os
import shutil
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._table.dialect import Dialect, TableOptions
from lit_prefetch.datasets._table.layout import too_few_fields
from lit_prefetch.datasets._table.record_file import Offsets, RecordFile, offsets_in
from lit_prefetch.datasets._table.text import TextFile, open_text
from lit_prefetch.datasets._table.text_scan import cached_offsets, has_cached_offsets, scan_text

JSON_LINES = (".jsonl", ".ndjson")
# Each record comes with its place in the file, for messages.
Records = Iterable[tuple[str, object]]


def parse_json(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise DataError(f"{path}, line {first_line}: the JSON is nested too deeply") from None


def json_lines(text: TextFile) -> Iterator[tuple[str, object]]:
    for number, line in text.lines():
        yield f"{text.path}, line {number}", parse_json(line, text.path, number)


def _lines(records: Records, options: TableOptions) -> Iterator[bytes]:
    """Check each record, and yield its fields as a JSON list."""
    fields = options.fields
    dialect = Dialect(options.delimiter or ",", False, tuple(range(len(fields))), len(fields))
    for where, record in records:
        if isinstance(record, str):
            if not record.replace(dialect.delimiter, "").strip():
                continue
            values = dialect.values(record)
            if values is None:
                raise too_few_fields(where, record, dialect, options)
        elif isinstance(record, dict) and all(field in record for field in fields):
            values = [record[field] for field in fields]
        elif isinstance(record, list) and len(record) == len(fields):
            values = record
        else:
            raise DataError(f"{where}: {record!r:.80} does not hold {', '.join(fields)}; fix it, or pass fields=")
        for field, value in zip(fields, values, strict=True):
            if (field == options.path_field and value in (None, "")) or (field == "prompt" and value is None):
                raise DataError(f"{where}: {field} is {json.dumps(value)}; fill it in, or remove the record")
        yield json.dumps(values).encode() + b"\n"


def store_records(store: Store, path: str, read: Callable[[], Records], options: TableOptions) -> RecordFile:
    """``read`` gives the file's records. It is not called if the cache has them."""

    def stored(checksum: int, write: Callable[[IO[bytes]], object]) -> str:
        return store.derived(path, f"records-v1/{checksum:08x}", write)

    def scan() -> Offsets:
        edges = array("q", [0])
        checksum = 0
        # The file's name holds its checksum, which is known only at the end.
        with tempfile.SpooledTemporaryFile(1 << 24) as lines:
            for line in _lines(read(), options):
                edges.append(edges[-1] + lines.write(line))
                checksum = zlib.crc32(line, checksum)
            lines.seek(0)
            readable = stored(checksum, lambda file: shutil.copyfileobj(lines, file))
        return offsets_in(readable, np.array(edges[:-1], np.int64), np.diff(edges) - 1, checksum, None)

    offsets = cached_offsets(store, path, options, scan)
    readable = stored(offsets.checksum, lambda file: file.writelines(_lines(read(), options)))
    return RecordFile(TextFile(path, readable, 0, sys.maxsize - 1), offsets)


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
