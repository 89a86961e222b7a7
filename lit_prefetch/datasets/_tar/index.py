"""The index of a tar file: its members, grouped into samples as WebDataset groups them."""

import io
import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.errors import DataError

VERSION = 1
BLOCK = tarfile.BLOCKSIZE
# So much of what follows the last member is checked to be zeros.
_TAIL = 1 << 20
_LONGEST_HEADER = 16 << 20
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")
Index = dict[str, NDArray[Any]]


class _Headers:
    """The file as tarfile sees it. That reads a long name or a pax header of whatever size the file claims."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._path = path
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.next_member()

    def next_member(self) -> None:
        self._left = _LONGEST_HEADER

    def read(self, size: int) -> bytes:
        self._left -= size
        if size < 0 or self._left < 0:
            raise DataError(
                f"{self._path} is damaged at offset {self.tell()}: a header is past the limit of "
                f"{_LONGEST_HEADER:,} bytes"
            )
        return self._file.read(size)


def padded(size: int) -> int:
    """Round up to whole blocks."""
    return (size + BLOCK - 1) // BLOCK * BLOCK


def about_index(index: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(str(index["about"])))


def _members(path: str, file: IO[bytes], size: int) -> list[tuple[str, int, int, int]]:
    found: list[tuple[str, int, int, int]] = []
    by_name = dict[str, tuple[int, int, int]]()
    end = 0
    headers: Any = _Headers(path, file)
    try:
        with tarfile.open(fileobj=headers, mode="r:", encoding="utf-8") as archive:
            for info in archive:
                headers.next_member()
                end = info.offset_data + padded(info.size)
                if end > size:
                    raise DataError(f"{path} is cut short: {info.name} at offset {info.offset} goes past its end")
                if info.issym() or info.issparse() or (info.islnk() and info.linkname not in by_name):
                    raise DataError(f"{path}: {info.name} is a link or a sparse file; pack it with tar --dereference")
                if info.isreg():
                    file.seek(info.offset_data - BLOCK)
                    by_name[info.name] = (info.offset_data, info.size, zlib.crc32(file.read(BLOCK)))
                if info.isreg() or info.islnk():
                    found.append((info.name.removeprefix("./"), *by_name[info.linkname if info.islnk() else info.name]))
    except tarfile.TarError as error:
        raise DataError(f"{path} is cut short or damaged at offset {end}, or is no tar file ({error})") from None
    file.seek(end)
    # tarfile takes a damaged header, and the end of the file, for the end of the archive.
    tail = file.read(_TAIL)
    if len(tail) < BLOCK or tail.strip(b"\0"):
        raise DataError(f"{path} is cut short or damaged at offset {end}, or has another archive joined to it")
    return found


def _sample_name(name: str) -> re.Match[str] | None:
    """Match a member's key and its ending, unless it is of no sample."""
    return None if re.match(r"__[^/]*(__|MACOSX)(/|$)", name) else _NAME.fullmatch(name)


def has_sample_in(tail: bytes) -> bool:
    """Whether the bytes after an index's last member may hold another sample, and not just folders or a README."""
    if not tail.strip(b"\0"):
        return False
    try:
        headers: Any = _Headers("the tail", io.BytesIO(tail))
        with tarfile.open(fileobj=headers, mode="r:", encoding="utf-8") as archive:
            return any(info.isreg() and _sample_name(info.name.removeprefix("./")) for info in archive)
    except (tarfile.TarError, DataError):
        return True


def scan(path: str, file: IO[bytes], size: int) -> Index:
    samples: list[tuple[str, dict[str, tuple[int, int, int]]]] = []
    latest: dict[str, dict[str, tuple[int, int, int]]] = {}
    members = _members(path, file, size) if size else []
    for name, offset, length, crc in members:
        match = _sample_name(name)
        if match is not None:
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


def load(data: bytes, size: int) -> Index | None:
    with suppress(zipfile.BadZipFile, ValueError, KeyError, EOFError), np.load(io.BytesIO(data)) as stored:
        about = about_index(stored)
        return dict(stored) if (about["version"], about["size"]) == (VERSION, size) else None
    return None


def dump(index: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **index)
    return file.getvalue()
