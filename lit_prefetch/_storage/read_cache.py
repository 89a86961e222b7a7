"""``disk_cache=``: what was read from a remote store, kept on local disk within a budget."""

import math
import os
import shutil
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lit_prefetch._core.errors import log
from lit_prefetch._storage import files
from lit_prefetch._storage.disk_cache import cache_folder

# A dataset that no job has read for this long gives way when the budget is full.
_IDLE_SECONDS = 3600
_BLOCK = 4096


def _on_disk(size: int) -> int:
    """Round up to whole blocks."""
    return math.ceil(size / _BLOCK) * _BLOCK


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            if path.is_file():
                total += _on_disk(path.stat().st_size)
    return total


class ReadCache:
    """A cache of remote reads on local disk. All jobs count against one total.

    An entry is its bytes and their CRC. It appears whole or not at all.
    """

    def __init__(self, budget: int, dataset: str) -> None:
        self._root = cache_folder() / "reads-v1"
        self._budget = budget
        self._folder = self._root / dataset
        self._full = False
        self._touched = 0.0

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / key[2:]

    def get(self, key: str) -> bytes | None:
        if time.time() - self._touched > 60:
            self._touched = time.time()
            with suppress(OSError):
                os.utime(self._folder)
        try:
            entry = files.read(str(self._path(key)))
        except OSError:
            return None
        data = entry[:-4]
        return data if entry[-4:] == zlib.crc32(data).to_bytes(4, "little") else None

    def put(self, key: str, data: bytes) -> None:
        target = self._path(key)
        partial = target.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        try:
            if not self._full and self._reserve(_on_disk(len(data) + 4)):
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))
                partial.replace(target)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            if not self._full:
                self._full = True
                log.warning("lit_prefetch: disk_cache stops growing, as %s cannot be written (%s)", self._root, error)

    def _reserve(self, size: int) -> bool:
        """Count the bytes before they are written, so that a job which is killed leaves the total too high."""
        self._root.mkdir(parents=True, exist_ok=True)
        total_file = self._root / "total"
        with FileLock(self._root / "lock"):
            try:
                total = int(total_file.read_text())
            except (OSError, ValueError):
                total = sum(_size(folder) for folder in self._root.iterdir() if folder.is_dir())
            if total + size > self._budget:
                total -= self._evict_idle()
            self._full = total + size > self._budget
            total = max(0, total)
            total_file.write_text(str(total if self._full else total + size))
        return not self._full

    def _evict_idle(self) -> int:
        freed = 0
        for folder in self._root.iterdir():
            if folder.is_dir() and folder != self._folder and time.time() - folder.stat().st_mtime > _IDLE_SECONDS:
                freed += _size(folder)
                shutil.rmtree(folder, ignore_errors=True)
        return freed
