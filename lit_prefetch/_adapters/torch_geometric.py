"""PyTorch Geometric's batches."""

import inspect
from typing import Any

import torch


def graph_count(batch: Any) -> int | None:
    """Return the number of samples in a batch of graphs, whose tensors have a row for each node or edge."""
    if type(batch) in (list, tuple, dict, torch.Tensor) or inspect.getattr_static(batch, "num_graphs", None) is None:
        return None
    count = getattr(batch, "num_graphs", None)
    return count if isinstance(count, int) else None
