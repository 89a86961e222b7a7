"""One tar file: where its index comes from, and how a sample's members are read."""

import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.retrying import FileChanged
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.keys import derive
from lit_prefetch.datasets._inflating import GZIP
from lit_prefetch.datasets._shards import IndexedShard, index_path
from lit_prefetch.datasets._tar.index import BLOCK, Index, about_index, dump, has_sample_in, load, padded, scan
from lit_prefetch.datasets.records import read_many

# A sample's members are read in one request, unless so many bytes of others lie between them.
_MAX_BETWEEN = 1 << 20
# So many headers are compared with an index that was written for a copy of the shard.
_LOCAL_PROBES = 64
_REMOTE_PROBES = 8
_MAX_AFTER = 1 << 16
# A member's offset and size, the CRC of its header block, and its number in `endings`.
Member = tuple[int, int, int, int]


class TarShard(IndexedShard):
    def __init__(self, store: Store, path: str, max_inflated: int) -> None:
        super().__init__(store, path, max_inflated, len(GZIP), lambda head: head == GZIP)
        self._index = self._from_beside() or self._from_cache()
        self.endings: list[str] = about_index(self._index)["endings"]

    def _scanned(self) -> Index:
        with self._store.open(self.plain) as file:
            return scan(self.path, file, self._size)

    def _from_beside(self) -> Index | None:
        data = self._store.read_optional(files.companion(self.path, ".lpidx"))
        index = None if data is None else load(data, self._size)
        if index is None:
            return None
        name, tag = about_index(index).get("source", (None, None))
        if name == derive(self.path) and self.version.is_known:
            return index if tag == self.version.tag else None
        return index if self._seems_to_fit(index) else None

    def _seems_to_fit(self, index: Index) -> bool:
        """Compare some headers, and check that the archive ends where the index does. Each read checks its own."""
        members = index["members"]
        count = _REMOTE_PROBES if files.is_url(self.plain) else _LOCAL_PROBES
        probes = members[np.unique(np.linspace(0, len(members) - 1, min(count, len(members))).astype(int))].tolist()
        end = padded(int((members[:, 0] + members[:, 1]).max(initial=0)))
        spans: list[Span] = [(self.plain, offset - BLOCK, offset) for offset, _, _, _ in probes]
        *headers, tail = read_many(self._store, [*spans, (self.plain, end, min(self._size, end + _MAX_AFTER))])
        return list(map(zlib.crc32, headers)) == [crc for _, _, crc, _ in probes] and not has_sample_in(tail)

    def _from_cache(self) -> Index:
        return self._cached_index("tar-index-v1", self._scanned, dump, lambda data: load(data, self._size))

    def write_index(self) -> str:
        path = index_path(self.path, ".lpidx")
        about = about_index(self._index)
        about["source"] = (derive(self.path), self.version.tag)
        self._store.write(path, dump({**self._index, "about": np.array(json.dumps(about))}))
        return path

    def __len__(self) -> int:
        return len(self._index["firsts"]) - 1

    def key(self, number: int) -> str:
        start, stop = self._index["key_ends"][number : number + 2]
        return self._index["keys"][start:stop].tobytes().decode(errors="surrogateescape")

    def where(self, number: int) -> str:
        offset = self._index["members"][self._index["firsts"][number], 0] - BLOCK
        return f"{self.path}, sample {self.key(number)} at offset {offset}"

    def members(self, number: int) -> dict[str, Member]:
        start, stop = self._index["firsts"][number : number + 2].tolist()
        return {self.endings[row[3]]: row for row in self._index["members"][start:stop].tolist()}

    def spans(self, members: list[Member]) -> list[Span]:
        """Return one span for all the members, or one for each if they lie far apart.

        Each span starts with a header, whose CRC shows that the file has not changed.
        """
        start = min(offset for offset, _, _, _ in members)
        stop = max(offset + size for offset, size, _, _ in members)
        if stop - start <= sum(size for _, size, _, _ in members) + _MAX_BETWEEN:
            return [(self.plain, start - BLOCK, stop)]
        return [(self.plain, offset - BLOCK, offset + size) for offset, size, _, _ in members]

    def contents(self, number: int, members: list[Member], spans: list[Span], blocks: list[bytes]) -> list[bytes]:
        found = []
        for place, (offset, size, crc, _) in enumerate(members):
            block = blocks[place % len(spans)]
            at = offset - spans[place % len(spans)][1]
            if len(block) < at + size or zlib.crc32(block[at - BLOCK : at]) != crc:
                raise FileChanged(f"{self.where(number)} has changed since it was indexed (remove a stale .lpidx file)")
            found.append(block[at : at + size])
        return found

    def index_arrays(self) -> list[NDArray[Any]]:
        return [self._index["members"], self._index["keys"]]
