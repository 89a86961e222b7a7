"""One file of records, checked once and then held as byte offsets alone."""

import json
import zlib
from array import array
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import files
from lit_prefetch.datasets._table.dialect import Dialect

_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Options:
    fields: tuple[str, ...]
    delimiter: str | None
    encoding: str | None
    header: bool | None

    @property
    def path_field(self) -> str:
        return "img_path" if "img_path" in self.fields else self.fields[0]


@dataclass(frozen=True)
class RecordFile:
    """Record i is the bytes ``starts[i]`` to ``starts[i] + lengths[i]`` of ``readable``."""

    path: str
    readable: str
    starts: NDArray[Any]
    lengths: NDArray[Any]
    # Each record's CRC, which shows whether it is still where it was.
    crcs: NDArray[np.uint32]
    checksum: int
    # None where each record is a JSON list of its fields.
    dialect: Dialect | None

    def span(self, number: int) -> tuple[int, int]:
        start = self.starts.item(number)
        return start, start + self.lengths.item(number)

    def values(self, number: int, data: bytes) -> list[Any]:
        if zlib.crc32(data) != self.crcs.item(number):
            raise DataError(f"{self.path} has changed since it was opened; build the IndexFile again")
        return cast(list[Any], json.loads(data) if self.dialect is None else self.dialect.values(data.decode()))

    def column(self, field: int) -> list[Any]:
        """One field of every record, from one pass over the file."""
        found: list[Any] = []
        for first in range(0, len(self.starts), _ROWS_AT_ONCE):
            starts, lengths = (array[first : first + _ROWS_AT_ONCE].tolist() for array in (self.starts, self.lengths))
            block = files.read(self.readable, starts[0], starts[-1] + lengths[-1])
            lines = [
                block[start - starts[0] : start - starts[0] + size] for start, size in zip(starts, lengths, strict=True)
            ]
            is_intact = list(map(zlib.crc32, lines)) == self.crcs[first : first + _ROWS_AT_ONCE].tolist()
            cells = self.dialect.column(list(map(bytes.decode, lines)), field) if is_intact and self.dialect else None
            found += cells or [self.values(number, line)[field] for number, line in enumerate(lines, first)]
        return found


def compact(values: "array[int]") -> NDArray[Any]:
    numbers = np.frombuffer(values, values.typecode)
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))))
