"""Remove the derived files that no job uses any more."""

import math
import re
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from lit_prefetch._storage import jobs
from lit_prefetch._storage.cache_checks import SUFFIX, has_lost_its_source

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
    others_began = jobs.earliest_start_of_others(root)
    for path in _derived_files(root):
        with suppress(OSError):
            if str(path) not in in_use and has_lost_its_source(str(path)) and _last_use(path) < others_began:
                _remove_if_unused(path, -math.inf)


def _derived_files(root: Path) -> Iterator[Path]:
    for kind in _KINDS.split():
        yield from (path for path in root.glob(f"{kind}-v[0-9]*/**/*") if _OURS.fullmatch(path.name))
