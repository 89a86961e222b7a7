"""From bytes to floats through a table of 256 values a channel."""

import math

import torch

from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._table import Table
from lit_prefetch.images.recycling import empty_floats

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
