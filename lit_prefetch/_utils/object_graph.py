"""The one walk over a user's objects. It only looks, and runs none of their code."""

import functools
import gc
import math
import site
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch

# These never change, and hold no tensor.
CONSTANTS = (
    *(str, bytes, Number, type(None), Enum, PurePath, range, slice),
    *(np.number, np.bool_, np.datetime64, np.timedelta64, torch.dtype, torch.device),
)
_ENDS = (str, bytes, int, float, type(None), type, ModuleType)
_ARRAYS = (torch.Tensor, np.ndarray)
CONTAINERS = (list, tuple, dict)
_MAX_ITEMS = 64
MAX_OBJECTS = 2000
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), "<frozen")


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """As ``isinstance``, which would also ask a proxy for its ``__class__``."""
    return issubclass(type(value), kinds)


def is_users_code(file: str, namespace: dict[str, Any], home: str = "") -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    return package == home or not (package == "lit_prefetch" or file.startswith(_LIBRARY_FOLDERS))


def class_member(value: object, name: str) -> object:
    """Return what the value's class defines under this name, or ``None``."""
    return next((vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind)), None)


def own_attributes(value: object) -> dict[str, Any]:
    """As ``vars``, but without a call of ``__getattr__`` or of a property. It may be empty."""
    descriptor = class_member(value, "__dict__")
    if isinstance(descriptor, GetSetDescriptorType | MemberDescriptorType):
        with suppress(AttributeError, TypeError):
            return dict(descriptor.__get__(value))
    return {}


def _items_of(container: Any, with_data: bool) -> list[object]:
    """A long container holds data, for which its first item stands."""
    base: Any = next(kind for kind in CONTAINERS if is_a(container, kind))
    items = dict.values(container) if base is dict else base.__iter__(container)
    if base.__len__(container) <= _MAX_ITEMS:
        return list(items)
    return list(islice(items, 1)) if with_data else []


def closure_of(function: FunctionType) -> list[object]:
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not bound yet.
            found.append(cell.cell_contents)
    return found


def contents(value: Any, with_data: bool = False) -> list[object] | None:
    """Return what a container, a method, a partial or a function holds, and ``None`` for any other object."""
    if is_a(value, CONTAINERS):
        return _items_of(value, with_data)
    if is_a(value, MethodType):
        return [value.__self__, value.__func__]
    if is_a(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if not is_a(value, FunctionType):
        return None
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    found = [value.__defaults__, *named, *closure_of(value)]
    return [item for item in found if not is_a(item, FunctionType) or item.__module__ == value.__module__]


def _neighbours(value: object, with_data: bool) -> list[object]:
    held = contents(value, with_data)
    if held is not None:
        return held
    if is_a(value, _ARRAYS) or class_member(value, "__dict__") is None:
        return []
    methods = (class_member(value, name) for name in ("__getitem__", "__iter__", "__call__"))
    return [*own_attributes(value).values(), *(method for method in methods if is_a(method, FunctionType))]


def is_proxy(value: object) -> bool:
    """Whether even ``isinstance`` would run this object's code."""
    hooks = (class_member(value, name) for name in ("__class__", "__getattribute__"))
    return any(is_a(hook, (property, FunctionType)) for hook in hooks)


def walk(
    roots: Iterable[object],
    neighbours: Callable[[Any], Iterable[object]],
    skipped: tuple[type, ...],
    limit: float = MAX_OBJECTS,
) -> Iterator[object]:
    """Yield each object that ``roots`` lead to once, nearest first. Objects of the ``skipped`` classes are left out."""
    waiting = deque(roots)
    seen = dict[int, object]()  # It holds each object, so that no other gets its id.
    while waiting and len(seen) < limit:
        value = waiting.popleft()
        if id(value) not in seen and not is_a(value, skipped):
            seen[id(value)] = value
            yield value
            waiting.extend(neighbours(value))


def reachable(
    roots: Iterable[object], closed: Callable[[object], bool] = lambda _: False, *, with_data: bool = False
) -> Iterator[object]:
    """Yield the objects that ``roots`` lead to, nearest first. Checkpoints number generators in this order.

    The search goes through attributes, short containers, closures and the globals that functions name.
    An object for which ``closed`` holds is given, but not looked into. A proxy is looked into, but not given.
    ``with_data`` adds tensors, arrays and the first item of each long container.
    """

    def neighbours(value: object) -> list[object]:
        return [] if not is_proxy(value) and closed(value) else _neighbours(value, with_data)

    found = walk(roots, neighbours, _ENDS if with_data else (*_ENDS, *_ARRAYS))
    return (value for value in found if not is_proxy(value))


def _referents(value: Any) -> Iterable[object]:
    if is_a(value, torch.Tensor):
        return ()
    if is_a(value, FunctionType):  # Its globals lead to the whole program.
        return value.__closure__, value.__defaults__
    if is_a(value, np.ndarray) and value.dtype == object:
        return list(value.flat)
    return gc.get_referents(value)


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor with ordinary memory and strides."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def tensors_inside(batch: object) -> list[torch.Tensor]:
    """Return every tensor that the batch refers to, through objects of any class. It is slow for a large object."""
    found: Iterator[Any] = walk([batch], _referents, (type, ModuleType), math.inf)
    return [value for value in found if is_a(value, torch.Tensor)]
