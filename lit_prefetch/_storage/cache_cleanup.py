"""Remove the derived files that no job uses any more."""

import re
import time
from contextlib import suppress
from pathlib import Path

from lit_prefetch._storage.cache_checks import SUFFIX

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
        for kind in _KINDS.split():
            for path in root.glob(f"{kind}-v[0-9]*/**/*"):
                _remove_if_unused(path, _UNUSED_SECONDS)
