"""Divide a batch's indices among the parts of a dataset: its files, its chunks, or the datasets inside it."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lit_prefetch._utils.keys import Indices


class Share(NamedTuple):
    part: int
    # Which rows of the batch the part has, and their indices within it.
    rows: Indices
    indices: Indices


def edges_of(sizes: Sequence[int] | Indices) -> Indices:
    """Return the index at which each part begins, and that at which the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def checked_index(index: int, size: int) -> int:
    number = operator.index(index)
    if not -size <= number < size:
        raise IndexError(f"index {index} is out of range for {size} samples")
    return number % size


class Parts:
    """Samples that are numbered on from part to part."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._firsts = [0, *itertools.accumulate(map(int, counts))]
        self._edges = np.array(self._firsts, np.int64)
        self.total = self._firsts[-1]

    def locate(self, indices: Iterable[int]) -> list[tuple[int, int]]:
        """Return each index as a part's number, and the sample's number in that part."""
        places = []
        for index in indices:
            number = checked_index(index, self.total)
            part = bisect.bisect_right(self._firsts, number) - 1
            places.append((part, number - self._firsts[part]))
        return places

    def shares(self, indices: Indices) -> list[Share]:
        """Return a share for each part that has any of the indices."""
        if indices.min() < 0 or indices.max() >= self.total:
            raise IndexError(f"an index is out of range for {self.total} samples")
        if len(self._firsts) == 2:
            return [Share(0, np.arange(len(indices)), indices)]
        rows = np.argsort(indices)
        ordered = indices[rows]
        parts = np.searchsorted(self._edges, ordered, side="right") - 1
        inner = ordered - self._edges[parts]
        bounds = [0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), len(rows)]
        return [Share(parts.item(low), rows[low:high], inner[low:high]) for low, high in itertools.pairwise(bounds)]


def batch_order(shares: list[Share]) -> Indices:
    """Return the indices that put the shares' samples, joined end to end, into the order of the batch."""
    rows = np.concatenate([share.rows for share in shares])
    order = np.empty_like(rows)
    order[rows] = np.arange(len(rows))
    return order
