"""What a user's code uses: the objects that its functions name, found without running any of it.

It errs towards finding too much. A finding only ever makes us load on the training thread, as stock code does.
"""

import dis
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils.object_graph import (
    CONSTANTS,
    CONTAINERS,
    MAX_OBJECTS,
    closure_of,
    contents,
    is_a,
    is_users_code,
    own_attributes,
    walk,
)

_BUILT_IN_MEMBERS = (GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_WITHOUT_CODE = (torch.Tensor, np.ndarray)


@dataclass
class Use:
    # By id.
    objects: dict[int, object] = field(default_factory=dict)
    # The attributes and globals that the code names.
    names: set[str] = field(default_factory=set)
    # The globals and the variables of enclosing functions that it reads, and those that it assigns.
    variables: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    # The attributes of classes and of the user's modules that it may assign.
    assigned_attributes: set[str] = field(default_factory=set)
    # The modules that it names, such as `numpy.random`.
    modules: set[str] = field(default_factory=set)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=1024)
def _named_operations(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Return each instruction that has a name, with that name. Every pass reads the same code again."""
    instructions = dis.get_instructions(code)
    return tuple((each.opname, each.argval) for each in instructions if isinstance(each.argval, str))


def _slot_or_member(value: object, member: Any) -> object:
    """Return the function behind a method or a property, or the value in a slot."""
    if is_a(member, (staticmethod, classmethod)):
        return member.__func__
    if is_a(member, property):
        return member.fget
    if is_a(member, cached_property):
        return member.func
    if is_a(member, MemberDescriptorType):
        try:
            return member.__get__(value)
        except (AttributeError, TypeError):
            return None
    return None if is_a(member, _BUILT_IN_MEMBERS) else member


def _attributes(value: object) -> dict[str, Any]:
    attributes = own_attributes(value)
    if is_a(value, torch.nn.Module):  # It keeps its parts, weights and buffers in dicts.
        for held in list(attributes.values()):
            if type(held) is dict:
                attributes = {**held, **attributes}
    return attributes


class _Search:
    def __init__(self, home: str, closed: Callable[[object], bool], enters_libraries: bool) -> None:
        self.use = Use()
        self._home = home
        self._closed = closed
        self._enters_libraries = enters_libraries
        # For each object that has attributes, the names that were looked up on it.
        self._owners: list[tuple[object, set[str]]] = []
        # The attributes that the code assigns, on whichever object.
        self._stored: set[str] = set()
        # What containers hold comes last, so that data does not use up the search before the code is read.
        self._items: list[object] = []

    def run(self, roots: Iterable[object]) -> None:
        waiting = list(roots)
        while waiting and len(self.use.objects) < MAX_OBJECTS:
            for _ in walk(waiting, self._neighbours, CONSTANTS, math.inf):
                pass
            # The code that was just read may name more attributes of the objects that were found before.
            waiting = [found for owner, tried in self._owners for found in self._look_up(owner, tried)]
            if not waiting:
                waiting, self._items = self._items, []

    def _neighbours(self, value: object) -> list[object]:
        if id(value) in self.use.objects or len(self.use.objects) >= MAX_OBJECTS:
            return []
        self.use.objects[id(value)] = value
        if is_a(value, CONTAINERS):
            self._items += self._enter(value)
            return []
        return self._enter(value)

    def assigned_attributes(self) -> set[str]:
        namespaces = (own_attributes(owner) for owner, _ in self._owners if is_a(owner, (type, ModuleType)))
        return {name for namespace in namespaces for name in self._stored & namespace.keys()}

    def _is_users(self, file: str, namespace: dict[str, Any]) -> bool:
        return is_users_code(file, namespace, self._home)

    def _is_users_function(self, function: FunctionType) -> bool:
        return self._is_users(function.__code__.co_filename, function.__globals__)

    def _is_users_module(self, module: ModuleType) -> bool:
        namespace = own_attributes(module)
        return is_a(namespace.get("__file__"), str) and self._is_users(namespace["__file__"], namespace)

    def _enter(self, value: Any) -> list[object]:
        if is_a(value, _WITHOUT_CODE) or self._closed(value):
            return []
        if is_a(value, ModuleType) and not self._is_users_module(value):
            return []
        if is_a(value, FunctionType):
            if not self._is_users_function(value):
                return [own_attributes(value).get("__wrapped__")]  # A library's decorator may hold a user's function.
            return [*self._read(value.__code__, value.__globals__), value.__defaults__, *closure_of(value)]
        if is_a(value, GeneratorType):
            frame = value.gi_frame
            if frame is None or not self._is_users(frame.f_code.co_filename, frame.f_globals):
                return []
            return [*self._read(frame.f_code, frame.f_globals), *frame.f_locals.values()]
        if is_a(value, BuiltinMethodType):
            return [value.__self__]
        self._owners.append((value, set()))
        return contents(value) or []

    def _read(self, outer: CodeType, namespace: dict[str, Any]) -> list[object]:
        """Note what a function names, and return the globals that it reads."""
        codes = list(_with_nested(outer))
        names = {name for code in codes for name in code.co_names}
        if names & {"getattr", "setattr"}:
            strings = {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
            if "setattr" in names:
                self._stored.update(strings)
            names |= strings
        self.use.names.update(names)
        self.use.variables.update(outer.co_freevars)
        found = []
        for operation, name in (pair for code in codes for pair in _named_operations(code)):
            if operation == "LOAD_GLOBAL":
                self.use.variables.add(name)
                found.append(namespace.get(name))
            elif operation == "IMPORT_NAME":
                self.use.modules.add(name)
            elif operation == "STORE_ATTR":
                self._stored.add(name)
            elif operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in outer.co_freevars):
                self.use.assigned.add(name)
        for module in [value for value in found if type(value) is ModuleType]:
            inner = (vars(module).get(name) for name in names)
            self.use.modules.update(value.__name__ for value in (module, *inner) if type(value) is ModuleType)
        return found

    def _look_up(self, owner: Any, tried: set[str]) -> list[object]:
        names = self.use.names - tried
        if not names:
            return []
        tried |= names
        attributes = _attributes(owner)
        found = [attributes[name] for name in sorted(names & attributes.keys())]
        if is_a(owner, ModuleType):
            return found
        kinds = owner.__mro__ if is_a(owner, type) else type(owner).__mro__
        for kind in kinds:
            found += [_slot_or_member(owner, vars(kind)[name]) for name in sorted(names & vars(kind).keys())]
        functions = [value for value in found if type(value) is FunctionType]
        if self._enters_libraries and not all(map(self._is_users_function, functions)):
            found += attributes.values()  # We do not read a library's code, so it may use any of these.
        return found


def use_of(
    roots: Iterable[object],
    methods: Iterable[str],
    closed: Callable[[object], bool],
    *,
    enters_libraries: bool = False,
    home: str = "",
) -> Use:
    """Follow these methods of the roots, through all that the user's own functions name.

    Args:
        closed: An object for which it holds is found, but not looked into.
        enters_libraries: Whether an object whose library's code runs is taken to use all its attributes.
        home: A package that is the user's own, even if it is installed beside the libraries.
    """
    search = _Search(home, closed, enters_libraries)
    search.use.names.update(methods)
    search.run(roots)
    search.use.assigned_attributes = search.assigned_attributes()
    return search.use


_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


def use_of_loader(code: Iterable[object], home: str = "") -> Use:
    """A ``DataLoader`` is not entered, as its dataset may run in other processes."""

    def closed(value: object) -> bool:
        return is_a(value, data.DataLoader) or lightning_internals.is_trainer(value)

    return use_of(code, _METHODS, closed, enters_libraries=True, home=home)


def names_global_generators(use: Use) -> bool:
    """Those of numpy and ``random``, that is. A draw from torch's can be caught as it happens."""
    return bool(use.modules & {"random", "numpy.random"})
