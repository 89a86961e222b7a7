"""Image files by name, with an array of their labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.keys import digest
from lit_prefetch._utils.shares import edges_of
from lit_prefetch.datasets.records import Record, Records


class Names(NamedTuple):
    """File names in one block of bytes. A forked worker would copy a list of strings as it counts references."""

    data: bytes | bytearray
    # Name i lies between `edges[i]` and `edges[i + 1]`.
    edges: NDArray[np.int64]

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        text = "".join(names)
        sized = names if text.isascii() else [name.encode(*files.FILE_NAME_CODEC) for name in names]
        return cls(text.encode(*files.FILE_NAME_CODEC), edges_of(np.fromiter(map(len, sized), np.int64, len(names))))


class PathRecords(Records):
    thread_safe = True
    known_code = True

    def __init__(self, store: Store, root: str, names: Names, targets: NDArray[Any]) -> None:
        self._names = names.data
        self._ends = names.edges
        self.store = store
        self.root = root
        self.targets = targets
        self._names_urls = b":" in self._names and b"://" in self._names  # One byte is found much faster.
        store.check_cached(len(self), self.spans)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        return self.where(index), self.label(index)

    def many(self, indices: Sequence[int]) -> list[Record]:
        return list(zip(self._paths(indices), self.labels(indices), strict=True))

    def where(self, index: int) -> str:
        return self._paths([index])[0]

    def _paths(self, indices: Sequence[int]) -> list[str]:
        ends = self._ends.data
        names = [self._names[ends[index] : ends[index + 1]].decode(*files.FILE_NAME_CODEC) for index in indices]
        root = str(self.root)
        if self._names_urls or files.is_url(root):
            return [files.join(root, name) for name in names]
        prefix = root.rstrip("/") + "/"
        return [name if name[0] == "/" else prefix + name for name in names]

    def labels(self, indices: Sequence[int]) -> list[Any]:
        if type(self.targets) is np.ndarray and self.targets.ndim == 1 and self.targets.dtype == np.int64:
            return list(map(self.targets.item, indices))
        return super().labels(indices)

    def label(self, index: int) -> Any:
        value = self.targets[index]
        return value.copy() if isinstance(value, np.ndarray) else int(value)

    def spans(self, indices: Sequence[int]) -> list[Span]:
        is_remote = self._names_urls or files.is_url(str(self.root))
        return [(path, 0, None) for path in self._paths(indices)] if is_remote else []

    def fingerprint(self) -> str:
        return digest(self._names, np.ascontiguousarray(self.targets))
