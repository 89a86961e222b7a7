"""``Store``: how one dataset reads, from local files and fsspec URLs alike. It forks and pickles freely."""

import io
import operator
import os
import stat
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from tqdm.auto import tqdm

from lit_prefetch._core.errors import check_int, check_timeout, parse_bytes
from lit_prefetch._core.keys import digest
from lit_prefetch._storage import files
from lit_prefetch._storage.read_cache import ReadCache
from lit_prefetch._storage.remote import CONNECTIONS, Entry, Remote

T = TypeVar("T")
R = TypeVar("R")
# A file, and the bytes from a start to a stop in it, or to its end.
Span = tuple[str, int, int | None]

RETRIES = 8
READ_TIMEOUT = 60.0
# Neighbours are read together across a gap of up to so many bytes, and up to so many bytes in all.
_GAP = 4096
_LONGEST_REQUEST = 8 << 20
_MOST_AHEAD = 4096


def in_parallel(function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """Map ``function`` over ``items`` on threads. A progress bar shows if that takes over two seconds."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(min(16, len(items)))
    try:
        quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        return list(tqdm(pool.map(function, items), title, len(items), leave=False, delay=2, disable=quiet))
    finally:
        pool.shutdown(cancel_futures=True)


def _can_join(group: list[Span], span: Span) -> bool:
    """Whether one request can read both the group and ``span``, which comes after it."""
    path, start, stop = span
    _, group_start, _ = group[0]
    group_path, _, group_stop = group[-1]
    if path != group_path or stop is None or group_stop is None:
        return False
    return 0 <= start - group_stop <= _GAP and stop - group_start <= _LONGEST_REQUEST


def _neighbours(spans: Iterable[Span]) -> list[list[Span]]:
    """Group the spans that one request can read."""
    groups: list[list[Span]] = []
    by_path_and_start = operator.itemgetter(0, 1)
    for span in sorted(set(spans), key=by_path_and_start):
        if groups and _can_join(groups[-1], span):
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


class _Requests(NamedTuple):
    """The reads that one process has started early."""

    process: int
    threads: ThreadPoolExecutor
    in_flight: dict[Span, Future[dict[Span, bytes]]]


class _RemoteFile(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._at, min(self._size, self._at + min(len(buffer), _LONGEST_REQUEST)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class Store:
    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        limits = check_int("retries", retries, 0), check_timeout("read_timeout", read_timeout)
        self._remote = Remote(storage_options or {}, *limits)
        self._budget = None if disk_cache is None else parse_bytes("disk_cache", disk_cache)
        self._read_cache: ReadCache | None = None
        self._stamps: dict[str, tuple[int, str]] = {}
        # Of all that was looked at, in any order. It is the version of files that have no stamp of their own.
        self._seen = 0
        self._lock = threading.Lock()
        self._name = ""
        self._requests: _Requests | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_requests": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def path(self, given: files.PathLike) -> str:
        """An absolute path, or a URL without its credentials, for what a user gave."""
        path = self._remote.secrets.hide(files.absolute(given))
        self._name = self._name or digest(os.fsencode(path))
        return path

    def full_name(self, path: str) -> str:
        """Return a text that no other file has, in any store. It may hold secrets, so it is only for hashing."""
        return self._remote.full_name(path) if "://" in path else path

    def _note(self, *facts: object) -> None:
        with self._lock:
            self._seen ^= int(digest(os.fsencode(repr(facts))), 16)

    def find(self, path: str) -> tuple[int, str] | None:
        """A file's size, and a text that changes whenever its content may have. ``None`` if there is no such file."""
        if not files.is_url(path):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return (
                None if stat.S_ISDIR(status.st_mode) else (status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
            )
        if path not in self._stamps:
            found = self._remote.stamp(path)
            if found is not None:
                self._stamps[path] = found
        return self._stamps.get(path)

    def stamp(self, path: str) -> tuple[int, str]:
        if (found := self.find(path)) is None:
            raise FileNotFoundError(f"there is no file {path}")
        return found

    def note_listing(self, path: str) -> None:
        """Say that this file names others, so that what was kept of them is dropped when it changes."""
        self._note(path, self.stamp(path))

    def list(self, folder: str) -> Sequence[Entry]:
        if not files.is_url(folder):
            with os.scandir(folder) as entries:
                return sorted(Entry(entry.name, entry.is_dir()) for entry in entries)
        found = self._remote.list(folder)
        self._note(folder, found)
        return found

    def open(self, path: str, buffer: int = _LONGEST_REQUEST) -> IO[bytes]:
        if not files.is_url(path):
            return open(path, "rb")
        return io.BufferedReader(
            _RemoteFile(lambda start, stop: self._remote.read(path, start, stop), self.stamp(path)[0]), buffer
        )

    def write(self, path: str, data: bytes) -> None:
        if files.is_url(path):
            return self._remote.write(path, data)
        partial = f"{path}.partial"
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, path)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if not files.is_url(path):
            return files.read(path, start, stop)
        span = (path, start, stop)
        started = self._own_requests().in_flight.pop(span, None)
        found = self._fetch([span]) if started is None else started.result()
        return found[span]

    def read_ahead(self, spans: Iterable[Span]) -> None:
        """Start the remote ones among these reads, for ``read`` to pick up."""
        _, threads, in_flight = self._own_requests()
        remote = [(path, start, stop) for path, start, stop in spans if files.is_url(path)]
        for group in _neighbours(span for span in remote if span not in in_flight):
            in_flight.update(dict.fromkeys(group, threads.submit(self._fetch, group)))
        if len(in_flight) > _MOST_AHEAD:  # The oldest are of passes that were abandoned.
            for span in tuple(in_flight)[:-_MOST_AHEAD]:
                in_flight.pop(span, None)

    def _own_requests(self) -> _Requests:
        """Return this process's requests. Threads do not survive a fork, so each process starts its own."""
        if self._requests is None or self._requests.process != os.getpid():
            self._requests = _Requests(os.getpid(), ThreadPoolExecutor(CONNECTIONS, "storage read"), {})
        return self._requests

    def _key(self, span: Span) -> str:
        path, _, _ = span
        return digest(os.fsencode(repr((span, self._stamps.get(path, self._seen)))), size=16)

    def _fetch(self, group: Sequence[Span]) -> dict[Span, bytes]:
        """Read neighbouring spans: from the disk cache, and the rest in one request."""
        if self._budget is not None and self._read_cache is None:
            self._read_cache = ReadCache(self._budget, self._name or "records")
        cache = self._read_cache
        found = {}
        missing = []
        for span in group:
            data = None if cache is None else cache.get(self._key(span))
            if data is None:
                missing.append(span)
            else:
                found[span] = data
        if not missing:
            return found
        path, block_start, _ = missing[0]
        _, _, block_stop = missing[-1]
        block = self._remote.read(path, block_start, block_stop)
        for span in missing:
            _, start, stop = span
            found[span] = block[start - block_start : None if stop is None else stop - block_start]
            if cache is not None:
                cache.put(self._key(span), found[span])
        return found


DEFAULT_STORE = Store()
