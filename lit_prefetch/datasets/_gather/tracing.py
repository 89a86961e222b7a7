"""Find out whether a user's ``__getitem__`` does nothing but look up rows of arrays, and compute with them.

The method runs once on stand-ins, as do the functions that it calls. They get no real builtin, module or array. So they
can have no effect, and anything that the stand-ins do not know ends the trace.
"""

import dis
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lit_prefetch._utils.object_graph import own_attributes
from lit_prefetch.datasets._gather import columns

_CONSTANTS = (type(None), bool, int, float, str)
# A `try` would hide the end of the trace.
_TRY = {"PUSH_EXC_INFO", "SETUP_FINALLY"}
_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "STORE_ATTR", "DELETE_ATTR"}
_MISSING = object()


class Traced(NamedTuple):
    # See `columns_of`. Each column is an array, or is `Applied`.
    columns: Any


@lru_cache(maxsize=256)
def _can_be_traced(code: CodeType) -> bool:
    """Nested code and special names lead past the stand-ins."""
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    has_nested_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    has_special_name = any(name.startswith("__") for name in code.co_names)
    return operations.isdisjoint({*_TRY, *_EFFECTS, "YIELD_VALUE"}) and not has_nested_code and not has_special_name


class _Self:
    """Stands for the dataset."""

    def __init__(self, attribute: Callable[[str], object]) -> None:
        self.__attribute = attribute

    def __getattr__(self, name: str) -> object:
        return self.__attribute(name)

    def __bool__(self) -> bool:
        raise TypeError


class _Trace:
    """One run of a dataset's ``__getitem__`` on stand-ins, with all that its ``result`` depends on."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        # By id, so that `is` gives what it would.
        self._stand_ins: dict[int, object] = {id(dataset): _Self(self._attribute)}
        # How to read each thing that the result depends on, and what that gave.
        self._getters: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._attributes = list(own_attributes(dataset).values())
        self.result: Traced | None = None
        kind = self._read(type, dataset)
        has_hooks = kind.__getattribute__ is not object.__getattribute__ or hasattr(kind, "__getattr__")
        if not (has_hooks or hasattr(dataset, "__getitems__") or isinstance(dataset, IterableDataset)):
            with suppress(Exception):
                sample = self._call(self._class_member("__getitem__"), self._stand_in(dataset), columns.INDEX)
                self.result = Traced(columns.columns_of(sample))
        self._stand_ins.clear()  # They lead back here, and a cycle would keep the dataset alive.

    def still_holds(self) -> bool:
        now = [*vars(self._dataset).values(), *[get() for get in self._getters]]
        then = self._attributes + self._values
        return len(now) == len(then) and all(map(operator.is_, now, then))

    def _read(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._getters.append(partial(function, *arguments))
        self._values.append(function(*arguments))
        return self._values[-1]

    def _class_member(self, name: str) -> Any:
        members = (self._read(vars(kind).get, name, _MISSING) for kind in type(self._dataset).__mro__)
        return next((member for member in members if member is not _MISSING), _MISSING)

    def _attribute(self, name: str) -> object:
        member = self._class_member(name)
        own = own_attributes(self._dataset).get(name, _MISSING)
        if member is _MISSING:
            return self._stand_in(own)
        # A property would come before the dataset's own attribute. It has no stand-in, and so ends the trace here.
        inherited = self._stand_in(member.__func__ if type(member) is staticmethod else member)
        if own is not _MISSING:
            return self._stand_in(own)
        if type(member) is FunctionType:
            return partial(self._call, member, self._stand_in(self._dataset))
        return inherited

    def _stand_in(self, value: object) -> object:
        """Raise ``TypeError`` for a value that has none, such as ``_MISSING``."""
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = self._new_stand_in(value)
        return self._stand_ins[id(value)]

    def _new_stand_in(self, value: object) -> object:
        if value is torch or value is np:
            return SimpleNamespace(**(columns.TORCH if value is torch else columns.NUMPY))
        if type(value) is FunctionType:
            return partial(self._call, value)
        array = columns.array_stand_in(value)
        if array is None:
            raise TypeError
        return array

    def _call(self, function: FunctionType, /, *args: object, **kwargs: object) -> object:
        if type(function) is not FunctionType or not _can_be_traced(self._read(getattr, function, "__code__")):
            raise TypeError
        names: dict[str, Any] = {"__builtins__": {}}
        for name in function.__code__.co_names:
            value = self._read(function.__globals__.get, name, _MISSING)
            with suppress(KeyError, TypeError):  # The trace ends only if the code needs it.
                names[name] = columns.BUILTINS[name] if value is _MISSING else self._stand_in(value)
        defaults = tuple(map(self._stand_in, self._read(getattr, function, "__defaults__") or ()))
        held = (self._read(getattr, cell, "cell_contents", _MISSING) for cell in function.__closure__ or ())
        cells = tuple(CellType() if value is _MISSING else CellType(self._stand_in(value)) for value in held)
        return FunctionType(function.__code__, names, None, defaults, cells)(*args, **kwargs)


def trace(dataset: object) -> Traced | None:
    """Return ``None`` unless loading a sample is sure to draw nothing, and to change nothing."""
    return _Trace(dataset).result


class Tracer:
    """Traces a dataset again only once something that its code has read is another object."""

    def __init__(self) -> None:
        # By the dataset's id.
        self._known: dict[int, _Trace] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracer, ()

    def __call__(self, dataset: object) -> Traced | None:
        known = self._known.get(id(dataset))
        if known is None or not known.still_holds():
            known = self._known[id(dataset)] = _Trace(dataset)
        return known.result
