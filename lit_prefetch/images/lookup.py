"""From bytes to floats through a table of 256 values a channel, in memory that is used again."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._table import Table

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


# Without the kernel, a batch is looked up in this many parts, which share one buffer of indices.
_PARTS = 8


def look_up(pixels: torch.Tensor, table: torch.Tensor, planar: bool, formula: bytes | None = None) -> torch.Tensor:
    """Look up N x H x W x 3 bytes, and return N x 3 x H x W floats. They are channels last unless ``planar``."""
    count, height, width, _ = pixels.shape
    shape = (count, 3, height, width) if planar else tuple(pixels.shape)
    operations = cpu_backend().operations if pixels.is_cpu else None
    if operations is not None:
        out = empty_floats(shape)
        operations.look_up(pixels.numpy(), Table(table.numpy(), formula), out.data_ptr(), planar)
    else:
        out = table.new_empty(shape)
        _look_up_in_torch(pixels, table, out, planar)
    return out if planar else out.permute(0, 3, 1, 2)


def _look_up_in_torch(pixels: torch.Tensor, table: torch.Tensor, out: torch.Tensor, planar: bool) -> None:
    """torch indexes with 32-bit numbers at the least, and those of a whole batch are as large as the result."""
    channel_starts = torch.arange(0, 3 * 256, 256, dtype=torch.int32, device=pixels.device)
    if planar:
        pixels = pixels.permute(0, 3, 1, 2)
        channel_starts = channel_starts.view(3, 1, 1)
    images_in_part = max(1, math.ceil(len(pixels) / _PARTS))
    buffer = channel_starts.new_empty((images_in_part, *out.shape[1:]))
    for part, values in zip(pixels.split(images_in_part), out.split(images_in_part), strict=True):
        indices = buffer[: len(part)].copy_(part).add_(channel_starts)
        torch.index_select(table.view(-1), 0, indices.view(-1), out=values.view(-1))
