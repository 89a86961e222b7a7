"""Decoded images kept in shared memory, within a budget."""

import ctypes
import mmap
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from lit_prefetch._core.errors import log
from lit_prefetch.images.decode import Decoded

# The file starts with a random name and the number of bytes in use. An offset for each image follows.
_NAME = 0
_USED = 1
_OFFSETS = 2
# Before each image: its stored height and width, its orientation, its full upright size, and its reduction.
_ENTRY = struct.Struct("6i")
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC.


def _nameless_file() -> int:
    """Return a file in memory without a name. It is freed with its last process, however that ends."""
    # Unlike /dev/shm, this is not capped at a container's 64 MB. conda's Python has no `os.memfd_create`.
    with suppress(AttributeError):
        descriptor: int = ctypes.CDLL(None).memfd_create(b"lit_prefetch cache", _CLOSE_ON_EXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class ImageCache:
    """Keeps images until it is full and evicts none. Worker processes, and the ranks of a node, use one copy.

    Under a shuffle the hit rate is then the share of the set that fits, where evicting the oldest would
    do worse. An image never changes once its offset is set, so reading takes no lock.
    """

    def __init__(self, budget: int, count: int, inherited: Any = None) -> None:
        self.budget = budget
        self._count = count
        self._start = 8 * (_OFFSETS + count)
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._refused = False
        self._words: Any = None
        if not hasattr(os, "pwritev"):
            log.warning("lit_prefetch: cache= needs Linux or macOS, and has no effect here")
            return
        descriptor = _nameless_file() if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, descriptor)
        self.attach(descriptor, budget)

    def __reduce__(self) -> tuple[Any, ...]:
        # Any other copy is a dataset of its own, whose records may come to differ.
        if context.get_spawning_popen() is None or self._words is None:
            return ImageCache, (self.budget, self._count)
        # A worker maps as much as this process does, which is more than its budget if the ranks have pooled theirs.
        return ImageCache, (len(self._memory) - self._start, self._count, reduction.DupFd(self._descriptor))

    def attach(self, descriptor: int, budget: int) -> None:
        """Map the file, grown to ``budget`` or as near to it as the system allows. Pages cost nothing until written."""
        self._descriptor = descriptor
        while True:
            try:
                if os.fstat(descriptor).st_size < self._start + budget:
                    os.ftruncate(descriptor, self._start + budget)
                self._memory = mmap.mmap(descriptor, self._start + budget)
                break
            except (OSError, OverflowError):
                if not budget:
                    return
                budget //= 2
        self._words = memoryview(self._memory)[: self._start].cast("q")
        self._words[_NAME] = self._words[_NAME] or int.from_bytes(os.urandom(7), "little") + 1

    @property
    def used(self) -> int:
        return 0 if self._words is None else int(self._words[_USED])

    def get(self, index: int) -> Decoded | None:
        at = self._words[_OFFSETS + index] if self._words is not None and index < self._count else 0
        if not at or at + _ENTRY.size > len(self._memory):
            return None
        height, width, orientation, full_height, full_width, shrink = _ENTRY.unpack_from(self._memory, at)
        if at + _ENTRY.size + 3 * height * width > len(self._memory):  # The file has grown since it was mapped here.
            return None
        pixels = np.ndarray((height, width, 3), np.uint8, self._memory, at + _ENTRY.size)
        return Decoded(pixels, orientation, (full_height, full_width), shrink)

    def wants(self, index: int, size: int) -> bool:
        if self._words is None or self._refused or index >= self._count or self._words[_OFFSETS + index]:
            return False
        return self._start + self.used + _ENTRY.size + size <= len(self._memory)

    def put(self, index: int, image: Decoded) -> None:
        parts: list[Any] = [
            _ENTRY.pack(*image.pixels.shape[:2], image.orientation, *image.size, image.shrink),
            image.pixels.data,
        ]
        size = _ENTRY.size + image.pixels.nbytes
        with self._exclusive():
            if not self.wants(index, image.pixels.nbytes):
                return
            at = self._start + self.used
            self._words[_USED] += size
        with suppress(OSError):  # Not through the map, where a lack of memory is a SIGBUS.
            if os.pwritev(self._descriptor, parts, at) == size:
                self._words[_OFFSETS + index] = at
                return
        self._refused = True

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if self._pid != os.getpid():
            self._lock = threading.Lock()
            self._pid = os.getpid()
        with self._lock:
            os.lockf(self._descriptor, os.F_LOCK, 0)  # The system lets go of it if this process is killed.
            try:
                yield
            finally:
                os.lockf(self._descriptor, os.F_ULOCK, 0)

    def offer(self) -> tuple[str, int]:
        """How another process of this node can open the file, and the name that it must find there."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}", self._words[_NAME] if self._words else 0

    def open_offer(self, path: str, name: int) -> int | None:
        if self._words and name == self._words[_NAME]:
            return self._descriptor
        with suppress(OSError):
            if os.readlink(path).startswith("/memfd:lit_prefetch cache"):
                descriptor = os.open(path, os.O_RDWR)
                if name and os.pread(descriptor, 8, 0) == struct.pack("q", name):
                    weakref.finalize(self, os.close, descriptor)
                    return descriptor
                os.close(descriptor)
        return None
