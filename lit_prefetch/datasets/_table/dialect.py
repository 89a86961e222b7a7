"""What a dataset asks of a table, and the way from the text of one record to its fields."""

import csv
import threading
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class TableOptions:
    fields: tuple[str, ...]
    # The field that names the image.
    path_field: str
    delimiter: str | None
    encoding: str | None
    header: bool | None
    max_line: int
    # A table needs a header, has quoted cells and may leave out unused last ones.
    # An index may be bare lines, whose last field takes the rest.
    is_table: bool = False

    @property
    def path_at(self) -> int:
        return self.fields.index(self.path_field)

    def cache_key(self) -> str:
        return repr((self.fields, self.delimiter, self.encoding, self.header))


_field_limit_lock = threading.Lock()


class OpenQuote(Exception):
    """The text ends inside a quoted cell, which may go on in the next line."""


def _row(lines: Iterable[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))


def parse_row(text: str, delimiter: str) -> list[str]:
    """csv has one limit on a cell for the whole process, so it is raised only while a longer text is read."""
    if len(text) < min(csv.field_size_limit(), 1 << 17):
        return _row([text], delimiter)
    with _field_limit_lock:
        limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
        try:
            return _row([text], delimiter)
        finally:
            csv.field_size_limit(limit)


def _unquoted(cell: str) -> str:
    text = cell.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1].replace('""', "")
    return text[1:-1].replace('""', '"') if is_quoted else cell


@dataclass(frozen=True)
class Dialect:
    """How one file lays its records out."""

    delimiter: str
    quoted: bool
    # For each field, the column that holds it.
    columns: tuple[int, ...]
    # How many columns there are, and how many of the last are blank ones that a spreadsheet added.
    width: int
    blank: int = 0

    @property
    def used(self) -> int:
        return self.width - self.blank

    def quoted_cells(self, text: str) -> list[str] | None:
        """Return ``None`` if text follows a closing quote, as in ``"Hello" sign``."""
        try:
            return parse_row(text, self.delimiter)
        except csv.Error as error:
            if "end of data" in str(error):
                raise OpenQuote from None
            return None

    def cells(self, text: str) -> list[str]:
        if not self.quoted or '"' not in text:
            return text.split(self.delimiter)
        cells = self.quoted_cells(text)
        if cells is not None:
            return cells
        # A person typed these quotes, and they belong to their value. The other cells may still be quoted.
        cells = text.split(self.delimiter)
        last = len(cells) if len(cells) <= self.width else self.used - 1
        return [*map(_unquoted, cells[:last]), *cells[last:]]

    def values(self, text: str) -> list[str] | None:
        """The record's fields, or ``None`` if it lacks one. The last column takes what is left over."""
        text = text.rstrip("\r\n")
        return self.values_in(self.cells(text), text)

    def values_in(self, cells: list[str], text: str) -> list[str] | None:
        if len(cells) <= max(self.columns):
            return None
        if len(cells) > self.used:
            cells = self._with_surplus_joined(cells, text)
        return [cells[column].strip().replace("\r\n", "\n") for column in self.columns]

    def _with_surplus_joined(self, cells: list[str], text: str) -> list[str]:
        count = len(cells)
        while count > max(self.used, len(cells) - self.blank) and not cells[count - 1].strip():
            count -= 1
        as_typed = text.split(self.delimiter)
        if not any(cell.lstrip().startswith('"') for cell in as_typed):
            cells = as_typed  # Keep the spaces after each delimiter.
        return [*cells[: self.used - 1], self.delimiter.join(cells[self.used - 1 : count])]
