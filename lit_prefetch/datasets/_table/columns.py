"""Some columns of a CSV, TSV, JSON Lines or Parquet file, or of a DataFrame."""

import csv
import io
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets._table.json_records import json_lines
from lit_prefetch.datasets._table.text import read_text
from lit_prefetch.datasets._table.text_scan import MOST_TITLE_LINES, plain_name
from lit_prefetch.datasets.parquet import read_parquet, require_columns

# The column names that each of a dataset's options asks for.
Wanted = Mapping[str, Sequence[str]]


class Columns(NamedTuple):
    values: dict[str, list[Any]]
    # A row's place, for messages.
    where: Callable[[int], str]


def _names(wanted: Wanted) -> list[str]:
    return list(dict.fromkeys(name for names in wanted.values() for name in names))


def _header(path: str, text: str, wanted: Wanted) -> tuple[str, int, list[int], list[str]]:
    """The delimiter, the lines up to the header, the wanted columns, and the header's cells."""
    lines = text[: 1 << 20].split("\n")[: 3 * MOST_TITLE_LINES]
    best = list[str]()
    for number, line in enumerate(lines, 1):
        for delimiter in ",\t;|":
            cells = [
                cell.strip()
                for cell in next(csv.reader([line.rstrip("\r")], delimiter=delimiter, skipinitialspace=True), [])
            ]
            # An exact name first, for two columns may differ in case alone.
            found = [
                [n for n, cell in enumerate(cells) if cell == name]
                or [n for n, cell in enumerate(cells) if plain_name(cell) == plain_name(name)]
                for name in _names(wanted)
            ]
            if all(found):
                if twice := [name for name, places in zip(_names(wanted), found, strict=True) if len(places) > 1]:
                    raise DataError(f"{path}, line {number}: there are two columns named {twice[0]!r}; rename one")
                return delimiter, number, [places[0] for places in found], cells
            best = cells if number == 1 and len(cells) > len(best) else best
    require_columns(path, best, wanted)
    raise DataError(f"{path} has no header line")


def _delimited(path: str, text: str, wanted: Wanted) -> Columns:
    delimiter, skipped, places, header = _header(path, text, wanted)
    source = io.StringIO(text, newline="\n")
    columns = [list[str]() for _ in places]
    lines = array("I")
    for _ in range(skipped):
        source.readline()
    rows = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    needed = max(places) + 1
    width = max(n for n, cell in enumerate(header, 1) if cell)
    line = skipped
    try:
        for row in rows:
            first = line + 1
            line = skipped + rows.line_num
            if row and row[0][:1] == "\ufeff":  # Of a file that was joined to this one.
                row[0] = row[0][1:].strip('"')
            if len(row) != width or not row[places[0]].strip() or row[places[0]] in header:
                if not "".join(row).strip(" \t\x1a\xa0") or [cell.strip() for cell in row] == header:
                    continue
                if len(row) < needed or any(cell.strip() for cell in row[width:]) or set(row) >= set(header):
                    raise DataError(f"{path}, line {first}: {row!r:.100} does not fit the header {header!r:.100}")
            if line > first and any(
                part.count(delimiter) >= width - 1 > 0 for cell in row for part in cell.split("\n")[1:]
            ):
                raise DataError(f"{path}, line {first}: a quote seems to swallow the rows after it; close it")
            lines.append(first)
            for column, place in zip(columns, places, strict=True):
                column.append(row[place])
    except csv.Error as error:
        raise DataError(f"{path}, line {line + 1}: a quote or a line break is out of place ({error})") from None
    return Columns(dict(zip(_names(wanted), columns, strict=True)), lambda row: f"{path}, line {lines[row]}")


def of_frame(frame: Any, wanted: Wanted) -> Columns:
    require_columns("the DataFrame", list(frame.columns), wanted)
    series = {name: frame[name] for name in _names(wanted)}
    cells = {
        name: part.astype(object).where(part.notna(), None) if hasattr(part, "notna") else part
        for name, part in series.items()
    }
    return Columns({name: part.to_list() for name, part in cells.items()}, lambda row: f"row {row} of the DataFrame")


def of_file(store: Store, path: str, wanted: Wanted, encoding: str | None) -> Columns:
    ending = path.partition("?")[0].lower().rpartition(".")[2]
    names = _names(wanted)
    if ending in ("parquet", "pq"):
        require_columns(path, read_parquet(store, path, lambda file: file.schema_arrow.names), wanted)
        return Columns(
            read_parquet(store, path, lambda file: file.read(names).to_pydict()), lambda row: f"{path}, row {row}"
        )
    if ending in ("xls", "xlsx", "ods", "json"):
        raise DataError(f"{path} is not CSV, TSV, JSON Lines or Parquet; read it with pandas, and pass the DataFrame")
    if ending not in ("jsonl", "ndjson"):
        return _delimited(path, read_text(store, path, encoding), wanted)
    places = []
    values = {name: list[Any]() for name in names}
    for where, record in json_lines(store, path, encoding):
        require_columns(where, list(record) if isinstance(record, dict) else [], wanted)
        places.append(where)
        for name in names:
            values[name].append(record[name])  # type: ignore[index]
    return Columns(values, places.__getitem__)
