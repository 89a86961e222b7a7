"""One file of records, checked once and then held as byte offsets alone."""

import io
import itertools
import json
import operator
import re
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import disk_cache, files
from lit_prefetch.datasets.delimited import Dialect, OpenQuote
from lit_prefetch.datasets.text import as_utf8, wrong_encoding

_MOST_TITLE_LINES = 10
_MOST_LINES_IN_A_CELL = 200
_SEPARATORS = ("#;#", "\t", ";", "|", ",")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp)$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}$")


@dataclass(frozen=True)
class Options:
    fields: tuple[str, ...]
    delimiter: str | None
    encoding: str | None
    header: bool | None


@dataclass(frozen=True)
class RecordFile:
    """Record i is the bytes ``starts[i]`` to ``starts[i] + lengths[i]`` of ``readable``."""

    path: str
    readable: str
    starts: NDArray[Any]
    lengths: NDArray[Any]
    checksum: int
    # None where each record is a JSON list of its fields.
    dialect: Dialect | None

    def span(self, number: int) -> tuple[int, int]:
        # The byte after it shows whether the line is still where it was.
        start = int(self.starts[number])
        return start, start + int(self.lengths[number]) + 1

    def values(self, number: int, data: bytes) -> list[Any]:
        length, values = int(self.lengths[number]), None
        if len(data) >= length and data[length:] in (b"", b"\n"):
            text = data[:length].decode(errors="replace")
            values = json.loads(text) if self.dialect is None else self.dialect.values(text)
        if values is None:
            raise DataError(f"{self.path} has changed since it was opened; build the IndexFile again")
        return values


def _compact(values: "array[int]") -> NDArray[Any]:
    numbers = np.frombuffer(values, values.typecode)
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))))


def _short(where: str, text: str, dialect: Dialect, fields: tuple[str, ...]) -> DataError:
    other = next((mark for mark in _SEPARATORS if mark != dialect.delimiter and mark in text), None)
    mend = f"pass delimiter={other!r} if that is the separator" if other else "mend the line, or pass fields="
    return DataError(
        f"{where}: too few fields in {text.strip()[:80]!r}, which should be {', '.join(fields)} "
        f"separated by {dialect.delimiter!r}; {mend}"
    )


class _Scan:
    """One pass over a text file, which finds its header and checks every record."""

    def __init__(self, path: str, options: Options) -> None:
        self._path, self._options = path, options
        ending = path.lower().rpartition(".")[2]
        delimiter = options.delimiter or ("\t" if ending == "tsv" else ",")
        count = len(options.fields)
        quoted = ending in ("csv", "tsv") and len(delimiter) == 1
        self.dialect = Dialect(delimiter, quoted, tuple(range(count)), count)
        self.checksum = 0
        self._header: str | None = None

    def _lines(self, file: IO[bytes], offset: int) -> Iterator[tuple[int, int, int, str]]:
        """The line number, offset, length and text of each line that has content."""
        delimiter, quoted = self.dialect.delimiter, self.dialect.quoted
        nothing = f"{delimiter} \t\r\n\x1a\xa0{chr(34) * quoted}"
        lines = enumerate(file, 1)
        for number, raw in lines:
            try:
                text = raw.decode()
                if quoted and '"' in text:
                    text = self._whole_record(text, number, lines)
                    raw = text.encode()
            except UnicodeDecodeError:
                raise wrong_encoding(self._path, number, "utf-8") from None
            if text.strip(nothing):
                yield number, offset, len(raw) - (raw[-1] == 10), text
            offset += len(raw)

    def _whole_record(self, text: str, number: int, lines: Iterator[tuple[int, bytes]]) -> str:
        for _ in range(_MOST_LINES_IN_A_CELL):
            try:
                cells = self.dialect.cells(text.rstrip("\r\n"))
            except OpenQuote:
                if (following := next(lines, None)) is None:
                    break
                text += following[1].decode()
            else:
                spans_lines = "\n" in text.rstrip("\r\n")
                if spans_lines and cells == text.rstrip("\r\n").split(self.dialect.delimiter):
                    break  # Not a quoted cell after all: a stray quote has swallowed other records.
                return text
        raise DataError(
            f"{self._path}, line {number}: a quote is never closed; close it, or name the file .txt "
            "to read quotes as plain text"
        )

    def _read_header(self, text: str) -> bool:
        def plain(name: str) -> str:
            return re.sub(r"[\s_-]+", "", name.strip().strip('"').casefold())

        names = [plain(cell) for cell in self.dialect.cells(text.rstrip("\r\n"))]
        wanted = [plain(field) for field in self._options.fields]
        if not set(wanted) <= set(names):
            return False
        blank = next(count for count, name in enumerate(reversed(names)) if name)
        columns = tuple(map(names.index, wanted))
        self.dialect = replace(self.dialect, columns=columns, width=len(names), blank=blank)
        self._header = text.strip()
        return True

    def _names_a_file(self, text: str) -> bool:
        values = self.dialect.values(text)
        return values is not None and bool(_FILE_NAME.search(values[0]))

    def _without_header(self, head: list[tuple[int, int, int, str]]) -> list[tuple[int, int, int, str]]:
        if self._options.header is False:
            return head
        records = [line for line in head if self._names_a_file(line[3])]
        for place, line in enumerate(head):
            if self._read_header(line[3]):
                return [above for above in head[:place] if above in records] + head[place + 1 :]
        if self._options.header:
            return head[1:]
        if records and head[0] is not records[0] and self.dialect.values(head[0][3]) is not None:
            raise DataError(
                f"{self._path}, line {head[0][0]}: {head[0][3].strip()[:80]!r} may be a header, but does not "
                f"name {', '.join(self._options.fields)}; pass fields= with its names, header=True to skip "
                "it, or header=False to keep it"
            )
        return head

    def _infer_columns(self, head: list[tuple[int, int, int, str]]) -> None:
        """Without a header, only the first records can show that the columns are not just the fields."""
        dialect, fields = self.dialect, self._options.fields
        rows = [[cell.strip() for cell in dialect.cells(line[3].rstrip("\r\n"))] for line in head]
        if dialect.quoted and len(rows) > 1:
            # A spreadsheet ends every row with the same blank columns.
            blank = min(len(list(itertools.takewhile(operator.not_, reversed(row[len(fields) :])))) for row in rows)
            self.dialect = replace(dialect, width=dialect.width + blank, blank=blank)
        named = [
            n for n in range(len(fields)) if rows and all(_IMAGE_NAME.search("".join(row[n : n + 1])) for row in rows)
        ]
        if (
            named
            and "img_path" in fields
            and not any("." in "".join(row[fields.index("img_path") :][:1]) for row in rows)
        ):
            raise DataError(
                f"{self._path}, line {head[0][0]}: the image seems to be in column {named[0] + 1}, which is "
                f"{fields[named[0]]!r}; pass fields= in the order of the columns"
            )

    def _check_separator(self, head: list[tuple[int, int, int, str]]) -> None:
        # "a.jpg;a cat, asleep" splits at its comma too, into a wrong path and half a prompt.
        for number, _, _, text in head if len(self._options.fields) > 1 else []:
            first = text.split(self.dialect.delimiter, 1)[0]
            for mark in _SEPARATORS:
                name, found, _ = first.partition(mark)
                if found and _FILE_NAME.search(name.strip(' "')) and not _FILE_NAME.search(first.strip(' "')):
                    raise _short(f"{self._path}, line {number}", text, self.dialect, self._options.fields)

    def run(self, file: IO[bytes], offset: int) -> tuple["array[int]", "array[int]"]:
        lines = self._lines(file, offset)
        head = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
        self._check_separator(head)
        head = self._without_header(head)
        if self._header is None:
            self._infer_columns(head)
        dialect, header, checksum = self.dialect, self._header, 0
        delimiter, needed = dialect.delimiter, dialect.width - dialect.blank - 1
        starts, lengths = array("Q"), array("I")
        for number, start, length, text in itertools.chain(head, lines):
            if text.count(delimiter) < needed or (dialect.quoted and '"' in text and not dialect.values(text)):
                raise _short(f"{self._path}, line {number}", text, dialect, self._options.fields)
            text = text.strip()
            if text != header:  # Files that were joined repeat it.
                starts.append(start)
                lengths.append(length)
                checksum = zlib.crc32(text.encode(), checksum)
        self.checksum = checksum
        return starts, lengths


def scan_text(path: str, options: Options) -> RecordFile:
    readable, start = as_utf8(path, options.encoding)
    scan = _Scan(path, options)
    with files.open_binary(readable) as file:
        file.seek(start)
        starts, lengths = scan.run(file, start)
    return RecordFile(path, readable, _compact(starts), _compact(lengths), scan.checksum, scan.dialect)


def store_records(path: str, records: list[Any], options: Options) -> RecordFile:
    """Write the records of a JSON index to the cache, a line each, so that none stays in memory."""
    fields = options.fields
    dialect = Dialect(options.delimiter or ",", False, tuple(range(len(fields))), len(fields))
    starts, lengths, lines = array("Q"), array("I"), io.BytesIO()
    for number, record in enumerate(records, 1):
        where = f"{path}, entry {number}"
        if isinstance(record, str):
            if not record.replace(dialect.delimiter, "").strip():
                continue
            if (values := dialect.values(record)) is None:
                raise _short(where, record, dialect, fields)
        elif isinstance(record, dict) and all(field in record for field in fields):
            values = [record[field] for field in fields]
        elif isinstance(record, list) and len(record) == len(fields):
            values = record
        else:
            raise DataError(f"{where}: {record!r:.80} does not hold {', '.join(fields)}; mend it, or pass fields=")
        starts.append(lines.tell())
        lengths.append(lines.write(json.dumps(values).encode() + b"\n") - 1)
    checksum = zlib.crc32(lines.getbuffer())
    readable = disk_cache.derived(path, f"records-v1/{checksum:08x}", lambda file: file.write(lines.getbuffer()))
    return RecordFile(path, readable, _compact(starts), _compact(lengths), checksum, None)
