"""``Store``: how one dataset reads, from local files and fsspec URLs alike. It forks and pickles freely."""

import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, TypeVar

from tqdm.auto import tqdm

from lit_prefetch._core.errors import check_int, check_timeout, parse_bytes
from lit_prefetch._core.keys import digest
from lit_prefetch._storage import files
from lit_prefetch._storage.kept_reads import KeptReads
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
    """For listings and indexes. A progress bar shows if it takes over two seconds."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(min(16, len(items)))
    try:
        quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        return list(tqdm(pool.map(function, items), title, len(items), leave=False, delay=2, disable=quiet))
    finally:
        pool.shutdown(cancel_futures=True)


def _neighbours(spans: Iterable[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for span in sorted(set(spans), key=lambda span: span[:2]):
        (path, start, stop) = span
        last = groups[-1][-1] if groups else ("", 0, None)
        near = path == last[0] and stop is not None and last[2] is not None and 0 <= start - last[2] <= _GAP
        if near and (stop or 0) - groups[-1][0][1] <= _LONGEST_REQUEST:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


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
        self._at = self._at + len(data)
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
        self._kept: KeptReads | None = None
        self._stamps: dict[str, tuple[int, str]] = {}
        # Of all that was looked at, in any order. It is the version of files that have no stamp of their own.
        self._seen = 0
        self._lock = threading.Lock()
        self._name = ""
        self._workers: tuple[int, ThreadPoolExecutor, dict[Span, Future[dict[Span, bytes]]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def path(self, given: files.PathLike) -> str:
        """An absolute path, or a URL without its credentials, for what a user gave."""
        path = self._remote.secrets.hide(files.absolute(given))
        self._name = self._name or digest(os.fsencode(path))
        return path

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
        if path not in self._stamps and (found := self._remote.stamp(path)) is not None:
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
        self._note(folder, found := self._remote.list(folder))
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
        with open(partial := f"{path}.partial", "wb") as file:
            file.write(data)
        os.replace(partial, path)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        if not files.is_url(path):
            return files.read(path, start, stop)
        coming = self._in_flight().pop(span := (path, start, stop), None)
        return (self._fetch([span]) if coming is None else coming.result())[span]

    def read_ahead(self, spans: Iterable[Span]) -> None:
        """Start the remote ones among these reads, for ``read`` to pick up."""
        coming = self._in_flight()
        for group in _neighbours(span for span in spans if files.is_url(span[0]) and span not in coming):
            assert self._workers is not None
            coming.update(dict.fromkeys(group, self._workers[1].submit(self._fetch, group)))
        for span in tuple(coming)[:-_MOST_AHEAD] if len(coming) > _MOST_AHEAD else ():  # Of passes that were left.
            coming.pop(span, None)

    def _in_flight(self) -> dict[Span, Future[dict[Span, bytes]]]:
        if self._workers is None or self._workers[0] != os.getpid():
            self._workers = (os.getpid(), ThreadPoolExecutor(CONNECTIONS, "storage read"), {})
        return self._workers[2]

    def _key(self, span: Span) -> str:
        return digest(os.fsencode(repr((span, self._stamps.get(span[0], self._seen)))), size=16)

    def _fetch(self, group: Sequence[Span]) -> dict[Span, bytes]:
        if self._budget is not None and self._kept is None:
            self._kept = KeptReads(self._budget, self._name or "records")
        kept = self._kept
        found = {span: data for span in group if kept and (data := kept.get(self._key(span))) is not None}
        if missing := [span for span in group if span not in found]:
            path, first, _ = missing[0]
            block = self._remote.read(path, first, missing[-1][2])
            for span in missing:
                found[span] = block[span[1] - first : None if span[2] is None else span[2] - first]
                if kept is not None:
                    kept.put(self._key(span), found[span])
        return found


DEFAULT_STORE = Store()
