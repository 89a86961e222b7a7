"""Read the records of a delimited file one at a time. A quoted cell may go on over several lines."""

import codecs
import re
from typing import IO, NamedTuple

from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._table.dialect import Dialect, OpenQuote
from lit_prefetch.datasets._table.text import TextFile

IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp)(\?\S*)?$", re.IGNORECASE)
_ID = re.compile(r"\S*\d\S*")
_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,4}$")
# Besides the delimiter, the characters of a row that a spreadsheet shows as empty.
_BLANK = " \t\r\n\x1a\xa0"


class UnclosedQuote(DataError):
    pass


class Record(NamedTuple):
    # Of its first line.
    number: int
    offset: int
    # With the line break at its end.
    text: str
    cells: list[str]
    # Where the next line starts, and that line's number.
    end: int
    next_number: int

    @property
    def body(self) -> str:
        return self.text.rstrip("\r\n")

    def has_lone_cr(self, quoted: bool) -> bool:
        body = self.body
        return "\r" in body and "\r" in (re.sub('"[^"]*"', "", body) if quoted else body)

    @property
    def length(self) -> int:
        """Its bytes, without the last line feed."""
        length = self.end - self.offset
        return length - 1 if self.text.endswith("\n") else length


def two_lines(where: str) -> DataError:
    return DataError(f"{where}: a lone CR or a BOM stands inside the line, so it may be two; save the file again")


def _is_like(name: str, other: str) -> bool:
    """Whether ``other`` could name a file beside ``name``: an image, one with the same suffix, or another id."""
    if IMAGE_NAME.search(other):
        return True
    suffix = _SUFFIX.search(name)
    if suffix is not None:
        return other.endswith(suffix[0]) and " " not in other
    return _ID.fullmatch(other) is not None


class RecordReader:
    def __init__(self, text: TextFile, file: IO[bytes], dialect: Dialect, path_at: int) -> None:
        self._text = text
        self._file = file
        self._dialect = dialect
        self._path_column = dialect.columns[path_at]

    def is_blank(self, record: Record) -> bool:
        quote = '"' if self._dialect.quoted else ""
        return not record.text.strip(f"{self._dialect.delimiter}{_BLANK}{quote}")

    def read(self, offset: int, number: int, *, one_line: bool = False) -> Record | None:
        """Return the record that starts here, or ``None`` at the end. With ``one_line``, a quote may stay open."""
        self._file.seek(offset)
        line = self._text.line_at(self._file, number)
        if not line:
            return None
        end = offset + len(line)
        line = line.removeprefix(codecs.BOM_UTF8)  # Of a file that was joined to this one.
        offset = end - len(line)
        text = self._text.decoded(line, number)
        try:
            cells = self._dialect.cells(text.rstrip("\r\n"))
        except OpenQuote:
            if not one_line:
                return self._read_on(text, offset, number)
            cells = text.rstrip("\r\n").split(self._dialect.delimiter)
        return Record(number, offset, text, cells, end, number + 1)

    def _path_in(self, line: str) -> str:
        """Return the path that this line would have, if it were a record of its own."""
        cells = line.split(self._dialect.delimiter)
        return cells[self._path_column].strip() if len(cells) >= self._dialect.used else ""

    def _read_on(self, first: str, offset: int, number: int) -> Record:
        lines = [first]
        while not self._closes(lines):
            line = self._text.line_at(self._file, number)
            if not line:
                raise self._unclosed(number)
            if self._file.tell() - offset > self._text.max_line:
                raise self._unclosed(number, f" within the limit of {self._text.max_line:,} bytes (max_line)")
            lines.append(self._text.decoded(line, number + len(lines)))
            if '"' not in lines[-1] and IMAGE_NAME.search(self._path_in(lines[-1])):  # No need to read on.
                raise self._unclosed(number)
        text = "".join(lines)
        cells = self._dialect.quoted_cells(text.rstrip("\r\n"))
        if cells is None:
            raise self._unclosed(number)
        own_path = "".join(cells[self._path_column : self._path_column + 1]).strip()
        inside = [line for cell in cells for line in cell.split("\n")[1:]]
        if self._dialect.used > 1 and any(_is_like(own_path, self._path_in(line)) for line in inside):
            raise self._unclosed(number)
        return Record(number, offset, text, cells, self._file.tell(), number + len(lines))

    def _closes(self, lines: list[str]) -> bool:
        """Whether the last line, which starts inside a quoted cell, ends outside any."""
        if len(lines) == 1 or '"' not in lines[-1]:
            return False
        try:
            self._dialect.quoted_cells('"' + lines[-1].rstrip("\r\n"))
        except OpenQuote:
            return False
        return True

    def _unclosed(self, number: int, limit: str = "") -> UnclosedQuote:
        return UnclosedQuote(
            f"{self._text.path}, line {number}: a quote is never closed{limit}, and would swallow the rows after it; "
            "close it, or name an index .txt to read quotes as plain text"
        )
