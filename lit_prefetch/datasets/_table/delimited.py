"""The reader of CSV, TSV and plain text files, for ``ImageTable`` and ``IndexFile`` alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters.pyarrow import Array, arrow, pool, take, texts_from
from lit_prefetch._storage.retrying import file_changed
from lit_prefetch._utils.daemon_threads import map_ahead
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.limits import usable_cpus
from lit_prefetch.datasets._table.layout import find_layout, names_all, plain_name, too_few_fields
from lit_prefetch.datasets._table.options import Options
from lit_prefetch.datasets._table.plain_lines import Block, parse_block
from lit_prefetch.datasets._table.records import Record, RecordReader, two_lines
from lit_prefetch.datasets._table.text import TextFile

_BLOCK_BYTES = 1 << 19
_MOST_THREADS = 4


class Rows(NamedTuple):
    """Some records that follow each other. Each array has an entry for each."""

    line_numbers: NDArray[np.int64]
    # Where its bytes are, without the last line feed.
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    texts: Array
    # Their cells may have outer spaces.
    columns: list[Array]


class DelimitedFile:
    def __init__(self, text: TextFile, options: Options) -> None:
        self._text = text
        self._options = options
        with open(text.readable, "rb") as file:
            self.layout = find_layout(text, file, options)
        self._header_names = set(map(plain_name, self.layout.header or ()))

    def rows(self, fields: Sequence[int]) -> Iterator[Rows]:
        """Check every record, and yield those with these numbers among the options' fields."""
        dialect = self.layout.dialect
        columns = [dialect.columns[field] for field in fields]
        path_column = dialect.columns[self._options.path_at]

        def parse(data: bytes) -> tuple[bytes, Block]:
            return data, parse_block(data, self.layout, path_column, columns)

        threads = min(_MOST_THREADS, usable_cpus())
        with open(self._text.readable, "rb") as blocks, open(self._text.readable, "rb") as file:
            place = _Place(self._text.start)
            reader = RecordReader(self._text, file, dialect, self._options.path_at)
            for data, block in map_ahead(parse, self._blocks(blocks), threads, 2 * threads):
                if len(data) > self._text.max_line:
                    self._check_lengths(data, place.number)
                if not data.isascii():
                    self._text.decoded(data, place.number)
                rows = self._merged(block, place, reader, fields)
                place.offset += len(data)
                place.number += len(block.is_plain)
                if len(rows.starts):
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

    def _merged(self, block: Block, place: "_Place", reader: RecordReader, fields: Sequence[int]) -> Rows:
        """Return the block's plain lines with its other records, which are read one by one."""
        starts = block.edges[:-1] + place.offset
        numbers = np.arange(place.number, place.number + len(starts))
        lengths = np.diff(block.edges) - 1
        is_skipped = starts < place.record_end
        if place.number <= max(self.layout.skipped, default=0):
            is_skipped |= np.isin(numbers, list(self.layout.skipped))
        if block.is_plain.all() and not is_skipped.any():
            return Rows(numbers, starts, lengths, block.texts, block.columns)
        is_kept = block.is_plain & ~is_skipped
        # Each line's place among the plain lines, which the other records follow.
        order = np.cumsum(block.is_plain) - 1
        texts = list[str]()
        values = []
        for line in np.flatnonzero(~block.is_plain & ~is_skipped).tolist():
            if starts.item(line) < place.record_end:
                continue
            record = reader.read(starts.item(line), place.number + line)
            if record is None:
                raise file_changed(self._text.path)
            place.record_end = record.end
            is_kept[line + 1 : record.next_number - place.number] = False
            its_values = None if reader.is_blank(record) else self._checked_values(record)
            if its_values is not None:
                is_kept[line] = True
                order[line] = len(block.texts) + len(texts)
                starts[line] = record.offset
                lengths[line] = record.length
                texts.append(record.text)
                values.append(its_values)

        def with_others(plain: Array, others: list[str]) -> Array:
            return take(arrow().concat_arrays([plain, texts_from(others)], pool()), order[is_kept])

        columns = [
            with_others(plain, [its_values[field] for its_values in values])
            for plain, field in zip(block.columns, fields, strict=True)
        ]
        return Rows(numbers[is_kept], starts[is_kept], lengths[is_kept], with_others(block.texts, texts), columns)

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
class _Place:
    """How far a pass has come: the next block's offset and first line, and the end of the last record read."""

    offset: int
    number: int = 1
    record_end: int = 0
