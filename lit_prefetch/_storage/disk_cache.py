"""Files derived from the user's, built once and shared by ranks and runs. Data folders are never written."""

import errno
import getpass
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from lit_prefetch._storage import cache_checks, cache_cleanup
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._utils.files import chosen_cache_folder
from lit_prefetch._utils.keys import derive


class Unavailable(StorageError, PermissionError):
    """The cache folder cannot be written to."""


def _candidates() -> list[Path]:
    if chosen := chosen_cache_folder():
        return [Path(chosen).absolute()]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return [Path(home, "lit_prefetch").absolute(), Path(tempfile.gettempdir(), f"lit_prefetch-{user}")]


def cache_folder() -> Path:
    """``LIT_PREFETCH_CACHE``, or else the user's cache folder, or else a temporary one."""
    for candidate in _candidates():
        with suppress(OSError):
            os.makedirs(candidate, exist_ok=True)
            if os.access(candidate, os.W_OK):
                return candidate
    raise Unavailable(f"cannot write to {' or '.join(map(str, _candidates()))}; set LIT_PREFETCH_CACHE to a folder")


def _name(source: str, version: tuple[int, str], kind: str) -> Path:
    return Path(kind, f"{derive(source):016x}", f"{derive(*version):016x}")


def find_derived(source: str, version: tuple[int, str], kind: str) -> str | None:
    """Return the file that ``derived`` would, if it is there and undamaged."""
    for root in _candidates():
        cache_cleanup.announce_job(root)
        path = str(root / _name(source, version, kind))
        if cache_checks.is_intact(path):
            return path
    return None


def derived(
    source: str,
    version: tuple[int, str],
    kind: str,
    build: Callable[[IO[bytes]], object],
    local_file: str | None = None,
) -> str:
    """Return the cached file that ``build`` writes from this version of ``source``. A damaged one is built again.

    Args:
        kind: Names the format and its version.
        local_file: The source's path, if it is local. The cached file is removed once that is gone.
    """
    found = find_derived(source, version, kind)
    if found is not None:
        return found
    root = cache_folder()
    cache_cleanup.announce_job(root)
    target = root / _name(source, version, kind)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target.parent}.lock"):
            if not cache_checks.is_intact(str(target)):
                cache_cleanup.remove_outdated(target.parent)
                cache_cleanup.remove_unused(root)
                _write(target, build, None if local_file is None else (local_file, version))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG):
            raise
        problem = f"cannot write what is derived from {source} to {target.parent}: {error.strerror}"
        raise Unavailable(f"{problem}; make room there, or set LIT_PREFETCH_CACHE") from None
    return str(target)


def _write(target: Path, build: Callable[[IO[bytes]], object], source: cache_checks.Source | None) -> None:
    partial = target.with_name("partial")  # One that a killed job left is written over.
    try:
        with open(partial, "wb") as file:
            build(file)
            file.flush()
            os.fsync(file.fileno())  # After a power cut, the name must not be there without its content.
        os.replace(partial, target)
        cache_checks.write_check(str(target), source)
    finally:
        partial.unlink(missing_ok=True)
