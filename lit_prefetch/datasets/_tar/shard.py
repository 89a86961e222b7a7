"""One tar file: its members, grouped into samples as WebDataset groups them."""

import io
import json
import re
import tarfile
import zipfile
import zlib
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import disk_cache, files
from lit_prefetch._storage.store import Span, Store
from lit_prefetch.datasets._inflating import inflated

VERSION = 1
_BLOCK = tarfile.BLOCKSIZE
# A sample's members are read in one request, unless so many bytes of others lie between them.
_MOST_BETWEEN = 1 << 20
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")
# A member's offset and size, the CRC of its header block, and its number in `endings`.
Member = tuple[int, int, int, int]
Index = dict[str, NDArray[Any]]


def _members(path: str, file: IO[bytes], size: int) -> list[tuple[str, int, int, int]]:
    found: list[tuple[str, int, int, int]] = []
    by_name = dict[str, tuple[int, int, int]]()
    end = 0
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            while (info := archive.next()) is not None:
                end = info.offset_data + (info.size + _BLOCK - 1) // _BLOCK * _BLOCK
                if end > size:
                    raise DataError(f"{path} is cut short: {info.name} at offset {info.offset} goes past its end")
                if info.issym() or info.issparse() or (info.islnk() and info.linkname not in by_name):
                    raise DataError(f"{path}: {info.name} is a link or a sparse file; pack it with tar --dereference")
                if info.isreg():
                    file.seek(info.offset_data - _BLOCK)
                    by_name[info.name] = (info.offset_data, info.size, zlib.crc32(file.read(_BLOCK)))
                if info.isreg() or info.islnk():
                    found.append((info.name.removeprefix("./"), *by_name[info.linkname if info.islnk() else info.name]))
    except tarfile.TarError as error:
        raise DataError(f"{path} is cut short or damaged at offset {end}, or is no tar file ({error})") from None
    file.seek(end)
    # tarfile takes a damaged header, and the end of the file, for the end of the archive.
    tail = file.read(_MOST_BETWEEN)
    if len(tail) < _BLOCK or tail.strip(b"\0"):
        raise DataError(f"{path} is cut short or damaged at offset {end}, or has another archive joined to it")
    return found


def _scan(path: str, file: IO[bytes], size: int) -> Index:
    samples: list[tuple[str, dict[str, tuple[int, int, int]]]] = []
    latest: dict[str, dict[str, tuple[int, int, int]]] = {}
    members = _members(path, file, size) if size else []
    for name, offset, length, crc in members:
        match = _NAME.fullmatch(name)
        if match is not None and not re.match(r"__[^/]*(__|MACOSX)(/|$)", name):
            key = match[1]
            ending = match[2].lower()
            if key not in latest or ending in latest[key]:
                latest[key] = {}
                samples.append((key, latest[key]))
            latest[key][ending] = (offset, length, crc)
    endings = {ending: number for number, ending in enumerate(sorted({e for _, parts in samples for e in parts}))}
    keys = [key.encode(errors="surrogateescape") for key, _ in samples]
    rows = [(*member, endings[ending]) for _, parts in samples for ending, member in parts.items()]
    return {
        "about": np.array(json.dumps({"version": VERSION, "size": size, "endings": list(endings)})),
        "members": np.array(rows, np.int64).reshape(-1, 4),
        "firsts": np.cumsum([0, *(len(parts) for _, parts in samples)], dtype=np.int64),
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "key_ends": np.cumsum([0, *map(len, keys)], dtype=np.int64),
    }


def _load(data: bytes, size: int) -> Index | None:
    with suppress(zipfile.BadZipFile, ValueError, KeyError, EOFError), np.load(io.BytesIO(data)) as stored:
        about = json.loads(str(stored["about"]))
        return dict(stored) if (about["version"], about["size"]) == (VERSION, size) else None
    return None


def _dump(index: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **index)
    return file.getvalue()


class TarShard:
    version = ""  # For shards that were pickled without one.

    def __init__(self, store: Store, path: str, max_inflated: int) -> None:
        self._store = store
        self.path = path
        self.plain = path
        self.version = str(store.stamp(path))
        if store.read(path, 0, min(2, store.stamp(path)[0])) == b"\x1f\x8b":
            self.plain = inflated(store, path, max_inflated)
        self._size = store.stamp(self.plain)[0]
        self._index = self._from_beside() or self._from_cache()
        self.endings: list[str] = json.loads(str(self._index["about"]))["endings"]

    def _scanned(self) -> Index:
        with self._store.open(self.plain) as file:
            return _scan(self.path, file, self._size)

    def _from_beside(self) -> Index | None:
        signed = "?" in self.path and files.is_url(self.path)
        path = f"{self.path}.lpidx"
        index = _load(self._store.read(path), self._size) if not signed and self._store.find(path) else None
        if index is None or not len(index["members"]):
            return index
        # The last member's header shows whether the index is of this file.
        offset, _, crc, _ = index["members"][-1].tolist()
        return index if zlib.crc32(self._store.read(self.plain, offset - _BLOCK, offset)) == crc else None

    def _from_cache(self) -> Index:
        with suppress(disk_cache.Unavailable):  # With no cache to write to, the file is scanned each time.
            stamp = self._store.stamp(self.path)
            for attempt in range(2):
                cached = disk_cache.derived(
                    self.path, stamp, "tar-index-v1", lambda f: f.write(_dump(self._scanned())), rebuild=attempt > 0
                )
                if (index := _load(files.read(cached), self._size)) is not None:
                    return index
        return self._scanned()

    def write_index(self) -> str:
        path = f"{self.path}.lpidx"
        self._store.write(path, _dump(self._index))
        return path

    def __len__(self) -> int:
        return len(self._index["firsts"]) - 1

    def key(self, number: int) -> str:
        start, stop = self._index["key_ends"][number : number + 2]
        return self._index["keys"][start:stop].tobytes().decode(errors="surrogateescape")

    def where(self, number: int) -> str:
        offset = self._index["members"][self._index["firsts"][number], 0] - _BLOCK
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
        if stop - start <= sum(size for _, size, _, _ in members) + _MOST_BETWEEN:
            return [(self.plain, start - _BLOCK, stop)]
        return [(self.plain, offset - _BLOCK, offset + size) for offset, size, _, _ in members]

    def contents(self, number: int, members: list[Member], spans: list[Span], blocks: list[bytes]) -> list[bytes]:
        found = []
        for place, (offset, size, crc, _) in enumerate(members):
            block = blocks[place % len(spans)]
            at = offset - spans[place % len(spans)][1]
            if len(block) < at + size or zlib.crc32(block[at - _BLOCK : at]) != crc:
                raise DataError(f"{self.where(number)} has changed since it was indexed (remove a stale .lpidx file)")
            found.append(block[at : at + size])
        return found

    def index_arrays(self) -> list[NDArray[Any]]:
        return [self._index["members"], self._index["keys"]]
