"""The small file beside each derived file. It shows whether that one is damaged, and when it was last used."""

import json
import os
from collections.abc import Callable
from contextlib import suppress

import xxhash

from lit_prefetch._storage import files
from lit_prefetch._storage.versions import local_version

SUFFIX = ".check"
_FORMAT = 1
# A larger file is read only if its version has changed. Reading every shard would slow each start.
_ALWAYS_READ = 4 << 20
_BLOCK = 1 << 20


def _checksum(path: str) -> str:
    state = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            state.update(block)
    return state.hexdigest()


def write_check(path: str, checksum: str | None = None) -> None:
    check = {"format": _FORMAT, "version": local_version(path), "xxh3": checksum or _checksum(path)}
    files.write(path + SUFFIX, json.dumps(check).encode())


def note_use(path: str) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path + SUFFIX)


def is_intact(path: str, is_whole: Callable[[str], bool]) -> bool:
    """``is_whole`` decides for a file that has no check."""
    try:
        version = local_version(path)
        if version is None:
            return False
        if not os.path.exists(path + SUFFIX):
            return is_whole(path)
        check = json.loads(files.read(path + SUFFIX))
        is_untouched = check["version"] == list(version)
        if not (is_untouched and version.size > _ALWAYS_READ) and check["xxh3"] != _checksum(path):
            return False
    except (OSError, ValueError, LookupError, TypeError):
        return False
    if is_untouched:
        note_use(path)
    else:
        with suppress(OSError):
            write_check(path, check["xxh3"])
    return True
