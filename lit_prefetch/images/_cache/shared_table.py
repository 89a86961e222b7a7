"""A hash table in shared memory. It only grows, so any number of processes read it without a lock.

The file holds a header, counters, the offset of each bucket's newest entry, and then the entries.
It is never stored, so its layout has no version.
"""

import ctypes
import functools
import mmap
import os
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The header, in words of 8 bytes.
_NAME = 0
_BUDGET = 1
_USED = 2
_BUCKETS = 3
_COUNTERS = 8
# Each process counts in a cache line of its own, chosen by its id.
_COUNTER_SLOTS = 256
_WORDS_A_SLOT = 8
_HEADS = _COUNTERS + _COUNTER_SLOTS * _WORDS_A_SLOT

_BYTES_A_BUCKET = 8192
_FEWEST_BUCKETS = 4096
# Before each value: its key, the offset of the next entry in its bucket, and its size.
_ENTRY = struct.Struct("16sqq")
_ALIGNMENT = 8
# A value of this size is aligned as a new array is, and is copied by mapping its pages. That costs more for each page
# that is used, but such a value is most often only cropped.
LARGE = 1 << 21
LARGE_ALIGNMENT = 64
_FILE_NAME = "lit_prefetch cache"
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC.


class Address(NamedTuple):
    """How another process of the node can open a table, and the name that it must find there."""

    path: str
    name: int


class Lookups(NamedTuple):
    hits: int
    misses: int

    def since(self, earlier: "Lookups") -> "Lookups":
        return Lookups(self.hits - earlier.hits, self.misses - earlier.misses)


class _Process:
    """What a forked child must not take over from its parent."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.counters = _COUNTERS + os.getpid() % _COUNTER_SLOTS * _WORDS_A_SLOT


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.reset)

# By name. Closing any descriptor of a file drops the process's lock on it, so a process has one table for a file.
_open_tables: "weakref.WeakValueDictionary[int, SharedTable]" = weakref.WeakValueDictionary()


def _nameless_file() -> int:
    """Return a file in memory without a name. It is freed with its last process, however that ends."""
    # Unlike /dev/shm, this is not capped at a container's 64 MB. conda's Python has no `os.memfd_create`.
    with suppress(AttributeError):
        descriptor: int = ctypes.CDLL(None).memfd_create(_FILE_NAME.encode(), _CLOSE_ON_EXEC)
        if descriptor >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@functools.cache
def _c_library() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    library.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return library


def _map_privately(descriptor: int, start: int, size: int) -> NDArray[np.uint8] | None:
    """Not by Python's ``mmap``, which would hold a descriptor for each copy, and drop our lock as it closes that."""
    before = start % mmap.ALLOCATIONGRANULARITY
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = _c_library().mmap(None, before + size, protection, mmap.MAP_PRIVATE, descriptor, start - before)
    if address == -1:
        return None
    pages = _Pages(address + before, size)
    weakref.finalize(pages, _c_library().munmap, address, before + size).atexit = False
    return np.asarray(pages)


class _Pages:
    """Every array on this memory keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}


def _header_word(descriptor: int, number: int) -> int:
    return int(struct.unpack("q", os.pread(descriptor, 8, 8 * number))[0])


def new_table(budget: int) -> "SharedTable":
    buckets = max(_FEWEST_BUCKETS, budget // _BYTES_A_BUCKET)
    name = int.from_bytes(os.urandom(7), "little")
    descriptor = _nameless_file()
    os.ftruncate(descriptor, 8 * (_HEADS + buckets))
    os.pwrite(descriptor, struct.pack("4q", name, 0, 0, buckets), 0)
    table = table_of(descriptor)
    table.grow(budget)
    return table


def table_of(descriptor: int) -> "SharedTable":
    """Return the table in this file. It takes the descriptor over."""
    name = _header_word(descriptor, _NAME)
    with _process.lock:
        table = _open_tables.get(name)
        if table is None:
            table = SharedTable(descriptor)
            _open_tables[name] = table
        else:
            os.close(descriptor)
    return table


def table_at(address: Address) -> "SharedTable | None":
    """Return ``None`` if the table is gone, or this process may not open it."""
    table = _open_tables.get(address.name)
    if table is not None:
        return table
    with suppress(OSError):
        if os.readlink(address.path).startswith(f"/memfd:{_FILE_NAME}"):
            table = table_of(os.open(address.path, os.O_RDWR))
    return table if table is not None and table.address.name == address.name else None


class SharedTable:
    """Values by keys of 16 bytes, which must be hashes. Nothing is removed: a later value hides an earlier one.

    An entry is written whole before its bucket points to it. A writer that is killed wastes only that entry's space.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._buckets = _header_word(descriptor, _BUCKETS)
        self._start = 8 * (_HEADS + self._buckets)
        self._words = memoryview(mmap.mmap(descriptor, self._start)).cast("q")
        self._maps: list[mmap.mmap] = []
        self._memory = memoryview(b"")

    @property
    def address(self) -> Address:
        return Address(f"/proc/{os.getpid()}/fd/{self.descriptor}", self._words[_NAME])

    @property
    def budget(self) -> int:
        return self._words[_BUDGET]

    @property
    def used(self) -> int:
        return self._words[_USED]

    def grow(self, budget: int) -> None:
        """Raise the budget to this, or as near to it as the system allows. Pages cost nothing until written."""
        while budget > self.budget:
            try:
                with self._exclusive():
                    os.ftruncate(self.descriptor, max(self._start + budget, os.fstat(self.descriptor).st_size))
                self._map(budget)
            except (OSError, OverflowError):  # A limit on file sizes, or on the address space.
                budget //= 2
            else:
                with self._exclusive():
                    self._words[_BUDGET] = max(budget, self.budget)

    def _map(self, size: int) -> None:
        # A map holds a descriptor of its own. Closing that would drop the lock, so no map is closed.
        with _process.lock:
            self._maps.append(mmap.mmap(self.descriptor, self._start + size, access=mmap.ACCESS_READ))
            self._memory = memoryview(self._maps[-1])

    def stop_growing(self) -> None:
        with self._exclusive():
            self._words[_BUDGET] = self.used

    def get(self, key: bytes) -> memoryview | None:
        """Return the value, read-only. It stays valid for as long as it is referred to."""
        memory, (start,) = self.locate([key])
        if not start:
            return None
        _, _, size = _ENTRY.unpack_from(memory, start - _ENTRY.size)
        return memory[start : start + size]

    def copy(self, start: int, size: int) -> NDArray[np.uint8]:
        """Return a copy of the bytes that ``locate`` has found. Of a large one, only edited pages take memory."""
        mapped = _map_privately(self.descriptor, start, size) if size >= LARGE else None
        return np.frombuffer(self._memory, np.uint8, size, start).copy() if mapped is None else mapped

    def locate(self, keys: Iterable[bytes]) -> tuple[memoryview, list[int]]:
        """Return the table's memory, and where in it each key's value starts: a multiple of 8, or 0 for none."""
        words = self._words
        if self._start + words[_USED] > len(self._memory):  # Another process has raised the budget.
            with suppress(OSError):  # This process has a limit on its address space.
                self._map(max(self.budget, self.used))
        buckets = self._buckets
        memory = self._memory
        header_size = _ENTRY.size
        read_header = _ENTRY.unpack_from
        last = len(memory) - header_size
        starts = []
        for key in keys:
            at = words[_HEADS + int.from_bytes(key, "little") % buckets]
            start = 0
            while 0 < at <= last:
                found, following, size = read_header(memory, at)
                if found == key:
                    start = at + header_size if at + size <= last else 0
                    break
                at = following
            starts.append(start)
        return memory, starts

    def has_room(self, size: int) -> bool:
        padding = _ALIGNMENT + (LARGE_ALIGNMENT if size >= LARGE else 0)
        return self._words[_USED] + _ENTRY.size + size + padding <= self._words[_BUDGET]

    def put(self, key: bytes, *parts: Any) -> bool:
        """Store the bytes of these contiguous buffers as one value. Return whether there was room."""
        size = sum(memoryview(part).nbytes for part in parts)
        with self._exclusive():
            if not self.has_room(size):
                return False
            if size >= LARGE:
                self._words[_USED] += -(self._start + self.used + _ENTRY.size) % LARGE_ALIGNMENT
            at = self._start + self.used
            self._words[_USED] += _ENTRY.size + size + -size % _ALIGNMENT
        head = _HEADS + int.from_bytes(key, "little") % self._buckets
        try:
            # Not through the map, where a lack of memory is a SIGBUS.
            if os.pwritev(self.descriptor, parts, at + _ENTRY.size) != size:
                return False
            with self._exclusive():
                os.pwrite(self.descriptor, _ENTRY.pack(key, self._words[head], size), at)
                self._words[head] = at
        except OSError:
            self.stop_growing()
            return False
        return True

    def count(self, hits: int = 0, misses: int = 0) -> None:
        slot = _process.counters
        self._words[slot] += hits
        self._words[slot + 1] += misses

    def lookups(self) -> Lookups:
        """Return what all processes have counted."""
        counters = self._words[_COUNTERS:_HEADS]
        return Lookups(sum(counters[::_WORDS_A_SLOT]), sum(counters[1::_WORDS_A_SLOT]))

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with _process.lock:
            os.lockf(self.descriptor, os.F_LOCK, 0)  # The system lets go of it if this process is killed.
            try:
                yield
            finally:
                os.lockf(self.descriptor, os.F_ULOCK, 0)
