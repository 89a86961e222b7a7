"""Numbers and lists that remember the type of their column, so that a batch of them can have it too.

Until they are collated they behave as Python's own. numpy's would not: a ``uint8`` overflows, and ``+`` does not join
two arrays.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from lit_prefetch._adapters.torch_internals import register_collate


class TypedInt(int):
    column_type: np.dtype[Any]


class TypedFloat(float):
    column_type: np.dtype[Any]


class TypedList(list[Any]):
    """A list of numbers, or of such lists."""

    column_type: np.dtype[Any]


_PLAIN_CLASSES: dict[type, type] = {TypedInt: int, TypedFloat: float, TypedList: list}


def typed(value: Any, column_type: np.dtype[Any]) -> object:
    """Return a number or a list of a column. It stays as it is if torch would give it that type anyway."""
    result: TypedInt | TypedFloat | TypedList
    if isinstance(value, list):
        result = TypedList(value)
    elif column_type in (np.bool_, np.int64, np.float64):
        return value
    elif column_type.kind == "f":
        result = TypedFloat(value)
    else:
        result = TypedInt(value)
    result.column_type = column_type
    return result


def tensor_of(values: object, column_type: np.dtype[Any]) -> torch.Tensor | None:
    """Return ``None`` if the values are ragged, or hold a null. A list that was edited may get a wider type."""
    try:
        exact = np.array(values)
    except ValueError:
        return None
    if exact.dtype.kind not in "biuf":
        return None
    cast = exact.astype(column_type)
    return torch.from_numpy(cast if column_type.kind == "f" or np.array_equal(cast, exact) else exact)


def _collate(values: Sequence[Any], **_: object) -> object:
    column_types = [getattr(value, "column_type", None) for value in values]
    if all(column_type is not None for column_type in column_types):
        tensor = tensor_of(values, np.result_type(*set(column_types)))
        if tensor is not None:
            return tensor
    return default_collate([_as_plain(value) for value in values])


def _as_plain(value: object) -> object:
    plain_class = _PLAIN_CLASSES.get(type(value))
    return value if plain_class is None else plain_class(value)


for _kind in _PLAIN_CLASSES:
    register_collate(_kind, _collate)
