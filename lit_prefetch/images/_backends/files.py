"""Operations on many files at once, in Python. The C kernel has the same ones, which do not hold the GIL."""

import os
import re
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The version of a local file: its inode, its size, and the time of its last change in nanoseconds.
STAMP = struct.Struct("Qqq")
# The stamp of a URL, or of a file that is not there.
MISSING = bytes(STAMP.size)
# In a JPEG's scan: any marker but a restart marker.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")


def _scan_end(data: bytes, start: int) -> int:
    marker = _MARKER.search(data, start)
    return marker.end() if marker is not None and marker[0] == b"\xff\xd9" else 0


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

    def scan_ends(self, jpegs: Sequence[bytes], starts: Sequence[int]) -> Sequence[int]:
        """Return where the end marker after each scan ends. It is 0 if another marker comes first, or none does."""
        return list(map(_scan_end, jpegs, starts))

    def join(self, files: Sequence[bytes], lengths: Sequence[int], out: NDArray[np.uint8]) -> None:
        """Fill ``out`` with so many of each file's first bytes."""
        parts = [np.frombuffer(data, np.uint8, length) for data, length in zip(files, lengths, strict=True)]
        np.concatenate(parts, out=out)
