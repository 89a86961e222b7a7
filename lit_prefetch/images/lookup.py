"""From bytes to floats through a table of 256 values a channel."""

import numpy as np
import torch

from lit_prefetch.images._kernel.choice import library


def look_up(pixels: torch.Tensor, table: torch.Tensor, planar: bool) -> torch.Tensor:
    """From N x H x W x 3 to N x 3 x H x W, which is channels last in memory unless ``planar``."""
    count, height, width, _ = pixels.shape
    shape = (count, 3, height, width) if planar else tuple(pixels.shape)
    if pixels.is_cpu and (kernel := library()) is not None:
        values = np.empty(shape, np.float32)
        kernel.look_up(pixels.numpy(), table.numpy(), values, planar)
        out = torch.from_numpy(values)
    else:
        out = torch.stack([table[c][pixels[..., c].int()] for c in range(3)], 1 if planar else 3)
    return out if planar else out.permute(0, 3, 1, 2)
