"""Keep ranks exact on sources that have no global order."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lit_prefetch._core.keys import digest
from lit_prefetch._core.nesting import leaves

Batches = Iterator[tuple[Any, int]]


def _content(batch: Any) -> tuple[str, bool]:
    """A hash of a batch, and whether it is all one value, which would be no evidence of anything."""
    arrays = [
        value.detach().cpu().to_dense().double().numpy() if isinstance(value, torch.Tensor) else value
        for value in leaves(batch)
        if isinstance(value, torch.Tensor | np.ndarray)
    ]
    blank = bool(arrays) and all(len(array) > 1 and (array == array[:1]).all() for array in map(np.atleast_1d, arrays))
    text = repr(batch).encode() if not arrays else repr(_texts(batch)).encode()
    return digest(text, *(array.tobytes() for array in arrays if array.dtype != object)), blank


def _texts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value] if isinstance(value, str | bytes) else []


def looks_unsharded(batches: Batches, gather: Callable[[Any], list[Any]], name: str) -> tuple[bool, Batches]:
    """Whether all ranks' streams begin alike; and the batches, with none missing."""
    first = list(itertools.islice(batches, 1))
    marks = gather(_content(first[0][0]) if first else None)
    same = marks[0] is not None and len(set(marks)) == 1
    if same and marks[0][1]:
        warnings.warn(
            f"{name} begins with the same constant batch on every rank, so it may not be sharded. It is served "
            "as it is; set shard_stream=True to shard it, or False to confirm.",
            stacklevel=2,
        )
    elif same:
        warnings.warn(
            f"{name} gives every rank the same samples, which would be duplicates, so each rank now keeps one "
            f"batch in {len(marks)}. Shard by rank in the dataset to read less, or set shard_stream.",
            stacklevel=2,
        )
    return same and not marks[0][1], itertools.chain(first, batches)


def every_nth(batches: Batches, rank: int, world_size: int, pad: bool) -> Batches:
    """With ``pad``, a rank whose turn never comes repeats the last batch, with a size of 0."""
    number, batch = -1, None
    for number, batch in enumerate(batches):
        if number % world_size == rank:
            yield batch
    if pad and batch is not None and number < rank:
        yield batch[0], 0
