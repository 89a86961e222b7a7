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

from lit_prefetch._core.keys import derive
from lit_prefetch._storage.retrying import StorageError


class Unavailable(StorageError, PermissionError):
    """The cache folder cannot be written to."""


def _candidates() -> list[Path]:
    if chosen := os.environ.get("LIT_PREFETCH_CACHE"):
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


def derived(
    source: str, stamp: tuple[int, str], kind: str, build: Callable[[IO[bytes]], object], *, rebuild: bool = False
) -> str:
    """The cached file that ``build`` writes from ``source``, whose size and version are ``stamp``.

    ``kind`` names the format and its version. The file appears whole or not at all. Those of earlier
    contents of ``source`` stay, as another job may be reading them.
    """
    name = Path(kind, f"{derive(source):016x}", f"{derive(*stamp):016x}")
    if not rebuild:
        for root in _candidates():
            if os.path.isfile(root / name):
                return str(root / name)
    target = cache_folder() / name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target.parent}.lock"):
            if rebuild or not target.exists():
                partial = target.with_name("partial")  # One that a killed job left is written over.
                try:
                    with open(partial, "wb") as file:
                        build(file)
                    os.replace(partial, target)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        problem = f"cannot write what is derived from {source} to {target.parent}: {error.strerror}"
        raise Unavailable(f"{problem}; make room there, or set LIT_PREFETCH_CACHE") from None
    return str(target)
