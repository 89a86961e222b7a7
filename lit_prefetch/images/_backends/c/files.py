"""The kernel's operations on many files at once."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.files import FILE_NAME_CODEC
from lit_prefetch.images._backends.c.binding import address, numbers, pointers, zeros
from lit_prefetch.images._backends.files import STAMP, FileOperations

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def _paths(paths: Sequence[str]) -> Any:
    return pointers([b"" if "\0" in path else path.encode(*FILE_NAME_CODEC) for path in paths])


class CFileOperations(FileOperations):
    def __init__(self, kernel: ctypes.CDLL) -> None:
        self._c = kernel

    def stamps(self, paths: Sequence[str]) -> list[bytes]:
        stamps = zeros(3 * len(paths))
        self._c.lp_stamps(ctypes.c_int64(len(paths)), _paths(paths), numbers(stamps))
        packed = stamps.tobytes()
        return [packed[start : start + STAMP.size] for start in range(0, len(packed), STAMP.size)]

    def read(self, paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes | None]:
        count = ctypes.c_int64(len(paths))
        names = _paths(paths)
        if spans is None:
            starts = array("q", [-1]) * len(paths)
            sizes = zeros(len(paths))
            self._c.lp_sizes(count, names, numbers(sizes))
        else:
            starts = array("q", [start for start, _ in spans])
            sizes = array("q", [stop - start for start, stop in spans])
        buffers = [_new_bytes(None, max(0, size)) for _, size in zip(paths, sizes, strict=True)]
        self._c.lp_read(count, names, numbers(starts), numbers(sizes), pointers(buffers))
        return [None if size < 0 else data for data, size in zip(buffers, sizes, strict=True)]

    def scan_ends(self, jpegs: Sequence[bytes], starts: Sequence[int]) -> Sequence[int]:
        sizes = array("q", map(len, jpegs))
        offsets = array("q", starts)
        self._c.lp_scan_ends(ctypes.c_int64(len(jpegs)), pointers(jpegs), numbers(sizes), numbers(offsets))
        return offsets

    def join(self, files: Sequence[bytes], lengths: Sequence[int], out: NDArray[np.uint8]) -> None:
        sizes = array("q", lengths)
        self._c.lp_join(ctypes.c_int64(len(files)), pointers(files), numbers(sizes), ctypes.c_void_p(address(out)))
