"""Records of a JSON or JSON Lines index, written to the cache a line each so that none stays in memory."""

import io
import json
import zlib
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets._table.dialect import Dialect
from lit_prefetch.datasets._table.record_file import Options, RecordFile, compact
from lit_prefetch.datasets._table.text import read_text
from lit_prefetch.datasets._table.text_scan import too_few_fields


def json_lines(store: Store, path: str, encoding: str | None) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(read_text(store, path, encoding).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise DataError(f"{path}, line {number}: not valid JSON ({error.msg})") from None


def store_records(store: Store, path: str, records: Iterable[tuple[str, object]], options: Options) -> RecordFile:
    """Check the records, and write them to the cache. Each comes with its place in the file, for messages."""
    fields = options.fields
    dialect = Dialect(options.delimiter or ",", False, tuple(range(len(fields))), len(fields))
    starts = array("Q")
    lengths = array("I")
    crcs = array("I")
    lines = io.BytesIO()
    for where, record in records:
        if isinstance(record, str):
            if not record.replace(dialect.delimiter, "").strip():
                continue
            if (values := dialect.values(record)) is None:
                raise too_few_fields(where, record, dialect, fields)
        elif isinstance(record, dict) and all(field in record for field in fields):
            values = [record[field] for field in fields]
        elif isinstance(record, list) and len(record) == len(fields):
            values = record
        else:
            raise DataError(f"{where}: {record!r:.80} does not hold {', '.join(fields)}; fix it, or pass fields=")
        for field, value in zip(fields, values, strict=True):
            if (field == options.path_field and value in (None, "")) or (field == "prompt" and value is None):
                raise DataError(f"{where}: {field} is {json.dumps(value)}; fill it in, or remove the record")
        starts.append(lines.tell())
        line = json.dumps(values).encode()
        crcs.append(zlib.crc32(line))
        lengths.append(lines.write(line + b"\n") - 1)
    checksum = zlib.crc32(lines.getbuffer())
    readable = disk_cache.derived(
        path, store.stamp(path), f"records-v1/{checksum:08x}", lambda file: file.write(lines.getbuffer())
    )
    return RecordFile(path, readable, compact(starts), compact(lengths), np.array(crcs, np.uint32), checksum, None)
