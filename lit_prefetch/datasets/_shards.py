"""``ShardSet``: the tar, TFRecord or Parquet files of a dataset, and the index by which each is read."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

import numpy as np

from lit_prefetch._storage import disk_cache
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.errors import DataError, check_int, warn
from lit_prefetch._utils.file_versions import FileVersion
from lit_prefetch._utils.files import companion, is_url
from lit_prefetch._utils.shares import Parts
from lit_prefetch.datasets._inflating import inflated
from lit_prefetch.datasets._patterns import Files, Format, shard_paths
from lit_prefetch.datasets.records import Place

T = TypeVar("T")


class IndexedShard(ABC):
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

    @abstractmethod
    def write_index(self) -> str:
        """Write the index beside the shard, and return its path."""


def write_indexes(shards: Sequence[IndexedShard]) -> list[str]:
    # One thread, as a shard may be given twice.
    return in_parallel(lambda shard: shard.write_index(), shards, "Writing indexes", threads=1)


MAX_SHARDS = 1_000_000
MAX_SAMPLE = "512MiB"
MAX_INFLATED = "16GiB"
_MAX_NAMED = 5


class Shard(Protocol):
    path: str
    version: FileVersion

    def __len__(self) -> int: ...

    def where(self, number: int) -> str: ...


S = TypeVar("S", bound=Shard)


def too_large(where: str, size: int, limit: int, option: str = "max_sample") -> DataError:
    return DataError(f"{where} has {size:,} bytes, past the limit of {limit:,}; raise {option}")


def index_path(shard: str, suffix: str) -> str:
    path = companion(shard, suffix)
    if path is None:
        raise DataError(f"no index can be written beside {shard}, as its URL has a query; give the bucket's own URL")
    return path


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(paths[:_MAX_NAMED]) + more


class ShardSet(Generic[S]):
    def __init__(
        self, store: Store, files: Files, kind: Format, max_shards: int, open_shard: Callable[[str], S]
    ) -> None:
        self.store = store
        self.files = shard_paths(store, files, kind, check_int("max_shards", max_shards))
        self.all = in_parallel(open_shard, self.files, "Indexing")
        self.records_per_file = np.array(list(map(len, self.all)), np.int64)
        self._parts = Parts(self.records_per_file)
        self._warn_of_empty()
        self._warn_of_repeated()

    def _warn_of_empty(self) -> None:
        empty = [shard.path for shard in self.all if not len(shard)]
        if empty:
            warn(f"there is no sample in {_some(empty)}; copy it again, or leave it out")

    def _warn_of_repeated(self) -> None:
        names = [self.store.name(path) if is_url(path) else os.path.realpath(path) for path in self.files]
        counts = Counter(names)
        repeated = [path for path, name in zip(self.files, names, strict=True) if counts[name] > 1]
        if repeated:
            warn(f"{_some(list(dict.fromkeys(repeated)))} is given more than once, so its samples are repeated")

    def __len__(self) -> int:
        return self._parts.total

    def locate(self, indices: Iterable[int]) -> list[tuple[S, int]]:
        """Return each index as its shard, and the record's number there."""
        return [(self.all[part], number) for part, number in self._parts.locate(indices)]

    def where(self, index: int) -> str:
        ((shard, number),) = self.locate([index])
        return shard.where(number)

    def places(self, indices: Iterable[int], image: str | None) -> list[Place]:
        """``image`` says which of a record's images is read."""
        return [
            (shard.path, f"{shard.version.size} {shard.version.tag} {number} {image!r}")
            for shard, number in self.locate(indices)
        ]
