"""``ImageCache``: decoded images in shared memory, within a budget, by the content of their files."""

import json
import marshal
import os
import socket
import struct
from collections import Counter
from contextlib import suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch.utils.data import get_worker_info
from xxhash import xxh3_128_digest

from lit_prefetch._utils import ranks
from lit_prefetch._utils.errors import log, parse_bytes
from lit_prefetch._utils.limits import available_memory, size_text
from lit_prefetch.images._cache.shared_table import Address, SharedTable, new_table, table_at, table_of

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


# How many caches of each kind this process has shared. Each rank's first is matched with the others' first.
_shared: Counter[str] = Counter()


def _node() -> str:
    return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _agreed_table(key: str, own: SharedTable) -> SharedTable:
    """Return the table that the first rank proposed. If that one is gone, propose ours in its place."""
    proposal = json.dumps(own.address)
    replaced = ""
    for _ in range(2):
        standing = ranks.first_proposal(key, proposal, replaced)
        table = table_at(Address(*json.loads(standing)))
        if table is not None:
            return table
        replaced = standing
    return own


def share_with_node(cache: ImageCache, *, size_is_per_rank: bool) -> None:
    """Take the table of the node's other ranks, or offer them ours. It waits for no rank.

    Entries are keyed by content, so it does no harm if ranks match caches of different datasets.
    """
    is_worker = get_worker_info() is not None  # Its connection to the store is its parent's.
    if cache.shared_by == os.getpid() or is_worker or not ranks.has_store():
        return
    cache.shared_by = os.getpid()
    kind = f"{cache.size}/{size_is_per_rank}"
    _shared[kind] += 1
    # Without /proc, or with a store that lacks these calls, each rank keeps its own table.
    with suppress(OSError, RuntimeError):
        cache.table = _agreed_table(f"lit_prefetch/cache/{_node()}/{kind}/{_shared[kind]}", cache.table)
        if size_is_per_rank and cache.size != AUTO:
            sharers = ranks.count_arrival(f"lit_prefetch/cache/{cache.table.address.name}")
            if sharers > 1:
                cache.table.grow(cache.fitted(sharers * int(cache.size)))


# A trainer lies in reference cycles, so a finished run's cache would otherwise wait for the garbage collector.
_seen: WeakSet[ImageCache] = WeakSet()
# They are kept full for now, as a `test` or a second `fit` may use them again.
_finished: WeakSet[ImageCache] = WeakSet()


def begin_using(caches: list[ImageCache]) -> None:
    """Call before the caches are shared with other ranks."""
    new = [cache for cache in caches if cache not in _seen]
    _seen.update(caches)
    _finished.difference_update(caches)
    if not new or not _finished:
        return
    for cache in list(_finished):
        cache.clear()
    _seen.difference_update(_finished)
    _finished.clear()
    for cache in new:
        if cache.size == AUTO and not cache.used:
            cache.clear()  # Its budget was a share of what the others had left.


def finish_using(caches: list[ImageCache]) -> None:
    _finished.update(caches)
