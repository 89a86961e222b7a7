"""Find a delimited file's separator, header and columns from its first lines."""

import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._table.dialect import Dialect, TableOptions
from lit_prefetch.datasets._table.records import IMAGE_NAME, Record, RecordReader, UnclosedQuote, two_lines
from lit_prefetch.datasets._table.text import TextFile

_MAX_TITLE_LINES_OF_AN_INDEX = 10
_MAX_TITLE_LINES_OF_A_TABLE = 30
_SEPARATORS = ("#;#", "\t", ";", "|", ",")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}(\?\S*)?$|^\w+://\S+$")
_SPACING = re.compile(r"[\s_-]+")
_TEXT_FIELDS = {"prompt", "caption", "text", "description"}


class NoHeader(DataError):
    """A table's first lines do not name the columns. ``names`` are those of the likeliest header."""

    def __init__(self, path: str, names: list[str]) -> None:
        super().__init__(f"{path} has no header line")
        self.names = names


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    # The header's cells, if it names the fields.
    header: list[str] | None
    # The numbers of the lines of titles and of the header.
    skipped: frozenset[int]
    # Whether surplus delimiters belong to the last column.
    is_open_ended: bool


def plain_name(name: str) -> str:
    return _SPACING.sub("", name.strip().strip('"').casefold())


def names_all(cells: Sequence[str], fields: Sequence[str]) -> bool:
    return set(map(plain_name, fields)) <= set(map(plain_name, cells))


def too_few_fields(where: str, text: str, dialect: Dialect, options: TableOptions) -> DataError:
    shown = f"{where}: too few fields in {text.strip()[:80]!r}"
    if options.is_table:
        return DataError(f"{shown}, which does not fit the header; fix the line")
    other = next((separator for separator in _SEPARATORS if separator != dialect.delimiter and separator in text), None)
    advice = f"pass delimiter={other!r} if that is the separator" if other else "fix the line, or pass fields="
    return DataError(
        f"{shown}, which should be {', '.join(options.fields)} separated by {dialect.delimiter!r}; {advice}"
    )


def find_layout(text: TextFile, file: IO[bytes], options: TableOptions) -> Layout:
    ending = files.ending(text.path)
    usual = options.delimiter or ("\t" if ending == ".tsv" else ",")
    count = len(options.fields)
    tried = []
    for delimiter in [usual] if options.delimiter or options.header is False else dict.fromkeys([usual, *",;\t|"]):
        quoted = (options.is_table or ending in (".csv", ".tsv")) and len(delimiter) == 1
        dialect = Dialect(delimiter, quoted, tuple(range(count)), count)
        head = _first_records(text, file, dialect, options)
        tried.append((dialect, head))
        for place, record in enumerate(head):
            if options.header is not False and names_all(record.cells, options.fields):
                return _from_header(text.path, record, head[:place], dialect, options)
    if options.is_table:
        rows = ([cell.strip() for cell in record.cells if cell.strip()] for _, head in tried for record in head[:3])
        raise NoHeader(text.path, max(rows, key=len, default=[]))
    return _without_header(text.path, *tried[0], options)


def _first_records(text: TextFile, file: IO[bytes], dialect: Dialect, options: TableOptions) -> list[Record]:
    most_titles = _MAX_TITLE_LINES_OF_A_TABLE if options.is_table else _MAX_TITLE_LINES_OF_AN_INDEX
    reader = RecordReader(text, file, dialect, options.path_at)
    head = list[Record]()
    offset = text.start
    number = 1
    while len(head) <= most_titles:
        try:
            record = reader.read(offset, number)
        except UnclosedQuote:  # It may be a title, or this may be the wrong delimiter.
            record = reader.read(offset, number, one_line=True)
        if record is None:
            break
        if not reader.is_blank(record):
            head.append(record)
        offset = record.end
        number = record.next_number
    return head


def _lines_of(records: Sequence[Record]) -> frozenset[int]:
    return frozenset(number for record in records for number in range(record.number, record.next_number))


def _column_of(field: str, header: Record, path: str) -> int:
    """An exact name comes first, for two columns may differ in case alone."""
    names = [cell.strip() for cell in header.cells]
    found = [column for column, name in enumerate(names) if name == field]
    found = found or [column for column, name in enumerate(names) if plain_name(name) == plain_name(field)]
    if len(found) > 1:
        raise DataError(f"{path}, line {header.number}: there are two columns named {field!r}; rename one")
    return found[0]


def _blank_at_end(cells: Sequence[str]) -> int:
    return len(list(itertools.takewhile(operator.not_, map(plain_name, reversed(cells)))))


def _names_a_file(record: Record, dialect: Dialect, options: TableOptions) -> bool:
    values = dialect.values_in(record.cells, record.body)
    pattern = IMAGE_NAME if options.is_table else _FILE_NAME
    return values is not None and pattern.search(values[0]) is not None


def _from_header(path: str, header: Record, above: list[Record], dialect: Dialect, options: TableOptions) -> Layout:
    if header.has_lone_cr(dialect.quoted):
        raise two_lines(f"{path}, line {header.number}")
    # Sorting a file moves its header down. The lines above it are titles only if they name no file.
    bare = dialect
    columns = tuple(_column_of(field, header, path) for field in options.fields)
    blank = min(_blank_at_end(header.cells), len(header.cells) - 1 - max(columns))
    dialect = replace(dialect, columns=columns, width=len(header.cells), blank=blank)
    titles = [record for record in above if not _names_a_file(record, dialect if options.is_table else bare, options)]
    return Layout(dialect, header.cells, _lines_of([*titles, header]), _is_open_ended(dialect, options))


def _without_header(path: str, dialect: Dialect, head: list[Record], options: TableOptions) -> Layout:
    _check_separator(path, head, dialect, options)
    skipped = head[:1] if options.header else []
    if options.header is None:
        _check_first_line(path, head, dialect, options)
    records = head[len(skipped) :]
    rows = [[cell.strip() for cell in record.cells] for record in records]
    if dialect.quoted and len(rows) > 1:
        # A spreadsheet ends every row with the same blank columns.
        blank = min(len(list(itertools.takewhile(operator.not_, reversed(row[dialect.width :])))) for row in rows)
        dialect = replace(dialect, width=dialect.width + blank, blank=blank)
    if rows and "img_path" in options.fields:
        _check_column_order(f"{path}, line {records[0].number}", rows, options)
    return Layout(dialect, None, _lines_of(skipped), _is_open_ended(dialect, options))


def _check_separator(path: str, head: list[Record], dialect: Dialect, options: TableOptions) -> None:
    """``a.jpg;a cat, asleep`` splits at its comma too, into a wrong path and half a prompt."""
    if len(options.fields) == 1:
        return
    for record in head:
        first = record.body.split(dialect.delimiter, 1)[0]
        for separator in _SEPARATORS:
            name, found, _ = first.partition(separator)
            if found and _FILE_NAME.search(name.strip(' "')) and not _FILE_NAME.search(first.strip(' "')):
                raise too_few_fields(f"{path}, line {record.number}", record.text, dialect, options)


def _check_first_line(path: str, head: list[Record], dialect: Dialect, options: TableOptions) -> None:
    names_file = [_names_a_file(record, dialect, options) for record in head]
    if any(names_file) and not names_file[0] and len(head[0].cells) >= dialect.width:
        raise DataError(
            f"{path}, line {head[0].number}: {head[0].text.strip()[:80]!r} may be a header, but does not "
            f"name {', '.join(options.fields)}; pass fields= with its names, header=True to skip "
            "it, or header=False to keep it"
        )


def _check_column_order(where: str, rows: list[list[str]], options: TableOptions) -> None:
    def cells_of(column: int) -> list[str]:
        return ["".join(row[column : column + 1]) for row in rows]

    if any("." in cell for cell in cells_of(options.path_at)):
        return
    for column, field in enumerate(options.fields):
        if all(map(IMAGE_NAME.search, cells_of(column))):
            raise DataError(
                f"{where}: the image seems to be in column {column + 1}, which is {field!r}; "
                "pass fields= in the order of the columns"
            )


def _is_open_ended(dialect: Dialect, options: TableOptions) -> bool:
    """Surplus delimiters belong to the last column, unless they may be of some text before it."""
    fields = options.fields
    last = dict(zip(dialect.columns, fields, strict=True)).get(dialect.used - 1)
    if options.is_table or last is None or (last == "img_path" and len(fields) > 1):
        return False
    return last in _TEXT_FIELDS or not _TEXT_FIELDS.intersection(fields)
