"""The reader of CSV, TSV and plain text files, for ``ImageTable`` and ``IndexFile`` alike."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.retrying import file_changed
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.progress import with_progress
from lit_prefetch.datasets._table.dialect import TableOptions
from lit_prefetch.datasets._table.layout import find_layout, names_all, plain_name, too_few_fields
from lit_prefetch.datasets._table.records import Record, RecordReader, two_lines
from lit_prefetch.datasets._table.text import TextFile

# A block's rows are freed before the garbage collector has looked at them often.
_BLOCK_BYTES = 1 << 15
# Nearly every path has one of these. Those that the header lacks tell a record from a blank line or a second header.
_OF_A_PATH = "./0123456789"


class Rows(NamedTuple):
    """Some records that follow each other. Each field has an entry for each."""

    line_numbers: NDArray[np.int64]
    # Where its bytes are, without the last line feed.
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    texts: list[str]
    # Their cells may have outer spaces.
    columns: list[list[str]]


class DelimitedFile:
    """A *plain* line is one whole record with every column and a path. Any other line gets a closer look."""

    def __init__(self, text: TextFile, options: TableOptions) -> None:
        self._text = text
        self._options = options
        with open(text.readable, "rb") as file:
            self.layout = find_layout(text, file, options)
        header = self.layout.header or []
        self._header_names = set(map(plain_name, header))
        of_a_path = set(_OF_A_PATH) - set("".join(header))
        self._is_path = re.compile(f"[{''.join(of_a_path)}]" if of_a_path else "(?!)").search

    def rows(self, fields: Sequence[int]) -> Iterator[Rows]:
        """Check every record, and yield those with these numbers among the options' fields."""
        with open(self._text.readable, "rb") as blocks, open(self._text.readable, "rb") as file:
            progress = _Progress(self._text.start)
            reader = RecordReader(self._text, file, self.layout.dialect, self._options.path_at)
            for data in with_progress(self._blocks(blocks), "Reading blocks of a table", None, delay=2):
                if len(data) > self._text.max_line:
                    self._check_lengths(data, progress.number)
                rows = self._rows_of(data, progress, reader, fields)
                progress.offset += len(data)
                progress.number += data.count(b"\n")
                if rows.texts:
                    yield rows

    def _blocks(self, file: IO[bytes]) -> Iterator[bytes]:
        """Yield whole lines. The last block may end inside a line that is past the limit."""
        file.seek(self._text.start)
        while data := file.read(_BLOCK_BYTES):
            data += file.readline(self._text.max_line + 1)
            yield data
            if not data.endswith(b"\n"):
                return

    def _check_lengths(self, data: bytes, first_number: int) -> None:
        for number, line in enumerate(data.split(b"\n"), first_number):
            if len(line) >= self._text.max_line:
                raise self._text.too_long(number)

    def _cells_of(self, lines: list[str], text: str) -> list[list[str]]:
        """Return the cells of each line, or none for a line that cannot be split by itself. ``text`` has all lines."""
        dialect = self.layout.dialect
        if "\ufeff" not in text and "\r" not in text:
            if not dialect.quoted or '"' not in text:
                max_splits = dialect.width - 1 if self.layout.is_open_ended and not dialect.blank else -1
                return [line.split(dialect.delimiter, max_splits) for line in lines]
            with suppress(csv.Error):
                rows = list(csv.reader(lines, delimiter=dialect.delimiter, strict=True, skipinitialspace=True))
                # Fewer rows mean a line break in a cell. csv takes several spaces for one delimiter.
                if len(rows) == len(lines) and dialect.delimiter != " ":
                    return rows
        if len(lines) == 1:
            return [[]]
        # One line has spoiled the block, so try each alone.
        return [self._cells_of([line], line)[0] for line in lines]

    def _rows_of(self, data: bytes, progress: "_Progress", reader: RecordReader, fields: Sequence[int]) -> Rows:
        dialect = self.layout.dialect
        text = self._text.decoded(data, progress.number).replace("\r\n", "\n")
        texts = text.removesuffix("\n").split("\n")
        rows = self._cells_of(texts, text)
        ends = np.flatnonzero(np.frombuffer(data.removesuffix(b"\n") + b"\n", np.uint8) == ord("\n"))
        starts = np.append(0, ends[:-1] + 1)
        lengths = ends - starts
        starts += progress.offset
        numbers = np.arange(progress.number, progress.number + len(texts))
        is_kept = starts >= progress.record_end
        if progress.number <= max(self.layout.skipped, default=0):
            is_kept &= ~np.isin(numbers, list(self.layout.skipped))

        for line in self._unusual_lines(rows):
            if not is_kept[line]:
                continue
            record = reader.read(starts.item(line), numbers.item(line))
            if record is None:
                raise file_changed(self._text.path)
            progress.record_end = record.end
            is_kept[line + 1 : record.next_number - progress.number] = False
            values = None if reader.is_blank(record) else self._checked_values(record)
            is_kept[line] = values is not None
            starts[line] = record.offset
            lengths[line] = record.length
            texts[line] = record.text
            rows[line] = [""] * dialect.width
            for column, value in zip(dialect.columns, values or (), strict=False):
                rows[line][column] = value

        if not is_kept.all():
            texts = list(itertools.compress(texts, is_kept.tolist()))
            rows = list(itertools.compress(rows, is_kept.tolist()))
        columns = [list(map(itemgetter(dialect.columns[field]), rows)) for field in fields]
        return Rows(numbers[is_kept], starts[is_kept], lengths[is_kept], texts, columns)

    def _unusual_lines(self, rows: list[list[str]]) -> list[int]:
        dialect = self.layout.dialect
        width = dialect.width
        path_column = dialect.columns[self._options.path_at]
        is_path = self._is_path
        found = [line for line, cells in enumerate(rows) if len(cells) != width or not is_path(cells[path_column])]
        if dialect.blank:
            found += [line for line, cells in enumerate(rows) if any(cells[dialect.used :])]
        return sorted(set(found))

    def _checked_values(self, record: Record) -> list[str] | None:
        """Return ``None`` for a header that joined files repeat."""
        options = self._options
        dialect = self.layout.dialect
        where = f"{self._text.path}, line {record.number}"
        body = record.body
        values = dialect.values_in(record.cells, body)
        has_surplus = bool("".join(record.cells[dialect.used :]).strip())
        is_short = values is None or (len(record.cells) < dialect.used and not options.is_table)
        if record.has_lone_cr(dialect.quoted) or ("\ufeff" in body and (has_surplus or is_short)):
            raise two_lines(where)
        if values is None or is_short:
            raise too_few_fields(where, body, dialect, options)
        path = values[options.path_at]
        if "\ufeff" in path:
            raise two_lines(where)
        if plain_name(path) in self._header_names and names_all(record.cells, options.fields):
            if list(map(plain_name, values)) != list(map(plain_name, options.fields)):
                raise DataError(f"{where}: a second header does not fit the first; put the columns in the same order")
            return None
        if has_surplus and not self.layout.is_open_ended:
            raise DataError(
                f"{where}: too many fields in {body[:80]!r}, which does not fit the columns; "
                f"put a value that holds {dialect.delimiter!r} in quotes"
            )
        if not path and not options.is_table:  # A table's paths are checked later, whatever its format.
            raise DataError(f"{where}: {options.path_field} is empty; fill it in, or remove the line")
        return values


@dataclass
class _Progress:
    """How far a pass has come: the next block's offset and first line, and the end of the last record read."""

    offset: int
    number: int = 1
    record_end: int = 0
