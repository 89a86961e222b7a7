"""The jobs that use the cache folder. Each holds a lock there for as long as it runs."""

import math
import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import BaseFileLock, FileLock

_FOLDER = "jobs"


@lru_cache(maxsize=4)
def _own_lock(root: Path) -> BaseFileLock:
    """A forked worker counts as a part of its parent."""
    (root / _FOLDER).mkdir(exist_ok=True)
    _starts_of_others(root, own=None)  # This removes what finished jobs have left.
    lock = FileLock(root / _FOLDER / f"{uuid.uuid4().hex}.lock", thread_local=False)
    lock.acquire()
    Path(lock.lock_file).with_suffix(".start").touch()
    return lock


def announce(root: Path) -> None:
    """Call before a file of the cache folder is used."""
    with suppress(OSError):  # The cache may be read-only, or not there yet.
        _own_lock(root)


def earliest_start_of_others(root: Path) -> float:
    """Return when the oldest of the other running jobs began to use the folder. Without one it is infinite."""
    try:
        return min(_starts_of_others(root, _own_lock(root).lock_file), default=math.inf)
    except OSError:  # Without locks, any job may be running.
        return 0.0


def _starts_of_others(root: Path, own: str | None) -> list[float]:
    starts = []
    for start in (root / _FOLDER).glob("*.start"):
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
