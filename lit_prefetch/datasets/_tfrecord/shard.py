"""One TFRecord file: its framing, its compression and its index of offsets."""

import itertools
import struct
from array import array
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch.datasets._shards import IndexedShard, index_path
from lit_prefetch.datasets.records import read_many

_HEADER = 12
_FOOTER = 4
_PROBES = 8
_INDEX_MAGIC = b"LPIX\x01\0\0\0"
# Protobuf's own limit on a message.
_LONGEST_RECORD = (1 << 31) - 1


@cache
def _crc32c() -> Callable[[object], int]:
    return cast(Callable[[object], int], import_module("google_crc32c").value)


def _masked_crc(data: bytes | NDArray[np.uint8]) -> bytes:
    crc = _crc32c()(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _length(header: bytes) -> int | None:
    """Return the payload's length, or ``None`` if the header is damaged."""
    is_intact = len(header) >= _HEADER and _masked_crc(header[:8]) == header[8:_HEADER]
    return int.from_bytes(header[:8], "little") if is_intact else None


def _is_compressed(head: bytes) -> bool:
    # A plain record's length can look like either magic number, so its checksum is asked first.
    if len(head) < 2 or _length(head) is not None:
        return False
    return head[:2] == b"\x1f\x8b" or (head[0] & 0x0F == 8 and int.from_bytes(head[:2], "big") % 31 == 0)


def _dump_index(edges: NDArray[np.int64]) -> bytes:
    body = edges.astype("<i8").tobytes()
    return _INDEX_MAGIC + body + _masked_crc(body)


def read_dali_index(text: bytes) -> NDArray[np.int64] | None:
    """The edges of the records in a DALI index, or ``None`` unless they follow each other from 0."""
    try:
        rows = np.array(text.split(), np.int64).reshape(-1, 2)
    except (ValueError, OverflowError):
        return None
    edges = np.append(0, np.cumsum(rows[:, 1]))
    return edges if (rows[:, 0] == edges[:-1]).all() and (rows[:, 1] >= _HEADER + _FOOTER).all() else None


class TFRecordShard(IndexedShard):
    """Record i lies between ``edges[i]`` and ``edges[i + 1]`` of the plain, or inflated, file."""

    def __init__(self, store: Store, path: str, max_inflated: int) -> None:
        super().__init__(store, path, max_inflated, _HEADER, _is_compressed)
        edges = self._from_dali_index() if self._size else np.zeros(1, np.int64)
        self.edges = self._from_cache() if edges is None else edges

    def __len__(self) -> int:
        return len(self.edges) - 1

    def where(self, number: int) -> str:
        return f"{self.path}, record {number} at offset {self.edges[number]}"

    def write_index(self) -> str:
        """Write the index beside the file, in DALI's format."""
        lines = (f"{start} {stop - start}\n" for start, stop in itertools.pairwise(self.edges.tolist()))
        path = index_path(self.path, ".idx")
        self._store.write(path, "".join(lines).encode())
        return path

    def span(self, number: int) -> tuple[str, int, int]:
        return self.plain, self.edges.item(number), self.edges.item(number + 1)

    def payload(self, number: int, record: bytes) -> memoryview:
        _, start, stop = self.span(number)
        if len(record) < stop - start:
            raise DataError(f"{self.where(number)} is cut short")
        if _length(record) != len(record) - _HEADER - _FOOTER:
            raise DataError(
                f"{self.where(number)} has a damaged header, or the file has changed since it was indexed "
                "(remove a stale .idx file)"
            )
        payload = memoryview(record)[_HEADER:-_FOOTER]
        if _masked_crc(np.frombuffer(payload, np.uint8)) != record[-_FOOTER:]:
            raise DataError(f"{self.where(number)} is damaged: its CRC does not match")
        return payload

    def last_checksum(self) -> bytes:
        """The last record's checksum, which tells apart files whose records have the same lengths."""
        return self._store.read(self.plain, self._size - _FOOTER, self._size) if self._size else b""

    def _from_dali_index(self) -> NDArray[np.int64] | None:
        for path in dict.fromkeys(files.companion(self.path, ".idx", replace=replace) for replace in (False, True)):
            text = self._store.read_optional(path)
            edges = None if text is None else read_dali_index(text)
            if edges is not None and edges[-1] == self._size and self._seems_to_fit(edges):
                return edges
        return None

    def _seems_to_fit(self, edges: NDArray[np.int64]) -> bool:
        """Compare the lengths of some records. Each read checks its own."""
        probes = np.unique(np.linspace(0, len(edges) - 2, _PROBES).astype(int))
        headers = read_many(self._store, [(self.plain, start, start + _HEADER) for start in edges[probes].tolist()])
        lengths: list[int] = (np.diff(edges)[probes] - _HEADER - _FOOTER).tolist()
        return list(map(_length, headers)) == lengths

    def _from_cache(self) -> NDArray[np.int64]:
        return self._cached_index("tfrecord-index-v1", self._scan, _dump_index, self._load_index)

    def _load_index(self, data: bytes) -> NDArray[np.int64] | None:
        body = data[len(_INDEX_MAGIC) : -_FOOTER]
        if not data.startswith(_INDEX_MAGIC) or not body or _masked_crc(body) != data[-_FOOTER:]:
            return None
        edges = np.frombuffer(body, "<i8").astype(np.int64)
        return edges if edges[-1] == self._size else None

    def _scan(self) -> NDArray[np.int64]:
        edges = array("q", [0])
        with self._store.open(self.plain) as file:
            for number in itertools.count():
                if (offset := edges[-1]) == self._size:
                    break
                file.seek(offset)
                header = file.read(_HEADER)
                length = _length(header)
                where = f"{self.path}, record {number} at offset {offset}"
                if len(header) < _HEADER:
                    raise DataError(f"{where} is cut short")
                if length is None:
                    raise DataError(f"{where} has a header whose CRC does not match: damaged, or no TFRecord")
                if length > min(_LONGEST_RECORD, self._size - offset - _HEADER - _FOOTER):
                    raise DataError(f"{where} is cut short, or its length of {length:,} bytes is wrong")
                edges.append(offset + _HEADER + length + _FOOTER)
        return np.array(edges, np.int64)
