"""How every index and cache notices that a file has changed.

A ``FileVersion`` is stored, and a change in it may be an error. So it has no inode, which some mounts make up anew.
A stamp is its short form for the image cache, which takes one for each sample. A false change there only costs a read.
"""

import os
import stat
import struct
import time
from typing import NamedTuple

# A local file's inode, its size, and the time of its last change in nanoseconds. The C kernel packs the same.
STAMP = struct.Struct("Qqq")
# The stamp of a URL, or of a file that is not there.
MISSING = bytes(STAMP.size)
_UNKNOWN = "unknown-"
# Linux takes file times from a clock that ticks at least this often.
_TICK_SECONDS = 0.01


class FileVersion(NamedTuple):
    size: int
    # An ETag or a time.
    tag: str

    @classmethod
    def of(cls, size: int, tag: str) -> "FileVersion":
        """With no tag the version equals no other, so nothing that was derived from the file is used again."""
        return cls(size, tag or _UNKNOWN + os.urandom(8).hex())

    @property
    def is_known(self) -> bool:
        return not self.tag.startswith(_UNKNOWN)

    def differs_from(self, other: "FileVersion | None") -> bool:
        """Whether there is evidence of a change. ``None`` stands for a file that is gone."""
        if other is None or other.size != self.size:
            return True
        return self.is_known and other.is_known and self.tag != other.tag


def wait_until_settled(changed_ns: int) -> bool:
    """Call before reading a file. One that was written in this tick could change again and keep its time."""
    age = time.time() - changed_ns / 1e9
    is_recent = 0 <= age < _TICK_SECONDS
    if is_recent:
        time.sleep(_TICK_SECONDS - age)
    return is_recent


def local_version(path: str, *, settled: bool = False) -> FileVersion | None:
    """Return ``None`` if there is no such file. With ``settled``, any later write changes the version."""
    try:
        status = os.stat(path)
        if settled and wait_until_settled(status.st_ctime_ns):
            status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return None
    return FileVersion(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def stamp_of(path: str) -> bytes:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return STAMP.pack(status.st_ino, status.st_size, status.st_ctime_ns)
