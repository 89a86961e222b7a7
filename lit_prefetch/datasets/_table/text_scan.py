"""One pass over a text index: find its header, check every record, and note where each is."""

import codecs
import itertools
import json
import operator
import re
import zipfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from typing import IO, NamedTuple, cast

import numpy as np

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import derive
from lit_prefetch._storage import disk_cache, files
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets._table.dialect import Dialect, OpenQuote
from lit_prefetch.datasets._table.record_file import Options, RecordFile, compact
from lit_prefetch.datasets._table.text import as_utf8, wrong_encoding


class Line(NamedTuple):
    """One record of the file."""

    number: int
    offset: int
    length: int
    text: str


MOST_TITLE_LINES = 10
_MOST_LINES_IN_A_CELL = 200
_SEPARATORS = ("#;#", "\t", ";", "|", ",")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp)$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}$")
_TEXT_FIELDS = {"prompt", "caption", "text", "description"}
_WORTH_CACHING = 1 << 20


def too_few_fields(where: str, text: str, dialect: Dialect, fields: tuple[str, ...]) -> DataError:
    other = next((separator for separator in _SEPARATORS if separator != dialect.delimiter and separator in text), None)
    advice = f"pass delimiter={other!r} if that is the separator" if other else "fix the line, or pass fields="
    return DataError(
        f"{where}: too few fields in {text.strip()[:80]!r}, which should be {', '.join(fields)} "
        f"separated by {dialect.delimiter!r}; {advice}"
    )


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.strip().strip('"').casefold())


def _header_delimiter(opening: str, options: Options) -> str | None:
    """The separator, if a header shows it by naming every field."""
    wanted = set(map(plain_name, options.fields))
    lines = opening.splitlines()[: MOST_TITLE_LINES + 1] if options.header is not False and len(wanted) > 1 else []
    return next(
        (separator for line in lines for separator in ",;\t|" if wanted <= set(map(plain_name, line.split(separator)))),
        None,
    )


class _Scan:
    """One pass over a text file, which finds its header and checks every record."""

    def __init__(self, path: str, options: Options, opening: str) -> None:
        self._path = path
        self._options = options
        ending = path.lower().rpartition(".")[2]
        delimiter = options.delimiter or _header_delimiter(opening, options) or ("\t" if ending == "tsv" else ",")
        count = len(options.fields)
        quoted = ending in ("csv", "tsv") and len(delimiter) == 1
        self.dialect = Dialect(delimiter, quoted, tuple(range(count)), count)
        self.checksum = 0
        self._header: str | None = None
        self._path_at = options.fields.index(options.path_field)

    def _record(
        self, number: int, offset: int, raw: bytes, rest: Iterator[tuple[int, bytes]]
    ) -> tuple[Line | None, int]:
        """The record that starts with this line, if it has content; and where the next line starts."""
        delimiter = self.dialect.delimiter
        quoted = self.dialect.quoted
        if raw.startswith(codecs.BOM_UTF8):  # Of a file that was joined to this one.
            raw = raw[3:]
            offset += 3
        try:
            text = raw.decode()
            if quoted and '"' in text:
                text = self._whole_record(text, number, rest)
                raw = text.encode()
        except UnicodeDecodeError:
            raise wrong_encoding(self._path, number, "utf-8") from None
        quote = '"' if quoted else ""
        if not text.strip(f"{delimiter} \t\r\n\x1a\xa0{quote}"):
            return None, offset + len(raw)
        return Line(number, offset, len(raw.removesuffix(b"\n")), text), offset + len(raw)

    def _whole_record(self, text: str, number: int, lines: Iterator[tuple[int, bytes]]) -> str:
        for _ in range(_MOST_LINES_IN_A_CELL):
            try:
                cells = self.dialect.cells(text.rstrip("\r\n"))
            except OpenQuote:
                if (following := next(lines, None)) is None:
                    break
                text += (line := following[1].decode())
                cells = line.split(self.dialect.delimiter)
                if len(cells) >= self.dialect.width - self.dialect.blank and _IMAGE_NAME.search(
                    cells[self.dialect.columns[self._path_at]].strip()
                ):
                    break  # A stray quote has swallowed another record.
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
        names = [plain_name(cell) for cell in self.dialect.cells(text.rstrip("\r\n"))]
        wanted = [plain_name(field) for field in self._options.fields]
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

    def _without_header(self, head: list[Line]) -> list[Line]:
        if self._options.header is False:
            return head
        records = [line for line in head if self._names_a_file(line.text)]
        for place, line in enumerate(head):
            if self._read_header(line.text):
                return [above for above in head[:place] if above in records] + head[place + 1 :]
        if self._options.header:
            return head[1:]
        if records and head[0] is not records[0] and self.dialect.values(head[0].text) is not None:
            raise DataError(
                f"{self._path}, line {head[0].number}: {head[0].text.strip()[:80]!r} may be a header, but does not "
                f"name {', '.join(self._options.fields)}; pass fields= with its names, header=True to skip "
                "it, or header=False to keep it"
            )
        return head

    def _infer_columns(self, head: list[Line]) -> None:
        """Without a header, only the first records can show that the columns are not just the fields."""
        dialect = self.dialect
        fields = self._options.fields
        rows = [[cell.strip() for cell in dialect.cells(line.text.rstrip("\r\n"))] for line in head]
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
                f"{self._path}, line {head[0].number}: the image seems to be in column {named[0] + 1}, which is "
                f"{fields[named[0]]!r}; pass fields= in the order of the columns"
            )

    def _check_separator(self, head: list[Line]) -> None:
        # "a.jpg;a cat, asleep" splits at its comma too, into a wrong path and half a prompt.
        if len(self._options.fields) == 1:
            return
        for number, _, _, text in head:
            first = text.split(self.dialect.delimiter, 1)[0]
            for separator in _SEPARATORS:
                name, found, _ = first.partition(separator)
                if found and _FILE_NAME.search(name.strip(' "')) and not _FILE_NAME.search(first.strip(' "')):
                    raise too_few_fields(f"{self._path}, line {number}", text, self.dialect, self._options.fields)

    def _is_record(self, line: Line) -> bool:
        """Checks a line that is out of the ordinary. A header that joined files repeat is no record."""
        number, _, _, text = line
        dialect = self.dialect
        fields = self._options.fields
        where = f"{self._path}, line {number}"
        body = text.rstrip("\r\n")
        if "\ufeff" in body or "\r" in (re.sub('"[^"]*"', "", body) if dialect.quoted else body):
            raise DataError(
                f"{where}: a lone CR or a BOM stands inside the line, so it may be two; save the file again"
            )
        if (values := dialect.values(text)) is None:
            raise too_few_fields(where, text, dialect, fields)
        cells = dialect.cells(body)
        if self._header is not None and set(map(plain_name, fields)) <= set(map(plain_name, cells)):
            if list(map(plain_name, values)) != list(map(plain_name, fields)):
                raise DataError(f"{where}: a second header has its columns in another order; make the parts alike")
            return False
        used = dialect.width - dialect.blank
        if any(cell.strip() for cell in cells[used:]) and not self._last_column_is_text():
            raise DataError(
                f"{where}: too many fields in {body[:80]!r}; put a value that holds {dialect.delimiter!r} in quotes"
            )
        if not values[self._path_at]:
            raise DataError(f"{where}: {fields[self._path_at]} is empty; fill it in, or remove the line")
        return True

    def _last_column_is_text(self) -> bool:
        """Whether surplus delimiters belong to the last column, and not to some text before it."""
        dialect = self.dialect
        fields = self._options.fields
        last = dict(zip(dialect.columns, fields, strict=True)).get(dialect.width - dialect.blank - 1)
        if last is None or (last == "img_path" and len(fields) > 1):
            return False
        return last in _TEXT_FIELDS or not _TEXT_FIELDS.intersection(fields)

    def _ordinary(self) -> Callable[[bytes], object]:
        """Matches a whole record on one line that needs none of the checks above. Most files have no other."""
        dialect = self.dialect
        if len(dialect.delimiter.encode()) > 1 or dialect.blank:
            return lambda _: None
        separator = re.escape(dialect.delimiter.encode())
        stop = b'"' if dialect.quoted else b""
        quoted = rb'|"[^"\r\n]*(?:""[^"\r\n]*)*"' if dialect.quoted else b""
        cells = [rb"(?:[^%b%b\r\n]*%b)" % (separator, stop, quoted)] * dialect.width
        if self._last_column_is_text():
            cells[-1] = rb"(?:[^%b\r\n]*%b)" % (stop, quoted)
        # A path that starts with a plain character, and that is no name from a header.
        name = b"|".join(re.escape(field.encode()).replace(b"_", rb"[ _-]*") for field in self._options.fields)
        at = dialect.columns[self._path_at]
        cells[at] = rb'(?="?[\w./~])(?!"?(?i:%b)[^\w./])' % name + cells[at]
        return re.compile(rb"(?=[!-~])" + separator.join(cells) + rb"\r?\n").fullmatch

    def run(self, file: IO[bytes], offset: int) -> tuple["array[int]", "array[int]", "array[int]"]:
        lines = enumerate(file, 1)
        head = list[Line]()
        for number, raw in lines:
            line, offset = self._record(number, offset, raw, lines)
            if line is not None:
                head.append(line)
            if len(head) > MOST_TITLE_LINES:
                break
        self._check_separator(head)
        head = self._without_header(head)
        if self._header is None:
            self._infer_columns(head)
        starts = array("Q")
        lengths = array("I")
        crcs = array("I")
        ordinary = self._ordinary()
        checksum = 0
        crc = zlib.crc32

        def add(line: Line | None, checksum: int) -> int:
            if line is None or not self._is_record(line):
                return checksum
            starts.append(line.offset)
            lengths.append(line.length)
            crcs.append(crc(line.text.encode()[: line.length]))
            return crc(line.text.strip().encode(), checksum)

        for line in head:
            checksum = add(line, checksum)
        for number, raw in lines:
            body = raw.rstrip()
            if ordinary(raw) and (raw.isascii() or _is_plain_utf8(raw)) and body[-1] > 32:
                starts.append(offset)
                lengths.append(len(raw) - 1)
                crcs.append(crc(raw[:-1]))
                offset += len(raw)
                checksum = crc(body, checksum)
            else:
                line, offset = self._record(number, offset, raw, lines)
                checksum = add(line, checksum)
        self.checksum = checksum
        return starts, lengths, crcs


def _is_plain_utf8(raw: bytes) -> bool:
    text = raw.decode(errors="replace").rstrip(" \t\r\n")
    return "\ufffd" not in text and "\ufeff" not in text and not text[-1].isspace()


def _scan(path: str, readable: str, start: int, options: Options) -> RecordFile:
    scan = _Scan(path, options, files.read(readable, start, start + 4096).decode(errors="replace"))
    with open(readable, "rb") as file:
        file.seek(start)
        starts, lengths, crcs = scan.run(file, start)
    return RecordFile(
        path, readable, compact(starts), compact(lengths), np.array(crcs, np.uint32), scan.checksum, scan.dialect
    )


def scan_text(store: Store, path: str, options: Options) -> RecordFile:
    """A long file is scanned once for a node, and its offsets are kept in the cache."""
    readable, start = as_utf8(store, path, options.encoding)

    def write(file: IO[bytes]) -> None:
        found = _scan(path, readable, start, options)
        about = json.dumps([found.checksum, astuple(cast(Dialect, found.dialect))])
        np.savez(file, starts=found.starts, lengths=found.lengths, marks=found.crcs, about=about)

    if store.stamp(readable)[0] >= _WORTH_CACHING:
        with (
            suppress(disk_cache.Unavailable, zipfile.BadZipFile),
            np.load(
                disk_cache.derived(
                    path, store.stamp(path), f"text-scan-v1/{derive(repr(astuple(options))):016x}", write
                )
            ) as stored,
        ):
            checksum, (delimiter, quoted, columns, *rest) = json.loads(str(stored["about"]))
            dialect = Dialect(delimiter, quoted, tuple(columns), *rest)
            return RecordFile(path, readable, stored["starts"], stored["lengths"], stored["marks"], checksum, dialect)
    return _scan(path, readable, start, options)
