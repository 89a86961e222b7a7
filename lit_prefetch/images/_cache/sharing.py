"""Let the ranks of a node use one cache, and free the caches of finished runs."""

import json
import os
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

from lit_prefetch._adapters.torch_internals import JOB_STORE, has, job_store
from lit_prefetch.images._cache.cache import AUTO, ImageCache
from lit_prefetch.images._cache.shared_table import Address, SharedTable, table_at

# How many caches of each kind this process has shared. Each rank's first is matched with the others' first.
_shared: Counter[str] = Counter()


def _node() -> str:
    return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _agreed_table(store: Any, key: str, own: SharedTable) -> SharedTable:
    """Return the table that the first rank proposed. If that one is gone, propose ours in its place."""
    proposal = json.dumps(own.address)
    replaced = ""
    for _ in range(2):
        standing = store.compare_set(key, replaced, proposal).decode()
        table = table_at(Address(*json.loads(standing)))
        if table is not None:
            return table
        replaced = standing
    return own


def share_with_node(cache: ImageCache, *, size_is_per_rank: bool) -> None:
    """Take the table of the node's other ranks, or offer them ours. It waits for no rank.

    Entries are keyed by content, so it does no harm if ranks match caches of different datasets.
    """
    distributed = torch.distributed
    if cache.shared_by == os.getpid() or not (distributed.is_available() and distributed.is_initialized()):
        return
    if get_worker_info() is not None or not has(JOB_STORE):  # A worker's connection to the store is its parent's.
        return
    cache.shared_by = os.getpid()
    kind = f"{cache.size}/{size_is_per_rank}"
    _shared[kind] += 1
    # Without /proc, or with a store that lacks these calls, each rank keeps its own table.
    with suppress(OSError, RuntimeError):
        store = job_store()
        cache.table = _agreed_table(store, f"lit_prefetch/cache/{_node()}/{kind}/{_shared[kind]}", cache.table)
        if size_is_per_rank and cache.size != AUTO:
            ranks = store.add(f"lit_prefetch/cache/{cache.table.address.name}", 1)
            if ranks > 1:
                cache.table.grow(cache.fitted(ranks * int(cache.size)))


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
