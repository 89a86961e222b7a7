"""``pad_collate``: default collation for samples of different sizes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from lit_prefetch._loader.workers.collate import CollateError, null_in, outline
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.nesting import rebuild
from lit_prefetch._utils.typed_values import TypedList, tensor_of

Number = int | float


def pad_collate(samples: Sequence[Any], *, padding_value: Number | Mapping[Any, Number] = 0) -> Any:
    """Collate as torch does, but first pad each field at the end of every dimension, to its largest size in the batch.

    Tensors, arrays and lists of numbers are padded, at any depth of dicts, tuples and other lists. A list of
    strings stays with its sample.

    Args:
        samples: The samples of one batch.
        padding_value: A number for all fields, or a dict such as ``{"labels": -100}``, which pads the others with 0.
            A key is that of a dict, the name of a named tuple's field, or a position in a tuple or list. It holds for
            all that is nested under it, unless a deeper key has a value of its own.
    """
    if not len(samples):
        raise ValueError("pad_collate needs at least one sample")
    by_key = padding_value if isinstance(padding_value, Mapping) else {}
    padder = _Padder(by_key)
    batch = padder.collate(samples, 0 if isinstance(padding_value, Mapping) else padding_value, "sample")
    unknown = [key for key in by_key if key not in padder.seen_keys]
    if unknown:  # It is no error, as the data to predict may have no labels.
        message = f"padding_value has the key {unknown[0]!r}, but the samples have only {list(padder.seen_keys)}"
        warn(message)
    return batch


class _Padder:
    def __init__(self, by_key: Mapping[Any, Number]) -> None:
        self._by_key = by_key
        # A dict keeps them in order.
        self.seen_keys: dict[object, None] = {}

    def collate(self, values: Sequence[Any], fill: Number, field: str) -> Any:
        first = values[0]
        if all(map(_is_array, values)):
            return _padded([_as_tensor(value, fill, field) for value in values], fill, field)
        if all(map(_is_list_of_texts, values)):
            return list(values)
        _check_same_structure(values, field)
        if isinstance(first, Mapping):
            keys = list(first)
            items = [self._field([value[key] for value in values], key, fill, field) for key in keys]
            return rebuild(first, keys, items)
        if not isinstance(first, list | tuple):
            return default_collate(values)  # type: ignore[arg-type]
        names = getattr(first, "_fields", None)
        columns = zip(names or range(len(first)), zip(*values, strict=True), strict=True)
        items = [self._field(column, key, fill, field) for key, column in columns]
        return items if names is None else rebuild(first, [], items)

    def _field(self, values: Sequence[Any], key: object, fill: Number, parent: str) -> Any:
        self.seen_keys[key] = None
        return self.collate(values, self._by_key.get(key, fill), f"{parent}[{key!r}]")


def _check_same_structure(values: Sequence[Any], field: str) -> None:
    expected = outline(values[0])
    if any(value is None for value in values):
        raise null_in(field, next(row for row, value in enumerate(values) if value is None))
    for row, value in enumerate(values):
        if outline(value) != expected:
            raise CollateError(
                f"cannot collate: {field} has {expected} in the batch's first sample but {outline(value)} in its "
                f"sample {row}; only tensors, arrays and lists of numbers are padded"
            )


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)


def _is_array(value: object) -> bool:
    if isinstance(value, list):
        kinds = set(map(type, value))
        if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
            return True
        return all(isinstance(item, list) and _is_array(item) for item in value)
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _as_tensor(value: Any, fill: Number, field: str, column_type: np.dtype[Any] | None = None) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value, order="C"))  # The array may be read-only, or reversed.
    if isinstance(value, TypedList):
        column_type = value.column_type
    if value and isinstance(value[0], list):
        return _padded([_as_tensor(item, fill, field, column_type) for item in value], fill, field)
    tensor = None if column_type is None else tensor_of(value, column_type)
    if tensor is None:
        tensor = torch.tensor(value, dtype=None if value else torch.int64, device="cpu")
    return tensor


def _padded(tensors: list[torch.Tensor], fill: Number, field: str) -> torch.Tensor:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(set(shapes)) == 1:
        return torch.stack(tensors)
    # An empty list says nothing about the type or the dimensions of its field.
    filled = [tensor for tensor, shape in zip(tensors, shapes, strict=True) if shape != (0,)]
    dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in filled})
    filled_shapes = [shape for shape in shapes if shape != (0,)]
    if len(set(map(len, filled_shapes))) > 1 or () in shapes:
        raise CollateError(
            f"cannot collate: {field} has the shapes {min(shapes, key=len)} and {max(shapes, key=len)}, "
            "and padding adds no dimension"
        )
    _check_fits(fill, dtype, field)
    largest = [max(sizes) for sizes in zip(*filled_shapes, strict=True)]
    batch = torch.full((len(tensors), *largest), fill, dtype=dtype, device=filled[0].device)
    for row, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        if shape != (0,):
            batch[row][tuple(map(slice, shape))] = tensor
    return batch


def _check_fits(fill: Number, dtype: torch.dtype, field: str) -> None:
    """Torch would round the value, or wrap it around."""
    if not isinstance(fill, int | float | np.number):
        raise TypeError(f"the padding value of {field} must be a number, not {fill!r}")
    if dtype.is_floating_point or dtype.is_complex:
        return
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if fill < least or most < fill or not float(fill).is_integer():
        raise ValueError(f"the padding value {fill} does not fit {field}, which is {dtype}; convert that field")
