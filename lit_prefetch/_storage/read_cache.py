"""The entries of ``disk_cache=``, and their budget."""

import math
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lit_prefetch._storage.disk_cache import cache_folder
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import log

# What no job has read for this long gives way when the budget is full.
_IDLE_SECONDS = 3600
_TOUCH_SECONDS = 60
_BLOCK = 4096
_CRC = 4
# By process. A thread that finds the lock file taken would sleep for 50 ms.
_thread_locks: dict[int, threading.Lock] = {}


class Key(NamedTuple):
    # The entries of one group give way together.
    group: str
    name: str


def _on_disk(size: int) -> int:
    """Round up to whole blocks."""
    return math.ceil(size / _BLOCK) * _BLOCK


def _file_size(path: Path) -> int:
    with suppress(OSError):
        if path.is_file():
            return _on_disk(path.stat().st_size)
    return 0


def _folder_size(folder: Path) -> int:
    return sum(map(_file_size, folder.rglob("*")))


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CRC, "little")


class ReadCache:
    """One dataset's part of a cache on local disk. All jobs count against one total.

    An entry is its bytes and their CRC. It appears whole or not at all.

    Args:
        is_current: Whether the dataset may still read the group with this name.
    """

    def __init__(self, budget: int, dataset: str, is_current: Callable[[str], bool]) -> None:
        self._root = cache_folder() / "reads-v1"
        self._budget = budget
        self._folder = self._root / dataset
        self._is_current = is_current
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
            self._reserve(0, self._path(key))

    def put(self, key: Key, data: bytes) -> None:
        """Store an entry if there is room."""
        if self._full:
            return
        target = self._path(key)
        try:
            if self._reserve(_on_disk(len(data) + _CRC), target):
                target.parent.mkdir(parents=True, exist_ok=True)
                files.write(str(target), data + _crc(data))
                self.confirm(key)
        except OSError as error:
            if not self._full:
                self._full = True
                log.warning("lit_prefetch: disk_cache stops growing, as %s cannot be written (%s)", self._root, error)

    def _reserve(self, size: int, replaced: Path) -> bool:
        """Remove ``replaced``, and count ``size`` bytes if there is room.

        They are counted before they are written, so that a job which is killed leaves the total too high.
        """
        self._root.mkdir(parents=True, exist_ok=True)
        total_file = self._root / "total"
        with _thread_locks.setdefault(os.getpid(), threading.Lock()), FileLock(self._root / "lock"):
            try:
                total = int(total_file.read_text())
            except (OSError, ValueError):
                total = sum(_folder_size(folder) for folder in self._root.iterdir() if folder.is_dir())
            total -= _file_size(replaced)
            replaced.unlink(missing_ok=True)
            if total + size > self._budget:
                total -= self._evict_idle()
            has_room = total + size <= self._budget
            self._full = not has_room
            total_file.write_text(str(max(0, total) + (size if has_room else 0)))
        return has_room

    def _evict_idle(self) -> int:
        """Remove other datasets, and this one's groups of earlier files, if they are idle. Return their size."""
        folders = [folder for folder in self._root.iterdir() if folder != self._folder]
        folders += [folder for folder in self._folder.glob("*") if not self._is_current(folder.name)]
        freed = 0
        for folder in folders:
            if folder.is_dir() and time.time() - folder.stat().st_mtime > _IDLE_SECONDS:
                freed += _folder_size(folder)
                shutil.rmtree(folder, ignore_errors=True)
        return freed
