"""Operations on many files at once, in Python. The C kernel has the same ones, which do not hold the GIL."""

import os
import struct
from collections.abc import Sequence

# The version of a local file: its inode, its size, and the time of its last change in nanoseconds.
STAMP = struct.Struct("Qqq")
# The stamp of a URL, or of a file that is not there.
MISSING = bytes(STAMP.size)


def _stamp_of(path: str) -> bytes:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return STAMP.pack(status.st_ino, status.st_size, status.st_ctime_ns)


class FileOperations:
    def stamps(self, paths: Sequence[str]) -> list[bytes]:
        return list(map(_stamp_of, paths))

    def read(self, paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes | None]:
        """Return whole local files, or the bytes from a start to a stop in each. ``None`` leaves one to the caller."""
        return [None] * len(paths)
