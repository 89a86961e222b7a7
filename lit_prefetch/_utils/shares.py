"""Divide a batch's indices among the parts of a dataset: its files, its chunks, or the datasets inside it."""

import itertools
from collections.abc import Sequence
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


def shares_of(edges: Indices, indices: Indices) -> list[Share]:
    """Return a share for each part that has any of the indices. ``edges`` are as from ``edges_of``."""
    if indices.min() < 0 or indices.max() >= edges[-1]:
        raise IndexError(f"an index is out of range for {edges[-1]} samples")
    if len(edges) == 2:
        return [Share(0, np.arange(len(indices)), indices)]
    rows = np.argsort(indices)
    ordered = indices[rows]
    parts = np.searchsorted(edges, ordered, side="right") - 1
    inner = ordered - edges[parts]
    bounds = [0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), len(rows)]
    return [Share(parts.item(low), rows[low:high], inner[low:high]) for low, high in itertools.pairwise(bounds)]


def batch_order(shares: list[Share]) -> Indices:
    """Return the indices that put the shares' samples, joined end to end, into the order of the batch."""
    rows = np.concatenate([share.rows for share in shares])
    order = np.empty_like(rows)
    order[rows] = np.arange(len(rows))
    return order
