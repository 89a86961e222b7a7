"""Reuse the memory of float batches that have been dropped. New memory costs as much to clear as to fill."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

# The C allocator recycles smaller blocks by itself.
_FEWEST_FLOATS = 1 << 20
_MAX_SPARES = 2

Spares = deque[NDArray[np.float32]]
# It has one entry at most, which goes when the last run lets go of it.
_held: weakref.WeakValueDictionary[None, Spares] = weakref.WeakValueDictionary()


def hold_spares() -> Spares:
    """Memory is recycled for as long as anyone holds the result."""
    return _held.setdefault(None, deque(maxlen=_MAX_SPARES))


def _give_back(memory: NDArray[np.float32]) -> None:
    spares = _held.get(None)
    if spares is not None:
        spares.append(memory)


def _memory_for(size: int) -> NDArray[np.float32]:
    try:
        memory = _held[None].pop()
    except LookupError:
        return np.empty(size, np.float32)
    # A batch that is kept must not hold much more memory than it needs.
    return memory if size <= memory.size <= 2 * size else np.empty(size, np.float32)


def empty_floats(shape: tuple[int, ...]) -> torch.Tensor:
    """An uninitialised CPU tensor. Its memory is reused only after it and all its views are gone."""
    size = math.prod(shape)
    if size < _FEWEST_FLOATS:
        return torch.from_numpy(np.empty(shape, np.float32))
    memory = _memory_for(size)
    # The tensor's storage holds the only reference to this view.
    view = memory[:size].reshape(shape)
    weakref.finalize(view, _give_back, memory).atexit = False
    return torch.from_numpy(view)
