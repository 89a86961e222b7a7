"""``Records``: encoded images and their labels, wherever they are kept."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._storage.read_ahead import Span, holding_reads
from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.files import PathLike
from lit_prefetch._utils.traits import THREAD_SAFE, has_trait
from lit_prefetch.images._backends.cpu import cpu_backend


def read_many(store: Store, spans: Sequence[Span]) -> list[bytes]:
    store.record_use()
    paths = [path for path, _, _ in spans]
    if any(map(files.is_url, paths)):
        with holding_reads():
            store.read_ahead(spans)
            return [store.read(*span) for span in spans]
    ranges = [(start, stop) for _, start, stop in spans if stop is not None]
    found = cpu_backend().files.read(paths, ranges or None) if spans else []
    # A read that failed in the kernel is made again here, for its error or its short result.
    return [store.read(*span) if data is None else data for span, data in zip(spans, found, strict=True)]


Record = tuple[bytes | PathLike, Any]
# A file, and a text for a position in it.
Place = tuple[str, str]


class Records(ABC):
    """A sequence of ``(bytes or path, label)`` that can also say where a record is from. It decodes nothing.

    Set ``thread_safe = True`` on the class if several threads may read from it at once.
    """

    @cached_property
    def store(self) -> Store:
        """What the paths in its records are read through."""
        return Store()

    def spans(self, indices: Sequence[int]) -> list[Span]:
        """The remote reads that these records will need, if that is known without making any."""
        return []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    def many(self, indices: Sequence[int]) -> list[Record]:
        return [self[index] for index in indices]

    def label(self, index: int) -> Any:
        """The label alone, for an image that is cached."""
        return self[index][1]

    def labels(self, indices: Sequence[int]) -> list[Any]:
        return [self.label(index) for index in indices]

    def where(self, index: int) -> str:
        """Where a record comes from, for messages."""
        source = self[index][0]
        return os.fspath(source) if isinstance(source, str | os.PathLike) else f"record {index}"

    def fingerprint(self) -> str:
        """A text that changes with the list of records, and not with where they are mounted. Checkpoints hold it."""
        return ""


class ShardRecords(Records):
    """Built-in records whose images lie in larger files."""

    # Whether a record may hold the path of its image instead.
    may_name_files = False

    @abstractmethod
    def places(self, indices: Sequence[int]) -> list[Place]:
        """Return each image's shard and its position. Equal places must hold the same image, in any dataset.

        So a position names the version of the shard that was indexed, the record, and which of its images is read.
        """


class AnySequence(Records):
    """A plain sequence as records."""

    def __init__(self, sequence: Indexed) -> None:
        if isinstance(sequence, str | bytes) or not all(hasattr(sequence, n) for n in ("__len__", "__getitem__")):
            raise TypeError(f"records must be a sequence of (bytes or path, label), not {sequence!r:.80}")
        self.sequence = sequence

    @property
    def thread_safe(self) -> bool:
        return type(self.sequence) in (list, tuple) or has_trait(self.sequence, THREAD_SAFE)

    def __len__(self) -> int:
        return len(self.sequence)

    def __getitem__(self, index: int) -> Record:
        record = self.sequence[index]
        if not isinstance(record, tuple | list) or len(record) != 2:
            raise TypeError(f"record {index} must be a pair of (bytes or path, label), not {record!r:.80}")
        return record[0], record[1]
