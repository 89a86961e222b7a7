"""The objects that some code can get at, as far as a short walk shows."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch

_ENDS = (str, bytes, int, float, type(None), type, ModuleType, torch.Tensor, np.ndarray)
_MOST_ITEMS = 64
_MOST_OBJECTS = 2000


def neighbours(value: object) -> list[object]:
    if isinstance(value, list | tuple | dict):  # A long one holds data.
        return [] if len(value) > _MOST_ITEMS else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        found = [value.__defaults__, *(value.__globals__.get(name) for name in value.__code__.co_names)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Not bound yet.
                found.append(cell.cell_contents)
        return [item for item in found if not isinstance(item, FunctionType) or item.__module__ == value.__module__]
    methods = (inspect.getattr_static(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__"))
    with suppress(TypeError):
        return [*vars(value).values(), *(method for method in methods if isinstance(method, FunctionType))]
    return []


def reachable(roots: Iterable[object], closed: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """Yield the objects that ``roots`` lead to, nearest first.

    The search goes through attributes, short containers, closures and the globals that functions name.
    An object for which ``closed`` holds is given, but not looked into.
    """
    waiting = deque(roots)
    seen = dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) not in seen and not isinstance(value, _ENDS):
            seen[id(value)] = value
            yield value
            waiting.extend(() if closed(value) else neighbours(value))
