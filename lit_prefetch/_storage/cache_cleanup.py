"""Remove the derived files that no job uses any more. Each job holds a lock in the cache folder while it runs."""

import math
import re
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import BaseFileLock, FileLock

from lit_prefetch._storage.cache_checks import SUFFIX, has_lost_its_source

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


def announce_job(root: Path) -> None:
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


_DAY = 24 * 3600
# How long a file stays after its last use: one of an earlier version of its source, and any other.
_OUTDATED_SECONDS = 2 * _DAY
_UNUSED_SECONDS = 30 * _DAY
# `LIT_PREFETCH_CACHE` may name a folder that holds other files too.
_KINDS = "copy inflated parquet-images parquet-rows records tar-index text text-scan tfrecord-index"
_OURS = re.compile(r"[0-9a-f]{16}|partial")


def _last_use(path: Path) -> float:
    status = path.stat()
    times = [status.st_mtime, status.st_atime]
    with suppress(OSError):
        times.append(path.with_suffix(SUFFIX).stat().st_mtime)
    return max(times)


def _remove_if_unused(path: Path, seconds: float) -> None:
    with suppress(OSError):  # Another job may be removing it too.
        if _OURS.fullmatch(path.name) and path.is_file() and time.time() - _last_use(path) > seconds:
            path.unlink()
            path.with_suffix(SUFFIX).unlink()


def remove_unused(root: Path, versions: Path) -> None:
    """Call before a file is added to ``versions``, its source's folder. Once a day it cleans all of ``root``."""
    for path in list(versions.iterdir()):
        _remove_if_unused(path, _OUTDATED_SECONDS)
    last_cleanup = root / "last-cleanup"
    with suppress(OSError):
        if last_cleanup.exists() and time.time() - last_cleanup.stat().st_mtime < _DAY:
            return
        last_cleanup.touch()
        for path in _derived_files(root):
            _remove_if_unused(path, _UNUSED_SECONDS)


def remove_orphans(root: Path, in_use: Container[str]) -> None:
    """Remove the files whose local source is gone or was replaced, unless a running job may have opened them.

    Such a job may be on another node, where the source still exists. ``in_use`` has this process's own files.
    """
    others_began = earliest_start_of_others(root)
    for path in _derived_files(root):
        with suppress(OSError):
            if str(path) not in in_use and has_lost_its_source(str(path)) and _last_use(path) < others_began:
                _remove_if_unused(path, -math.inf)


def _derived_files(root: Path) -> Iterator[Path]:
    for kind in _KINDS.split():
        yield from (path for path in root.glob(f"{kind}-v[0-9]*/**/*") if _OURS.fullmatch(path.name))
