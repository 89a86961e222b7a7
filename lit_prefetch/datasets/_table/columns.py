"""Some columns of a CSV, TSV, JSON Lines or Parquet file, or of a DataFrame, a few thousand rows at a time."""

import itertools
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.shares import Parts
from lit_prefetch.datasets._images.files import Names
from lit_prefetch.datasets._labels import Cells
from lit_prefetch.datasets._parquet.shard import Wanted, open_parquet, require_columns
from lit_prefetch.datasets._table.delimited import DelimitedFile
from lit_prefetch.datasets._table.dialect import TableOptions
from lit_prefetch.datasets._table.index_tree import JSON_LINES, parse_json
from lit_prefetch.datasets._table.layout import NoHeader
from lit_prefetch.datasets._table.record_file import compact
from lit_prefetch.datasets._table.text import TextFile, open_text

_ROWS_AT_ONCE = 1 << 16


class TablePart(NamedTuple):
    """Some rows of a table."""

    columns: Mapping[str, list[Any]]
    # A row's place is this text and the row's entry in `numbers`.
    place: str
    numbers: Sequence[int]


def _names(wanted: Wanted) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in wanted.values() for name in names))


def _of_delimited(text: TextFile, wanted: Wanted) -> Iterator[TablePart]:
    names = _names(wanted)
    try:
        file = DelimitedFile(text, TableOptions(names, names[0], None, None, True, text.max_line, is_table=True))
    except NoHeader as error:
        if not error.names:
            raise DataError(f"{text.path} is empty") from None
        require_columns(text.path, error.names, wanted)
        raise DataError(str(error)) from None
    for rows in file.rows(range(len(names))):
        every_line = range(rows.line_numbers[0], rows.line_numbers[-1] + 1)
        numbers = every_line if len(every_line) == len(rows.starts) else compact(rows.line_numbers).data
        yield TablePart(dict(zip(names, rows.columns, strict=True)), f"{text.path}, line ", numbers)


def _of_json_lines(text: TextFile, wanted: Wanted) -> Iterator[TablePart]:
    lines = text.lines()
    while True:
        columns = {name: list[Any]() for name in _names(wanted)}
        numbers = array("q")
        for number, line in itertools.islice(lines, _ROWS_AT_ONCE):
            record = parse_json(line, text.path, number)
            if not isinstance(record, dict) or not columns.keys() <= record.keys():
                require_columns(f"{text.path}, line {number}", list(record) if isinstance(record, dict) else [], wanted)
            numbers.append(number)
            for name, column in columns.items():
                column.append(record[name])
        if not numbers:
            return
        yield TablePart(columns, f"{text.path}, line ", numbers)


def _of_parquet(store: Store, path: str, wanted: Wanted) -> Iterator[TablePart]:
    names = _names(wanted)
    with open_parquet(store, path) as file:
        require_columns(path, file.schema_arrow.names, wanted)
        first = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
            yield TablePart(
                {name: batch[name].to_pylist() for name in names}, f"{path}, row ", range(first, first + len(batch))
            )
            first += len(batch)


def of_frame(frame: Any, wanted: Wanted) -> Iterator[TablePart]:
    require_columns("the DataFrame", list(frame.columns), wanted)
    columns = {}
    for name in _names(wanted):
        series = frame[name]
        if hasattr(series, "notna"):  # pandas has several kinds of null.
            series = series.astype(object).where(series.notna(), None)
        columns[name] = series.to_list()
    yield TablePart(columns, "the DataFrame, row ", range(len(frame)))


def of_file(store: Store, path: str, wanted: Wanted, encoding: str | None, max_line: int) -> Iterator[TablePart]:
    """The first of ``wanted`` is the column of paths."""
    ending = files.ending(path)
    if ending in (".parquet", ".pq"):
        return _of_parquet(store, path, wanted)
    if ending in (".xls", ".xlsx", ".ods", ".json"):
        raise DataError(f"{path} is not CSV, TSV, JSON Lines or Parquet; read it with pandas, and pass the DataFrame")
    text = open_text(store, path, encoding, max_line)
    return _of_json_lines(text, wanted) if ending in JSON_LINES else _of_delimited(text, wanted)


_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|count|average|mean):?", re.IGNORECASE)


class ImageRows:
    def __init__(self, path: str, suffix: str, labels: Sequence[str]) -> None:
        self._path = path
        self._suffix = suffix
        self.labels = {name: Cells() for name in labels}
        self._data = bytearray()
        self._edges = array("q", [0])
        # For each part, what names its rows in messages.
        self._places: list[tuple[str, Sequence[int]]] = []
        self._last_name: object = None

    def __len__(self) -> int:
        return len(self._edges) - 1

    def where(self, row: int) -> str:
        ((part, row_in_part),) = Parts(len(numbers) for _, numbers in self._places).locate([row])
        place, numbers = self._places[part]
        return f"{place}{numbers[row_in_part]}"

    def add(self, part: TablePart) -> None:
        first = len(self)
        self._places.append((part.place, part.numbers))
        if not part.numbers:
            return
        cells = part.columns[self._path]
        self._last_name = cells[-1]
        names = Names.of(self._plain_names(cells) or [self._name(cell, row) for row, cell in enumerate(cells, first)])
        self._edges.frombytes((names.edges[1:] + len(self._data)).tobytes())
        self._data += names.data
        for name, column in self.labels.items():
            column.add(part.columns[name])

    def names(self) -> Names:
        """Call once, after the last part."""
        if not len(self):
            raise DataError("the table has no rows")
        if _TOTAL.fullmatch(str(self._last_name).strip()):
            raise DataError(
                f"{self.where(len(self) - 1)}: {self._path!r} is {self._last_name!r}, so this is a total row; "
                "remove it, or write the file's name with its ending"
            )
        return Names(self._data, np.frombuffer(self._edges, np.int64))

    def _name(self, cell: object, row: int) -> str:
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        name = "" if cell is None else str(cell).strip()
        if not name:
            raise DataError(f"{self.where(row)}: {self._path!r} is empty; fill it in, or remove the row")
        if "E+" in name and _ROUNDED_ID.fullmatch(name):
            raise DataError(
                f"{self.where(row)}: {self._path!r} is {name}, an id that a spreadsheet has rounded; save it as text"
            )
        return name if name.lower().endswith(self._suffix.lower()) else name + self._suffix

    def _plain_names(self, cells: list[Any]) -> list[str] | None:
        """Return what ``_name`` would for all the cells at once, or ``None`` if any needs a closer look."""
        if set(map(type, cells)) != {str}:
            return None
        names = list(map(str.strip, cells))
        if not all(names) or "E+" in "".join(names):
            return None
        ending = self._suffix.lower()
        return [name if name.lower().endswith(ending) else name + self._suffix for name in names] if ending else names
