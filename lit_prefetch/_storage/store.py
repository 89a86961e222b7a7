"""``Store``: how one dataset reads, from local files and fsspec URLs alike. It forks and pickles freely."""

import io
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any
from weakref import WeakSet

from lit_prefetch._storage import cache_checks, cache_cleanup, disk_cache
from lit_prefetch._storage.cached_reads import CachedReads, KnownFiles, read_together
from lit_prefetch._storage.connections import finish
from lit_prefetch._storage.read_ahead import LONGEST_REQUEST, Fetch, ReadsAhead
from lit_prefetch._storage.read_ahead import Span as Span
from lit_prefetch._storage.remote import Entry, Remote
from lit_prefetch._storage.retrying import AccessDenied, file_changed
from lit_prefetch._utils import files, urls
from lit_prefetch._utils.errors import check_int, check_timeout, explain, parse_bytes
from lit_prefetch._utils.file_versions import FileVersion, local_version
from lit_prefetch._utils.keys import digest

RETRIES = 8
READ_TIMEOUT = 60.0
# So many files in the disk cache are checked when a dataset is built. A small one then trains without a request.
_CHECKED_AT_START = 1024
_NOTE_USE_SECONDS = 3600

# The stores of this process that may read from the cache folder.
_stores: "WeakSet[Store]" = WeakSet()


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
        data = self._read(self._at, min(self._size, self._at + min(len(buffer), LONGEST_REQUEST)))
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
        self._known = KnownFiles()
        # The name of the dataset's folder in the disk cache.
        self._dataset = ""
        self._cached_reads: CachedReads | None = None
        self._reads_ahead: ReadsAhead | None = None
        # The files of the cache folder that the dataset reads from, and when it last said so.
        self._derived: set[str] = set()
        self._noted_use_at = time.time()
        self._has_made_room = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reads_ahead": None, "_cached_reads": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _stores.add(self)

    # Names and versions.

    def path(self, given: files.PathLike) -> str:
        """An absolute path, or a URL without its credentials, for what a user gave."""
        text = os.fspath(given)
        if "::" in text and not os.path.exists(text):
            urls.check_chain(text)
        path = self._remote.secrets.hide(files.absolute(text))
        self._dataset = self._dataset or digest(os.fsencode(path))
        return path

    def name(self, path: str) -> str:
        """Return the name by which every index and cache knows the file."""
        return self._remote.name(path) if files.is_url(path) else path

    def full_name(self, path: str) -> str:
        """Return the name with the store's options, for a cache that has no version. It is only for hashing."""
        return self._remote.full_name(path) if files.is_url(path) else path

    def find(self, path: str) -> FileVersion | None:
        """Return ``None`` if there is no such file. A remote file is asked about once, and later reads must match."""
        if not files.is_url(path):
            return local_version(path, settled=path not in self._derived)
        if path not in self._known.versions:
            found = finish(self._remote.version(path))
            if found is None:
                return None
            self._known.versions[path] = found
        return self._known.versions[path]

    def version(self, path: str) -> FileVersion:
        found = self.find(path)
        if found is None:
            raise FileNotFoundError(f"there is no file {path}")
        return found

    def check_unchanged(self, path: str, version: FileVersion) -> None:
        """Ask the store whether the file still has this version."""
        now = finish(self._remote.version(path, fresh=True)) if files.is_url(path) else local_version(path)
        if version.differs_from(now):
            raise file_changed(path)

    def list(self, folder: str) -> Sequence[Entry]:
        if not files.is_url(folder):
            with os.scandir(folder) as entries:
                return sorted(Entry(entry.name, entry.is_dir()) for entry in entries)
        found = finish(self._remote.list(folder))
        self._known.add_folder(folder, found)
        return found

    # Files in the cache folder.

    def derived(
        self,
        path: str,
        kind: str,
        build: Callable[[IO[bytes]], object],
        *,
        part: str = "",
        version: FileVersion | None = None,
    ) -> str:
        """Return the file that ``build`` writes from ``path``, or from a ``part`` of it. See ``disk_cache.derived``."""

        def make_room_and_build(target: IO[bytes]) -> None:
            if not self._has_made_room:
                self._has_made_room = True
                in_use = {file for store in list(_stores) for file in tuple(store._derived)}
                cache_cleanup.remove_orphans(disk_cache.cache_folder(), in_use)
            build(target)

        local_file = None if files.is_url(path) else path
        version = version or self.version(path)
        found = disk_cache.derived(self.name(path) + part, version, kind, make_room_and_build, local_file)
        self._derived.add(found)
        _stores.add(self)
        return found

    def find_derived(self, path: str, kind: str, part: str = "") -> str | None:
        return disk_cache.find_derived(self.name(path) + part, self.version(path), kind)

    def record_use(self) -> None:
        """Call while reading, so that no other job removes the derived files as unused."""
        if time.time() - self._noted_use_at > _NOTE_USE_SECONDS:
            self._noted_use_at = time.time()
            for path in tuple(self._derived):
                cache_checks.record_use(path)

    # Reading and writing.

    def open(self, path: str, buffer: int = LONGEST_REQUEST) -> IO[bytes]:
        if not files.is_url(path):
            return open(path, "rb")
        version = self.version(path)

        def read(start: int, stop: int) -> bytes:
            return finish(self._remote.read(path, start, stop, version)).data

        return io.BufferedReader(_RemoteFile(read, version.size), buffer)

    def write(self, path: str, data: bytes) -> None:
        if files.is_url(path):
            finish(self._remote.write(path, data))
            self._known.versions.pop(path, None)
        else:
            files.write(path, data)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            if not files.is_url(path):
                return files.read(path, start, stop)
            return self._read_remote((path, start, stop))
        except FileNotFoundError as error:
            if path in self._derived:
                raise disk_cache.Unavailable(f"{path} was removed from the cache; build the dataset again") from None
            if "\\" in path and (os.sep == "/" or files.is_url(path)):
                note = "its name has backslashes, which separate folders only on Windows; write / instead"
                raise explain(error, note) from None
            raise

    def _read_remote(self, span: Span) -> bytes:
        reads_ahead = self._own_reads_ahead()
        cached_reads = self._own_cached_reads()
        data = None if cached_reads is None or span in reads_ahead else cached_reads.read_ready(span)
        return reads_ahead.read(span, self._fetch()) if data is None else data

    def read_optional(self, path: str | None) -> bytes | None:
        """Return a file that need not be there, such as an index beside a shard."""
        try:
            return None if path is None or self.find(path) is None else self.read(path)
        except (AccessDenied, PermissionError):
            return None

    def read_ahead(self, spans: Iterable[Span]) -> None:
        """Start the remote ones among these reads, for ``read`` to pick up."""
        remote = [span for span in spans if files.is_url(span[0])]
        cached_reads = self._own_cached_reads() if remote else None
        if cached_reads is not None:  # What is on disk is read when it is needed, as a local file is.
            remote = [span for span in remote if not cached_reads.is_ready(span)]
        if remote:
            self._own_reads_ahead().start(remote, self._fetch())

    def check_cached(self, count: int, spans_of: Callable[[Sequence[int]], Sequence[Span]]) -> None:
        """Drop what the disk cache has of changed files, among the first of ``count`` records."""
        cached_reads = self._own_cached_reads()
        if cached_reads is not None:
            spans = spans_of(range(min(count, _CHECKED_AT_START)))
            finish(cached_reads.check([span for span in spans if files.is_url(span[0])]))

    def _own_reads_ahead(self) -> ReadsAhead:
        """Requests do not survive a fork, so each process starts its own."""
        if self._reads_ahead is None or self._reads_ahead.process != os.getpid():
            self._reads_ahead = ReadsAhead()
        return self._reads_ahead

    def _own_cached_reads(self) -> CachedReads | None:
        if self._budget is not None and self._cached_reads is None:
            self._cached_reads = CachedReads(self._remote, self._known, self._budget, self._dataset or "records")
        return self._cached_reads

    def _fetch(self) -> Fetch:
        cached_reads = self._own_cached_reads()
        if cached_reads is not None:
            return cached_reads.fetch
        return lambda spans: read_together(self._remote, spans, self._known.versions.get(spans[0][0]))


DEFAULT_STORE = Store()
