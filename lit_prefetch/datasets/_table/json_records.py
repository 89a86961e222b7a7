"""Records of a JSON or JSON Lines index, written to the cache a line each so that none stays in memory."""

import json
import shutil
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from lit_prefetch._storage.store import Store
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._table.dialect import Dialect
from lit_prefetch.datasets._table.layout import too_few_fields
from lit_prefetch.datasets._table.options import TableOptions
from lit_prefetch.datasets._table.record_file import Offsets, RecordFile, offsets_in
from lit_prefetch.datasets._table.text import TextFile
from lit_prefetch.datasets._table.text_scan import cached_offsets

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
