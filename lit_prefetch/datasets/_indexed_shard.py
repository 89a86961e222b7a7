"""What tar and TFRecord shards share: they may be compressed, and are read by offsets from an index."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch.datasets._inflating import inflated

T = TypeVar("T")


class IndexedShard:
    """``plain`` is the file that is read: the shard itself, or its inflated copy.

    Args:
        is_compressed: Decides from the file's first ``head_size`` bytes.
    """

    def __init__(
        self, store: Store, path: str, max_inflated: int, head_size: int, is_compressed: Callable[[bytes], bool]
    ) -> None:
        self._store = store
        self.path = path
        self.plain = path
        self.version = store.version(path)
        if is_compressed(store.read(path, 0, min(head_size, self.version.size))):
            self.plain = inflated(store, path, max_inflated)
        self._size = store.version(self.plain).size

    def _cached_index(
        self, kind: str, scan: Callable[[], T], dump: Callable[[T], bytes], load: Callable[[bytes], T | None]
    ) -> T:
        """``load`` gives ``None`` for bytes that are no index of this shard."""
        index = None
        with suppress(disk_cache.Unavailable):  # With no cache to write to, the file is scanned each time.
            cached = self._store.derived(self.path, kind, lambda file: file.write(dump(scan())))
            index = load(files.read(cached))
        return scan() if index is None else index
