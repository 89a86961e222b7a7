"""The small file beside each derived file. It shows whether that one is damaged, and when it was last used."""

import json
import os
from contextlib import suppress

import xxhash

from lit_prefetch._utils import files
from lit_prefetch._utils.file_versions import local_version

# A local file, and its version.
Source = tuple[str, tuple[int, str]]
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


def write_check(path: str, source: Source | None, checksum: str | None = None) -> None:
    check = {"format": _FORMAT, "version": local_version(path), "xxh3": checksum or _checksum(path), "source": source}
    files.write(path + SUFFIX, json.dumps(check).encode())


def has_lost_its_source(path: str) -> bool:
    """Whether the local file that this one was derived from is gone, or has been replaced."""
    try:
        source, version = json.loads(files.read(path + SUFFIX))["source"]
        return local_version(source) != tuple(version)
    except (OSError, ValueError, LookupError, TypeError):  # It has a remote source, or names none.
        return False


def record_use(path: str) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path + SUFFIX)


def is_intact(path: str) -> bool:
    """A file that has no check counts as damaged."""
    try:
        version = local_version(path)
        if version is None:
            return False
        check = json.loads(files.read(path + SUFFIX))
        is_untouched = check["version"] == list(version)
        if not (is_untouched and version.size > _ALWAYS_READ) and check["xxh3"] != _checksum(path):
            return False
    except (OSError, ValueError, LookupError, TypeError):
        return False
    if is_untouched:
        record_use(path)
    else:
        with suppress(OSError):
            write_check(path, check.get("source"), check["xxh3"])
    return True
