"""What the built-in datasets share: how they describe themselves."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

Transform = Callable[[Any], Any]


class BuiltIn(Dataset[Any], ABC):
    transform: Transform | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample_path(self, index: int) -> str:
        """Where a sample comes from, for messages."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes with the list of samples, and not with where they are mounted."""


def checked_index(index: int, size: int) -> int:
    if not -size <= (number := operator.index(index)) < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return number % size
