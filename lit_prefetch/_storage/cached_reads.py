"""``disk_cache=``: serve remote reads from local disk, and never those of a file that has changed.

A shard, and a file in a listing that gives versions, has its version in the keys of its entries. Any other file, such
as an image that a table names, has it inside its entry. Each later dataset asks the store once whether it still holds.
"""

import asyncio
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lit_prefetch._storage.cache_cleanup import READS, Budget
from lit_prefetch._storage.connections import on_thread
from lit_prefetch._storage.disk_cache import cache_folder
from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.remote import Entry, Remote
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.file_versions import FileVersion
from lit_prefetch._utils.keys import digest

_TOUCH_SECONDS = 60
_CRC = 4


class Key(NamedTuple):
    # The entries of one group give way together.
    group: str
    name: str


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC, "little")


class ReadCache:
    """One dataset's part of a cache on local disk.

    An entry is its bytes and their CRC. It appears whole or not at all.

    Args:
        is_current: Whether the dataset may still read the group with this name.
    """

    def __init__(self, budget: int, dataset: str, is_current: Callable[[str], bool]) -> None:
        root = cache_folder()
        self._folder = root / READS / dataset
        self._budget = Budget(root, budget, self._folder, is_current)
        self._full = False
        self._touched: dict[Path, float] = {}

    def _path(self, key: Key) -> Path:
        return self._folder / key.group / key.name

    def _touch(self, folder: Path) -> None:
        if time.time() - self._touched.get(folder, 0) > _TOUCH_SECONDS:
            self._touched[folder] = time.time()
            with suppress(OSError):
                os.utime(folder)

    def get(self, key: Key) -> bytes | None:
        path = self._path(key)
        self._touch(self._folder)
        try:
            entry = files.read(str(path))
        except OSError:
            return None
        self._touch(path.parent)
        data = entry[:-_CRC]
        return data if entry[-_CRC:] == _crc(data) else None

    def checked_at(self, key: Key) -> int:
        """Return when the entry was written or last confirmed, in nanoseconds, or 0 if there is none."""
        with suppress(OSError):
            return os.stat(f"{self._folder}/{key.group}/{key.name}").st_mtime_ns
        return 0

    def confirm(self, key: Key) -> None:
        now = time.time_ns()  # The file system's own clock is coarser.
        with suppress(OSError):
            os.utime(self._path(key), ns=(now, now))

    def remove(self, key: Key) -> None:
        with suppress(OSError):
            self._full = not self._budget.reserve(0, self._path(key))

    def put(self, key: Key, data: bytes) -> None:
        """Store an entry if there is room."""
        if self._full:
            return
        target = self._path(key)
        try:
            self._full = not self._budget.reserve(len(data) + _CRC, target)
            if not self._full:
                target.parent.mkdir(parents=True, exist_ok=True)
                files.write(str(target), data + _crc(data))
                self.confirm(key)
        except OSError as error:
            if not self._full:
                self._full = True
                log.warning("lit_prefetch: disk_cache stops growing, as %s cannot be written (%s)", self._folder, error)


class KnownFiles:
    def __init__(self) -> None:
        self.opened_ns = time.time_ns()
        # A file keeps the version that it had when the dataset first looked.
        self.versions: dict[str, FileVersion] = {}
        self._listings: set[int] = set()
        self._folders_with_tags: set[str] = set()
        self._key: tuple[int, int] = (0, 0)

    def add_folder(self, folder: str, entries: Sequence[Entry]) -> None:
        self._listings.add(int(digest(os.fsencode(repr((folder, entries)))), 16))
        if all(entry.is_folder or entry.has_tag for entry in entries):
            self._folders_with_tags.add(folder)

    def is_listed(self, path: str) -> bool:
        """Whether ``listings_key`` changes whenever this file does."""
        return bool(self._folders_with_tags) and files.parent(path) in self._folders_with_tags

    def listings_key(self) -> int:
        """Return a hash of all the folders that were read, in any order."""
        count, key = self._key
        if count != len(self._listings):
            listings = tuple(self._listings)
            key = 0
            for listing in listings:
                key ^= listing
            self._key = (len(listings), key)
        return key


# The group of the entries that hold their version, and its length there.
_FILES = "files"
_VERSION_BYTES = 16


def _hash(*parts: object, size: int = 8) -> str:
    return digest(os.fsencode(repr(parts)), size=size)


async def read_together(remote: Remote, spans: Sequence[Span], version: FileVersion | None) -> dict[Span, bytes]:
    """Read neighbouring spans of one file in one request."""
    path, first, _ = spans[0]
    _, _, last = spans[-1]
    block = (await remote.read(path, first, last, version)).data
    found = {}
    for span in spans:
        _, start, stop = span
        found[span] = block[start - first : None if stop is None else stop - first]
    return found


class CachedReads:
    def __init__(self, remote: Remote, known: KnownFiles, budget: int, dataset: str) -> None:
        self._remote = remote
        self._known = known
        self._cache = ReadCache(budget, dataset, self._is_current)
        self._shard_groups: set[str] = set()

    def _shard_group(self, path: str) -> str:
        return _hash(self._remote.name(path), *self._known.versions[path])

    def _is_current(self, group: str) -> bool:
        if len(self._shard_groups) != len(self._known.versions):
            self._shard_groups = set(map(self._shard_group, tuple(self._known.versions)))
        return group in self._shard_groups or group.partition("-")[0] in (_FILES, _hash(self._known.listings_key()))

    def _key(self, span: Span) -> Key:
        path, start, stop = span
        name = _hash(self._remote.name(path), start, stop, size=16)
        if path in self._known.versions:
            return Key(self._shard_group(path), name)
        prefix = _hash(self._known.listings_key()) if self._known.is_listed(path) else _FILES
        return Key(f"{prefix}-{name[:2]}", name)

    def _has_version_in_key(self, path: str) -> bool:
        return path in self._known.versions or self._known.is_listed(path)

    def is_ready(self, span: Span) -> bool:
        """Whether the span has an entry that needs no request."""
        checked_at = self._cache.checked_at(self._key(span))
        if self._has_version_in_key(span[0]):
            return checked_at > 0
        return checked_at >= self._known.opened_ns

    def read_ready(self, span: Span) -> bytes | None:
        entry = self._cache.get(self._key(span)) if self.is_ready(span) else None
        return entry if entry is None or self._has_version_in_key(span[0]) else entry[_VERSION_BYTES:]

    async def fetch(self, spans: Sequence[Span]) -> dict[Span, bytes]:
        """Read neighbouring spans of one file: from the cache, and the rest in one request."""
        path, _, _ = spans[0]
        if not self._has_version_in_key(path):
            return {span: await self._read_file(span) for span in spans}
        found = await on_thread(lambda: self._entries(spans))
        missing = [span for span in spans if span not in found]
        if missing:
            fetched = await read_together(self._remote, missing, self._known.versions.get(path))
            await on_thread(lambda: self._put(fetched))
            found.update(fetched)
        return found

    def _put(self, fetched: dict[Span, bytes]) -> None:
        for span, data in fetched.items():
            self._cache.put(self._key(span), data)

    def _entries(self, spans: Sequence[Span]) -> dict[Span, bytes]:
        found = {span: self._cache.get(self._key(span)) for span in spans}
        return {span: data for span, data in found.items() if data is not None}

    async def _read_file(self, span: Span) -> bytes:
        data = await self._unchanged_entry(span)
        if data is not None:
            return data
        answer, version = await self._remote.read_with_version(*span)
        # In place of an image, a server may send a page that says to sign in.
        if version is not None and not answer.is_web_page:
            await on_thread(lambda: self._cache.put(self._key(span), _hash(*version).encode() + answer.data))
        return answer.data

    async def _unchanged_entry(self, span: Span) -> bytes | None:
        path, _, _ = span
        key = self._key(span)
        checked_at, entry = await on_thread(lambda: (self._cache.checked_at(key), self._cache.get(key)))
        if entry is None:
            return None
        if checked_at < self._known.opened_ns:
            version = await self._remote.version(path)
            if version is None or entry[:_VERSION_BYTES] != _hash(*version).encode():
                await on_thread(lambda: self._cache.remove(key))
                return None
            await on_thread(lambda: self._cache.confirm(key))
        return entry[_VERSION_BYTES:]

    async def check(self, spans: Sequence[Span]) -> None:
        """Ask now whether these entries still hold. A failure is left to the read that needs the file."""

        async def check_one(span: Span) -> None:
            with suppress(StorageError):
                await self._unchanged_entry(span)

        await asyncio.gather(*(check_one(span) for span in spans if not self._has_version_in_key(span[0])))
