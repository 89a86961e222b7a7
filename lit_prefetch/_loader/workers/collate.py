"""Torch's default collation, with a chosen device and errors that name the field."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from lit_prefetch._adapters.torch_internals import (
    COLLATION,
    collate_arrays,
    collate_with,
    has,
    has_stock_array_collation,
    stack_for_collate,
)
from lit_prefetch._loader.workers.tasks import Packer
from lit_prefetch._utils.batch_reader import Row, as_image, whole_block
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.nesting import map_leaves

# Larger arrays are left to torch, which stacks them straight into pinned or shared memory.
_SMALL_ARRAY_BYTES = 4096


class CollateError(DataError, RuntimeError):
    """Also a ``RuntimeError``, which is what torch raises here."""


def outline(value: object) -> str:
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"the keys {sorted(map(str, value))}"
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return f"length {len(value)}"
    return "a single value"


def _mismatch(values: Sequence[Any], names: Sequence[Any], field: str) -> CollateError | None:
    values = [as_image(value) if isinstance(value, Row) else value for value in values]
    first = values[0]
    for name, value in zip(names, values, strict=True):
        if value is None:
            return null_in(field, name)
        if outline(value) != outline(first):
            return CollateError(
                f"cannot collate: {field} has {outline(first)} in sample {names[0]} but {outline(value)} in sample "
                f"{name}; make them equal, or pass a collate_fn such as lit_prefetch.pad_collate"
            )
    if isinstance(first, Mapping):
        keys = list(first)
    else:
        keys = list(range(len(first))) if outline(first).startswith("length") else []
    for key in keys:
        label = f".{first._fields[key]}" if hasattr(first, "_fields") else f"[{key!r}]"
        if found := _mismatch([value[key] for value in values], names, field + label):
            return found
    return None


def null_in(field: str, name: object) -> CollateError:
    return CollateError(
        f"cannot collate: {field} is None in sample {name}; fill the null in, leave the column out, "
        "or replace it in a transform"
    )


def _stack_pinned(values: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack straight into pinned memory, if the result is sure to equal torch's. That saves a copy."""
    first = values[0]
    plain = first.layout == torch.strided and not (first.is_nested or first.is_quantized)
    plain = plain and set(map(type, values)) == {torch.Tensor}
    if not (plain and all(x.dtype == first.dtype and x.is_contiguous() and not x.requires_grad for x in values)):
        return stack_for_collate(values)
    shape = (len(values), *first.shape)
    return torch.stack(list(values), out=torch.empty(shape, dtype=first.dtype, device="cpu", pin_memory=True))


def _stack(values: Sequence[Any], device: torch.device | None, pin: bool, packer: Packer | None, **_: object) -> Any:
    """Make one field of the batch from its tensors or rows."""
    packed = None if packer is None else packer.pack(values)
    if packed is not None:
        return packed
    if type(values[0]) is torch.Tensor and values[0].is_cpu:
        try:
            stacked = _stack_pinned(values) if pin else stack_for_collate(values)
            if stacked.is_cpu:
                return stacked
        except (RuntimeError, TypeError, AttributeError):
            pass  # Another value is on some device, or is a row.
    images = whole_block(values)
    if images is not None:
        return images
    if Row in map(type, values):  # Some rows were loaded one by one.
        return torch.stack([as_image(value).permute(1, 2, 0) for value in values]).permute(0, 3, 1, 2)
    devices = [tensor.device for tensor in values if not tensor.is_cpu]
    if devices:
        return torch.stack([tensor.to(device or devices[0]) for tensor in values])
    return stack_for_collate(values)


def _stack_arrays(values: Sequence[Any], **options: object) -> object:
    """Torch first makes a tensor of each array, which for small ones takes ten times as long as stacking them."""
    first = values[0]
    is_small = first.ndim == 1 and first.nbytes <= _SMALL_ARRAY_BYTES and first.dtype.kind in "biuf"
    if is_small and set(map(type, values)) == {np.ndarray} and len({value.dtype for value in values}) == 1:
        return torch.from_numpy(np.array(values))
    return collate_arrays(values, **options)


def _collate(values: Sequence[Any], device: torch.device | None, pin: bool, packer: Packer | None) -> object:
    if type(values[0]) is torch.Tensor:
        return _stack(values, device, pin, packer)
    stack = partial(_stack, device=device, pin=pin, packer=packer)
    functions: dict[type, Callable[..., object]] = {torch.Tensor: stack, Row: stack}
    if has_stock_array_collation():
        functions[np.ndarray] = _stack_arrays
    return collate_with(values, functions)


def collate(
    samples: list[Any],
    names: Sequence[Any] | None = None,
    device: torch.device | None = None,
    pin: bool = False,
    packer: Packer | None = None,
) -> Any:
    """Collate ``samples``, which errors call ``names``. Tensors that are on some device are stacked on ``device``."""
    if packer is not None and not packer.may_pack(samples):
        packer = None
    try:
        if not has(COLLATION):
            return default_collate(map_leaves(as_image, samples, lambda value: isinstance(value, Row)))
        if type(samples[0]) is tuple and len(set(map(len, samples))) == 1:
            # The most common kind of sample, without torch's search for its type and its loop over the lengths.
            return [_collate(field, device, pin, packer) for field in zip(*samples, strict=True)]
        return _collate(samples, device, pin, packer)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        mismatch = _mismatch(samples, names or range(len(samples)), "sample")
        if mismatch is not None:
            raise mismatch from error
        raise
