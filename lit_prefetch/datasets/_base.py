"""What the built-in datasets share: how they describe themselves."""

import bisect
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.utils.data import Dataset

Transform = Callable[[Any], Any]


class BuiltIn(Dataset[Any], ABC):
    """A subclass may use any name. So our attributes are mangled, and our private methods have long names."""

    transform: Transform | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample_path(self, index: int) -> str:
        """Where a sample comes from, for messages."""

    @abstractmethod
    def _hash_of_samples(self) -> str:
        """A hash that changes with the list of samples, and not with where they are mounted."""

    def _start_remote_reads(self, indices: Sequence[int]) -> None:
        """For a loader: start the remote reads of these samples."""

    def write_indexes(self) -> list[str]:
        """Write an index beside each shard, so that no later start scans it. Gives their paths."""
        return []


def checked_index(index: int, size: int) -> int:
    number = operator.index(index)
    if not -size <= number < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return number % size


class Parts:
    """Records that are numbered on from file to file."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._firsts = [0, *itertools.accumulate(map(int, counts))]
        self.total = self._firsts[-1]

    def locate(self, indices: Iterable[int]) -> list[tuple[int, int]]:
        """Each index as a file's number, and the record's number in that file."""
        places = []
        for index in indices:
            number = checked_index(index, self.total)
            part = bisect.bisect_right(self._firsts, number) - 1
            places.append((part, number - self._firsts[part]))
        return places
