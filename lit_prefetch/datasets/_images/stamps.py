"""A local file's stamp: its inode, its size and the time of its last change. No edit leaves all three as they were."""

import os
import struct
import time
from collections.abc import Sequence

from lit_prefetch.images._kernel.choice import library

_STAMP = struct.Struct("Qqq")
# The stamp of a URL, or of a file that is not there.
MISSING = bytes(_STAMP.size)
# Linux takes file times from a clock that ticks at least this often.
_TICK_SECONDS = 0.01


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


def wait_until_settled(stamps: Sequence[bytes]) -> None:
    """Call before reading the files. One that was written in this tick could change again and keep its stamp."""
    newest = max(_STAMP.unpack(stamp)[2] for stamp in stamps)
    age = time.time() - newest / 1e9
    if 0 <= age < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS - age)
