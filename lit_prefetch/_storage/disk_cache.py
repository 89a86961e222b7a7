"""Files derived from the user's, built once and shared by ranks and runs. Data folders are never written."""

import getpass
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock

from lit_prefetch._core.keys import derive
from lit_prefetch._storage import files


class Unavailable(PermissionError):
    """The cache folder cannot be written to."""


def cache_folder() -> Path:
    """``LIT_PREFETCH_CACHE``, or else the user's cache folder, or else a temporary one."""
    if chosen := os.environ.get("LIT_PREFETCH_CACHE"):
        candidates = [chosen]
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        candidates = [f"{home}/lit_prefetch", f"{tempfile.gettempdir()}/lit_prefetch-{user}"]
    for candidate in candidates:
        try:
            os.makedirs(candidate, exist_ok=True)
        except OSError:
            continue
        if os.access(candidate, os.W_OK):
            return Path(candidate).absolute()
    raise Unavailable(f"cannot write to {' or '.join(candidates)}; set LIT_PREFETCH_CACHE to a folder")


def derived(source: str, kind: str, build: Callable[[IO[bytes]], object], *, rebuild: bool = False) -> str:
    """The cached file that ``build`` writes from ``source`` as it is now.

    ``kind`` names the format and its version. The file appears whole or not at all, and the entry for
    an earlier content of ``source`` is removed.
    """
    folder = cache_folder() / kind / f"{derive(source):016x}"
    target = folder / f"{derive(*files.stamp(source)):016x}"
    if rebuild or not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if rebuild or not target.exists():
                for stale in set(folder.iterdir()) - {target}:
                    stale.unlink(missing_ok=True)
                partial = folder / f"partial-{os.getpid()}"
                try:
                    with open(partial, "wb") as file:
                        build(file)
                    os.replace(partial, target)
                finally:
                    partial.unlink(missing_ok=True)
    return str(target)
