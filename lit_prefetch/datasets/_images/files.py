"""Image files by name, and reading and parsing the files of some records together."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.read_ahead import Span
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.keys import digest
from lit_prefetch._utils.shares import edges_of
from lit_prefetch._utils.urls import shown
from lit_prefetch.datasets.records import AnySequence, Record, Records, read_many
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images.decode import Encoded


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


# A file's path, or its content.
Source = str | bytes


@dataclass(slots=True)
class ImageFiles:
    records: Records
    # A subclass's own `sample_path`, which then decides which file is read.
    own_path: Callable[[int], str] | None
    max_pixels: int
    # Whether an error must name its file. In a run it need not: the samples are then loaded again, one by one.
    names_files: bool
    # The path of the latest record, for that name.
    _path: str | None = None

    def sources(self, indices: Sequence[int]) -> tuple[list[Source], list[Any]]:
        """Return each record's source, and each one's label."""
        records = [self.records[index] for index in indices] if self.names_files else self.records.many(indices)
        sources = [source for source, _ in records]
        if self.names_files or not {str, bytes}.issuperset(map(type, sources)):
            sources = list(map(self._checked, indices, sources))
        return sources, [label for _, label in records]  # type: ignore[return-value]

    def _checked(self, index: int, source: object) -> Source:
        if isinstance(source, str | os.PathLike):
            self._path = os.fspath(source) if self.own_path is None else self.own_path(index)
            return self._path
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        raise TypeError(f"record {index} must hold an image file's bytes or path, not {type(source).__name__}")

    def read(self, sources: Sequence[Source]) -> list[bytes]:
        spans = [(source, 0, None) for source in sources if isinstance(source, str)]
        from_paths = iter(read_many(self.records.store, spans))
        return [next(from_paths) if isinstance(source, str) else source for source in sources]

    def parse(self, indices: Sequence[int], contents: Sequence[bytes]) -> list[Encoded]:
        if not contents:
            return []
        names = map(self.name_of, indices) if self.names_files else [""] * len(indices)
        encoded = partial(Encoded, max_pixels=self.max_pixels)
        return list(map(encoded, contents, names, cpu_backend().headers(contents)))

    def name_of(self, index: int) -> str:
        if self._path is not None:
            return shown(self._path)
        if isinstance(self.records, AnySequence):
            return f"record {index}"  # Its `where` would read the record a second time.
        return shown(self.records.where(index)) if self.own_path is None else self.own_path(index)
