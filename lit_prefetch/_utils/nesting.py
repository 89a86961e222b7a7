"""Walk a nested batch, keeping the type of every container."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, cast

import torch

from lit_prefetch._adapters import libraries

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def movable(value: object) -> bool:
    """Whether this is an object, other than a tensor, that knows how to move itself."""
    return has_method(value, "to")


def has_method(value: object, name: str) -> bool:
    """Whether the class of an object, other than a tensor, has this method. A ``__getattr__`` is not asked."""
    return not isinstance(value, torch.Tensor | type) and callable(getattr(type(value), name, None))


def map_leaves(
    function: Callable[[Any], Any], value: object, leaf: Callable[[Any], bool] | None = None, *, renew: bool = False
) -> Any:
    """Apply ``function`` to all but containers, strings and numbers. ``value`` is never modified.

    A container for which ``leaf`` holds is not entered. One whose items all stay is returned itself, unless
    ``renew`` is set.
    """
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor) or (leaf is not None and leaf(value)):
        return function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        old = [getattr(value, name) for name in names]
    elif isinstance(value, Mapping):
        names = list(value.keys())
        old = list(value.values())
    elif isinstance(value, list | tuple | deque | set | frozenset):
        names = []
        old = list(value)
    else:
        return function(value)
    new = [map_leaves(function, item, leaf, renew=renew) for item in old]
    if not renew and all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return rebuild(value, names, new)


def _has_items_as_attributes(value: dict[Any, Any]) -> bool:
    """``copy.copy`` would ask such a dict's ``__getattr__`` for hooks, or leave the old items as its attributes."""
    return hasattr(type(value), "__getattr__") or getattr(value, "__dict__", None) is value


def rebuild(original: Any, names: list[Any], items: list[Any]) -> Any:
    """Return a container of the same type with other items. ``names`` are its keys or fields, if it has any."""
    kind = type(original)
    if isinstance(original, dict) and _has_items_as_attributes(original):
        return kind(dict(zip(names, items, strict=True)))
    if isinstance(original, dict) or (isinstance(original, MutableMapping) and hasattr(kind, "__copy__")):
        clone = copy.copy(original)
        for name, item in zip(names, items, strict=True):
            clone[name] = item
        return clone
    if isinstance(original, Mapping):  # A shallow copy would share its storage with the original.
        return kind(dict(zip(names, items, strict=True)))
    if dataclasses.is_dataclass(original):
        record = copy.copy(original)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(record, name, item)
        return record
    if isinstance(original, list | deque):
        sequence = copy.copy(original)
        sequence.clear()
        sequence.extend(items)
        return sequence
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves(value: object, leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    is_list_of_tensors = type(value) is list and set(map(type, value)) == {torch.Tensor}
    if is_list_of_tensors and (leaf is None or not leaf(value)):  # The common case, without a walk.
        return list(cast(list[Any], value))
    found: list[Any] = []

    def note(item: object) -> Any:
        found.append(item)
        return item

    map_leaves(note, value, leaf)
    return found


def _dimensions(value: Any) -> int:
    return int(value.ndim) if hasattr(type(value), "ndim") and hasattr(type(value), "shape") else 0


def _is_zipped(batch: list[Any] | tuple[Any, ...]) -> bool:
    """Whether the batch looks like ``zip(*samples)``, with a sequence for each field and nothing stacked."""
    first = batch[0]
    if not all(isinstance(field, list | tuple) and len(field) == len(first) for field in batch):
        return False
    return bool(first) and (type(first) is tuple or _dimensions(first[0]) == 3)


def count_samples(batch: object) -> int:
    """Return the length of the first array in ``batch``, or 1 if it has none."""
    if isinstance(batch, (list, tuple, dict)) and batch:
        first = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
        if isinstance(first, torch.Tensor) and first.ndim:  # The common case, without a walk.
            return first.size(0)
        if not isinstance(batch, dict) and _is_zipped(batch):
            return len(first)
    graphs = libraries.graph_count(batch)
    if graphs is not None:
        return graphs
    for value in leaves(batch):
        if _dimensions(value):
            return int(value.size(0) if isinstance(value, torch.Tensor) else value.shape[0])
    return 1
