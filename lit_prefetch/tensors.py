"""Small helpers for tensors in any nesting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_prefetch._adapters.libraries import is_scipy_sparse
from lit_prefetch._prefetch.transfer import move
from lit_prefetch._utils.nesting import map_leaves

__all__ = ["assign_", "to_device", "to_numpy", "truncated_normal_"]


def _as_tensor(value: Any) -> Any:
    if is_scipy_sparse(value):
        matrix = value.tocoo()
        places = torch.from_numpy(np.stack(getattr(matrix, "coords", None) or (matrix.row, matrix.col))).long()
        return torch.sparse_coo_tensor(places, _as_tensor(matrix.data), matrix.shape, check_invariants=True).coalesce()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        # Torch takes no negative strides, no read-only memory and no foreign byte order.
        return torch.from_numpy(np.require(np.asarray(value), value.dtype.newbyteorder("="), ["C", "W"]))
    return value


def to_device(value: object, device: torch.device | str | int) -> Any:
    """Move tensors to ``device``. Numeric arrays and SciPy sparse matrices become tensors of their dtype.

    Args:
        value: A tensor, or any nesting of lists, tuples, dicts and dataclasses.
        device: A device, its name, or the number of a GPU.
    """
    return move(map_leaves(_as_tensor, value, is_scipy_sparse), torch.device(device))


def _as_array(value: object) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy(force=True)
    try:
        from scipy import sparse
    except ImportError:
        return tensor.to_dense().numpy()
    if tensor.ndim != 2 or tensor.dense_dim() or tensor.dtype == torch.float16:
        return tensor.to_dense().numpy()
    entries = tensor.to_sparse_coo().coalesce()
    matrix = sparse.coo_matrix((entries.values().numpy(), tuple(entries.indices().numpy())), tuple(tensor.shape))
    return matrix.tocsr() if tensor.layout == torch.sparse_csr else matrix


def to_numpy(value: object) -> Any:
    """Turn tensors into arrays of their dtype; those that numpy lacks, such as bfloat16, become float32.

    A sparse matrix becomes SciPy's where SciPy is installed and can hold it, and else a dense array.

    Args:
        value: A tensor, or any nesting of lists, tuples, dicts and dataclasses.
    """
    return map_leaves(_as_array, value)


def assign_(targets: Sequence[torch.Tensor], values: Sequence[Any]) -> None:
    """Copy each array or tensor into its target in place. Unless all fit, nothing is changed.

    Args:
        targets: The arrays or tensors to write to.
        values: One for each target, of its shape.
    """
    targets = list(targets)
    values = list(values)
    if len(targets) != len(values):
        raise ValueError(f"there are {len(targets)} targets but {len(values)} values")
    sources = [torch.as_tensor(_as_tensor(value)).to_dense() for value in values]
    for number, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if target.shape != source.shape:
            raise ValueError(f"target {number} has shape {tuple(target.shape)}, its value {tuple(source.shape)}")
    # A value may be a view of another target, as in a swap.
    written = {target.untyped_storage().data_ptr() for target in targets}
    sources = [s.clone() if s.untyped_storage().data_ptr() in written else s for s in sources]
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def truncated_normal_(
    tensor: torch.Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    low: float = -2.0,
    high: float = 2.0,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Fill ``tensor`` from a normal cut off at ``low`` and ``high`` standard deviations from the mean.

    Args:
        tensor: It is filled in place.
        mean: Of the normal before it is cut off.
        std: Of the same.
        low: The lower bound, in standard deviations.
        high: The upper bound, in standard deviations.
        generator: The default is torch's own.
    """
    if not std > 0 or not low < high:
        raise ValueError(f"std must be above 0 and low below high; got std={std}, low={low}, high={high}")
    return torch.nn.init.trunc_normal_(tensor, mean, std, mean + low * std, mean + high * std, generator)
