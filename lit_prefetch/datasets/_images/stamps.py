"""The versions of many local files at once, packed for the image cache: inode, size and time of the last change."""

import os
import struct
from collections.abc import Sequence

from lit_prefetch.images._kernel.choice import library

_STAMP = struct.Struct("Qqq")
# The stamp of a URL, or of a file that is not there.
MISSING = bytes(_STAMP.size)


def _stamp_of(path: str) -> bytes:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return _STAMP.pack(status.st_ino, status.st_size, status.st_ctime_ns)


def stamps_of(paths: Sequence[str]) -> list[bytes]:
    kernel = library()
    if kernel is None or not paths:
        return list(map(_stamp_of, paths))
    packed = kernel.stamps(paths)
    return [packed[start : start + _STAMP.size] for start in range(0, len(packed), _STAMP.size)]


def latest_change(stamps: Sequence[bytes]) -> int:
    return max(int(_STAMP.unpack(stamp)[2]) for stamp in stamps)
