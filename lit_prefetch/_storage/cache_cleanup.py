"""The cache folder's one cleaner, and its one budget. Each job holds a lock in the folder while it runs.

The folder holds derived files, which a dataset cannot do without, and the reads that ``disk_cache=`` keeps.
"""

import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from filelock import BaseFileLock, FileLock

from lit_prefetch._storage.cache_checks import SUFFIX, has_lost_its_source

READS = "reads-v1"
_JOBS = "jobs"
_DAY = 24 * 3600
# How long something stays after its last use: when the budget is full, when its source has changed, and otherwise.
_IDLE_SECONDS = 3600
_OUTDATED_SECONDS = 2 * _DAY
_UNUSED_SECONDS = 30 * _DAY
_MEASURE_SECONDS = 60
_BLOCK = 4096
# `LIT_PREFETCH_CACHE` may name a folder that holds other files too.
_KINDS = "copy inflated parquet-images parquet-rows records tar-index text text-scan tfrecord-index"
_OURS = re.compile(r"[0-9a-f]{16}|partial")
# By process. A thread that finds the lock file taken would sleep for 50 ms.
_thread_locks: dict[int, threading.Lock] = {}


@lru_cache(maxsize=4)
def _own_lock(root: Path) -> BaseFileLock:
    """A forked worker counts as a part of its parent."""
    (root / _JOBS).mkdir(exist_ok=True)
    _starts_of_others(root, own=None)  # This removes what finished jobs have left.
    lock = FileLock(root / _JOBS / f"{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    Path(lock.lock_file).with_suffix(".start").touch()
    return lock


def announce_job(root: Path) -> None:
    """Call before a file of the cache folder is used."""
    with suppress(OSError):  # The cache may be read-only, or not there yet.
        _own_lock(root)


def _earliest_start(root: Path, *, with_own: bool) -> float:
    """Return when the oldest running job began to use the folder. Without one it is infinite."""
    try:
        own = _own_lock(root).lock_file
        starts = _starts_of_others(root, own)
        if with_own:
            starts.append(Path(own).with_suffix(".start").stat().st_mtime)
    except OSError:  # Without locks, any job may be running.
        return 0.0
    return min(starts, default=math.inf)


def _starts_of_others(root: Path, own: str | None) -> list[float]:
    starts = []
    for start in (root / _JOBS).glob("*.start"):
        path = str(start.with_suffix(".lock"))
        if path == own:
            continue
        with suppress(FileNotFoundError):  # Another job may be removing it too.
            began = start.stat().st_mtime
            try:
                with FileLock(path, timeout=0):
                    start.unlink()
            except OSError:  # It is held, or belongs to another user.
                starts.append(began)
            else:
                Path(path).unlink(missing_ok=True)
    return starts


def _is_derived(path: Path) -> bool:
    return _OURS.fullmatch(path.name) is not None and path.is_file()


def _derived_files(root: Path) -> Iterator[Path]:
    for kind in _KINDS.split():
        yield from filter(_is_derived, root.glob(f"{kind}-v[0-9]*/**/*"))


def _dataset_folders(root: Path) -> list[Path]:
    return [path for path in (root / READS).glob("*") if path.is_dir()]


def _last_use(path: Path) -> float:
    status = path.stat()
    if path.is_dir():  # Listing a folder sets its access time.
        return status.st_mtime
    times = [status.st_mtime, status.st_atime]
    with suppress(OSError):
        times.append(path.with_suffix(SUFFIX).stat().st_mtime)
    return max(times)


def _in_blocks(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK


def _size(path: Path) -> int:
    """Return the room that a file or a folder takes, or 0 if it is gone."""
    try:
        return sum(map(_size, path.iterdir())) if path.is_dir() else _in_blocks(path.stat().st_size)
    except OSError:
        return 0


def _remove(paths: Iterable[Path], last_used_before: float) -> int:
    """Remove derived files and folders of reads. Return the room that they took."""
    freed = 0
    for path in list(paths):
        with suppress(OSError):  # Another job may be removing it too.
            if _last_use(path) >= last_used_before:
                continue
            freed += _size(path)
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
                path.with_suffix(SUFFIX).unlink()
    return freed


@dataclass
class _Reads:
    size: int


@contextmanager
def _locked_reads(root: Path) -> Iterator[_Reads]:
    """Give the size of all kept reads, to be changed. They are too many to measure, so a file holds their total."""
    total = root / READS / "total"
    total.parent.mkdir(parents=True, exist_ok=True)
    with _thread_locks.setdefault(os.getpid(), threading.Lock()), FileLock(total.with_name("lock")):
        try:
            reads = _Reads(int(total.read_text()))
        except (OSError, ValueError):
            reads = _Reads(sum(map(_size, _dataset_folders(root))))
        yield reads
        total.write_text(str(max(0, reads.size)))


def remove_unused(root: Path) -> None:
    """Call before something is added. It cleans the folder once a day."""
    last_cleanup = root / "last-cleanup"
    with suppress(OSError):
        if last_cleanup.exists() and time.time() - last_cleanup.stat().st_mtime < _DAY:
            return
        last_cleanup.touch()
        _remove(_derived_files(root), time.time() - _UNUSED_SECONDS)
        if _dataset_folders(root):
            with _locked_reads(root) as reads:
                reads.size -= _remove(_dataset_folders(root), time.time() - _UNUSED_SECONDS)


def remove_outdated(versions: Path) -> None:
    """Call before a derived file is added to ``versions``, the folder of its source."""
    _remove(filter(_is_derived, versions.iterdir()), time.time() - _OUTDATED_SECONDS)


def remove_orphans(root: Path, in_use: Container[str]) -> None:
    """Remove the files whose local source is gone or was replaced, unless a running job may have opened them.

    Such a job may be on another node, where the source still exists. ``in_use`` has this process's own files.
    """
    orphans = (path for path in _derived_files(root) if str(path) not in in_use and has_lost_its_source(str(path)))
    _remove(orphans, _earliest_start(root, with_own=False))


class Budget:
    """The room that one dataset's reads may take. All that the folder holds counts against it.

    Args:
        own_folder: Where the dataset keeps its reads.
        is_current: Whether the dataset may still read the subfolder with this name.
    """

    def __init__(self, root: Path, limit: int, own_folder: Path, is_current: Callable[[str], bool]) -> None:
        self._root = root
        self._limit = limit
        self._own_folder = own_folder
        self._is_current = is_current
        self._derived_size = 0
        self._measured_at = -math.inf

    def reserve(self, size: int, replaced: Path) -> bool:
        """Remove ``replaced``, and count a file of ``size`` bytes if there is room.

        It is counted before it is written, so that a job which is killed leaves the total too high.
        """
        size = _in_blocks(size)
        if time.monotonic() - self._measured_at > _MEASURE_SECONDS:
            self._measured_at = time.monotonic()
            remove_unused(self._root)
            self._measure_derived_files()
        with _locked_reads(self._root) as reads:
            reads.size -= _size(replaced)
            replaced.unlink(missing_ok=True)
            if self._derived_size + reads.size + size > self._limit:
                self._remove_idle(reads)
            has_room = self._derived_size + reads.size + size <= self._limit
            if has_room:
                reads.size += size
        return has_room

    def _measure_derived_files(self) -> None:
        self._derived_size = sum(map(_size, _derived_files(self._root)))

    def _remove_idle(self, reads: _Reads) -> None:
        idle_since = time.time() - _IDLE_SECONDS
        other_datasets = [folder for folder in _dataset_folders(self._root) if folder != self._own_folder]
        replaced_files = [folder for folder in self._own_folder.glob("*") if not self._is_current(folder.name)]
        reads.size -= _remove(other_datasets + replaced_files, idle_since)
        # A job can fetch a read again, but would fail without a derived file that it has opened.
        _remove(_derived_files(self._root), min(idle_since, _earliest_start(self._root, with_own=True)))
        self._measure_derived_files()
