"""Some columns of a CSV, TSV, JSON Lines or Parquet file, or of a DataFrame, a few thousand rows at a time."""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._parquet.reading import Wanted, open_parquet, require_columns
from lit_prefetch.datasets._table.delimited import DelimitedFile
from lit_prefetch.datasets._table.json_records import JSON_LINES, parse_json
from lit_prefetch.datasets._table.layout import NoHeader
from lit_prefetch.datasets._table.options import TableOptions
from lit_prefetch.datasets._table.record_file import compact
from lit_prefetch.datasets._table.text import TextFile, open_text

_ROWS_AT_ONCE = 1 << 16


class Part(NamedTuple):
    """Some rows of a table."""

    columns: Mapping[str, list[Any]]
    # A row's place is this text and the row's entry in `numbers`.
    place: str
    numbers: Sequence[int]


def _names(wanted: Wanted) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in wanted.values() for name in names))


def _of_delimited(text: TextFile, wanted: Wanted) -> Iterator[Part]:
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
        yield Part(dict(zip(names, rows.columns, strict=True)), f"{text.path}, line ", numbers)


def _of_json_lines(text: TextFile, wanted: Wanted) -> Iterator[Part]:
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
        yield Part(columns, f"{text.path}, line ", numbers)


def _of_parquet(store: Store, path: str, wanted: Wanted) -> Iterator[Part]:
    names = _names(wanted)
    with open_parquet(store, path) as file:
        require_columns(path, file.schema_arrow.names, wanted)
        first = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
            yield Part(
                {name: batch[name].to_pylist() for name in names}, f"{path}, row ", range(first, first + len(batch))
            )
            first += len(batch)


def of_frame(frame: Any, wanted: Wanted) -> Iterator[Part]:
    require_columns("the DataFrame", list(frame.columns), wanted)
    columns = {}
    for name in _names(wanted):
        series = frame[name]
        if hasattr(series, "notna"):  # pandas has several kinds of null.
            series = series.astype(object).where(series.notna(), None)
        columns[name] = series.to_list()
    yield Part(columns, "the DataFrame, row ", range(len(frame)))


def of_file(store: Store, path: str, wanted: Wanted, encoding: str | None, max_line: int) -> Iterator[Part]:
    """The first of ``wanted`` is the column of paths."""
    ending = files.ending(path)
    if ending in (".parquet", ".pq"):
        return _of_parquet(store, path, wanted)
    if ending in (".xls", ".xlsx", ".ods", ".json"):
        raise DataError(f"{path} is not CSV, TSV, JSON Lines or Parquet; read it with pandas, and pass the DataFrame")
    text = open_text(store, path, encoding, max_line)
    return _of_json_lines(text, wanted) if ending in JSON_LINES else _of_delimited(text, wanted)
