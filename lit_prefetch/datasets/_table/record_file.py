"""One file of records, checked once and then held as byte offsets alone."""

import io
import json
import zlib
from dataclasses import astuple, dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.retrying import file_changed
from lit_prefetch.datasets._table.dialect import Dialect
from lit_prefetch.datasets._table.text import TextFile

# The offsets of a smaller file are found again at each start, and each of its records has a CRC of its own.
WORTH_CACHING = 1 << 20
# In a larger file the records of about so many bytes share one. A CRC for each costs a Python call for each.
_GROUP_BYTES = 4096


@dataclass(frozen=True)
class Offsets:
    """Record i is the bytes ``starts[i]`` to ``starts[i] + lengths[i]``."""

    starts: NDArray[Any]
    lengths: NDArray[Any]
    # The CRC of each run of `group` records, which shows whether they are still where they were.
    crcs: NDArray[np.uint32]
    group: int
    # Of all the records. Checkpoints know the file by it.
    checksum: int
    # None where each record is a JSON list of its fields.
    dialect: Dialect | None

    def dumps(self) -> bytes:
        dialect = None if self.dialect is None else astuple(self.dialect)
        about = json.dumps([self.checksum, dialect, self.group])
        file = io.BytesIO()
        np.savez(file, starts=self.starts, lengths=self.lengths, marks=self.crcs, about=about)
        return file.getvalue()


def load_offsets(path: str) -> Offsets:
    with np.load(path) as stored:
        checksum, layout, group = json.loads(str(stored["about"]))
        dialect = None if layout is None else Dialect(layout[0], layout[1], tuple(layout[2]), *layout[3:])
        return Offsets(stored["starts"], stored["lengths"], stored["marks"], group, checksum, dialect)


def compact(numbers: NDArray[Any]) -> NDArray[Any]:
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))), copy=False)


def _crcs(readable: str, starts: NDArray[Any], lengths: NDArray[Any], group: int) -> NDArray[np.uint32]:
    lasts = np.minimum(np.arange(group - 1, len(starts) + group - 1, group), len(starts) - 1)
    stops = starts[lasts].astype(np.int64) + lengths[lasts].astype(np.int64)
    crcs = []
    with open(readable, "rb", buffering=1 << 18) as file:
        for start, stop in zip(starts[::group].tolist(), stops.tolist(), strict=True):
            file.seek(start)
            crcs.append(zlib.crc32(file.read(stop - start)))
    return np.array(crcs, np.uint32)


def offsets_in(
    readable: str, starts: NDArray[Any], lengths: NDArray[Any], checksum: int, dialect: Dialect | None
) -> Offsets:
    size = int(starts.max(initial=0))
    group = max(1, _GROUP_BYTES * len(starts) // size) if size >= WORTH_CACHING else 1
    return Offsets(compact(starts), compact(lengths), _crcs(readable, starts, lengths, group), group, checksum, dialect)


@dataclass(frozen=True)
class RecordFile:
    text: TextFile
    offsets: Offsets

    def __len__(self) -> int:
        return len(self.offsets.starts)

    def span(self, number: int) -> tuple[str, int, int]:
        """Return the bytes to read for a record: those of its group."""
        offsets = self.offsets
        first = number - number % offsets.group
        last = min(first + offsets.group, len(self)) - 1
        return self.text.readable, offsets.starts.item(first), offsets.starts.item(last) + offsets.lengths.item(last)

    def values(self, number: int, data: bytes) -> list[Any]:
        """``data`` is the bytes of ``span(number)``."""
        offsets = self.offsets
        if zlib.crc32(data) != offsets.crcs.item(number // offsets.group):
            raise file_changed(self.text.path)
        start = offsets.starts.item(number) - offsets.starts.item(number - number % offsets.group)
        text = data[start : start + offsets.lengths.item(number)].decode()
        return cast(list[Any], json.loads(text) if offsets.dialect is None else offsets.dialect.values(text))

    def check_unchanged(self) -> None:
        offsets = self.offsets
        if not np.array_equal(_crcs(self.text.readable, offsets.starts, offsets.lengths, offsets.group), offsets.crcs):
            raise file_changed(self.text.path)
