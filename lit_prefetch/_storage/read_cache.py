"""The entries of ``disk_cache=``."""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lit_prefetch._storage.cache_cleanup import READS, Budget
from lit_prefetch._storage.disk_cache import cache_folder
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import log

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
