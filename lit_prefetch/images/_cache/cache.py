"""``ImageCache``: decoded images in shared memory, within a budget, by the content of their files."""

import marshal
import os
import struct
from multiprocessing import context, reduction
from typing import Any

from xxhash import xxh3_128_digest

from lit_prefetch._utils.errors import log, parse_bytes
from lit_prefetch._utils.limits import available_memory, size_text
from lit_prefetch.images._cache.shared_table import SharedTable, new_table, table_of

AUTO = "auto"
# Shares of the memory that is available when a cache is made: what "auto" takes, and what no cache may take.
AUTO_SHARE = 0.5
_RESERVED_SHARE = 0.1
# The available memory is looked at again each time the cache has grown by this much.
_BYTES_BETWEEN_CHECKS = 32 << 20
_LENGTH = struct.Struct("q")

# The key of a file's content.
content_key = xxh3_128_digest


def derived_key(key: bytes, *facts: object) -> bytes:
    """Return the key of something that follows from what ``key`` stands for, and from ``facts``."""
    return xxh3_128_digest(key + repr(facts).encode())


class ImageCache:
    """Keeps what it is given until it is full, and evicts nothing. Workers and the ranks of a node use one copy.

    Under a shuffle the hit rate is then the share of the dataset that fits, where evicting the oldest would do worse.
    """

    def __init__(self, size: int | str) -> None:
        self.size = size if size == AUTO else parse_bytes("cache", size)
        self.clear()

    def clear(self) -> None:
        """Give up the table and its memory, and start an empty one."""
        vars(self).pop("table", None)
        available = available_memory()
        self._reserve = int(available * _RESERVED_SHARE)
        self._available = available
        # The process that has asked the other ranks of its node for their table.
        self.shared_by: int | None = None
        wanted = int(available * AUTO_SHARE) if self.size == AUTO else int(self.size)
        self.table = new_table(self.fitted(wanted))

    def __reduce__(self) -> tuple[Any, ...]:
        # A descriptor can be passed only to a process that is being started. Any other copy starts empty.
        if context.get_spawning_popen() is None:
            return cache_from, (self.size,)
        return _inherited, ({**vars(self), "table": None}, reduction.DupFd(self.table.descriptor))

    def fitted(self, wanted: int) -> int:
        """Return the budget, or with a warning a smaller one that fits in memory."""
        if wanted <= self._available:
            return wanted
        budget = self._available - self._reserve
        log.warning(
            "lit_prefetch: cache= asks for %s on this node, but only %s of memory is available. "
            "The cache will hold at most %s. Pass a smaller size, or cache='auto'.",
            size_text(wanted),
            size_text(self._available),
            size_text(budget),
        )
        return budget

    @property
    def budget(self) -> int:
        return self.table.budget

    @property
    def used(self) -> int:
        return self.table.used

    def put(self, key: bytes, *parts: object) -> bool:
        """Store the bytes of these buffers as one value. Return whether there was room."""
        table = self.table
        before = table.used
        is_stored = table.put(key, *parts)
        if table.used // _BYTES_BETWEEN_CHECKS != before // _BYTES_BETWEEN_CHECKS:
            self._stop_if_memory_is_short(table)
        return is_stored

    def _stop_if_memory_is_short(self, table: SharedTable) -> None:
        """The model, other caches and other programs may have taken memory since the budget was set."""
        available = available_memory()
        if available < self._reserve and table.budget > table.used:
            table.stop_growing()
            log.warning(
                "lit_prefetch: the cache stops growing at %s, because only %s of memory is still available.",
                size_text(table.used),
                size_text(available),
            )

    def put_described(self, key: bytes, description: tuple[Any, ...], data: object = b"") -> bool:
        """Store a buffer with a description of it, which is made of plain values."""
        header = marshal.dumps(description)
        return self.put(key, _LENGTH.pack(len(header)), header, data)

    def get_described(self, key: bytes) -> tuple[Any, memoryview] | None:
        value = self.table.get(key)
        if value is None:
            return None
        (length,) = _LENGTH.unpack_from(value)
        start = _LENGTH.size + length
        return marshal.loads(value[_LENGTH.size : start]), value[start:]


def _inherited(attributes: dict[str, Any], descriptor: Any) -> ImageCache:
    cache = ImageCache.__new__(ImageCache)
    vars(cache).update(attributes, table=table_of(descriptor.detach()))
    return cache


def cache_from(size: int | str | None) -> ImageCache | None:
    """Return the cache for a ``cache=`` argument."""
    if size is None or size is False:
        return None
    if isinstance(size, str) and size.strip().lower() == AUTO:
        size = AUTO
    else:
        try:
            parse_bytes("cache", size)
        except ValueError:
            raise ValueError(f"cache must be 'auto', a number of bytes or a size such as '8GB', not {size!r}") from None
    if not hasattr(os, "pwritev"):
        log.warning("lit_prefetch: cache= needs Linux or macOS, and has no effect here")
        return None
    return ImageCache(size)
