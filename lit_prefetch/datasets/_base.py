"""What the built-in datasets share: how they describe themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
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
