"""Traits, which a class declares about its own code; and attributes that are forwarded to a part of their object.

``THREAD_SAFE`` says that several threads may call an object at once. ``BUILT_IN`` is for this package's own classes,
which draw from the sample's generator alone, and change only when an attribute is set.
"""

import inspect
import operator
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")

THREAD_SAFE = "thread_safe"
BUILT_IN = "known_code"
TRAITS = (THREAD_SAFE, BUILT_IN)
_NOT_RUN_BY_LOADERS = {"__init__", "__repr__", "__str__", "__getstate__", "__setstate__", "__reduce__", "write_indexes"}


@cache
def _covered_methods(kind: type, trait: str) -> frozenset[str] | None:
    """The methods that a declaration covers; ``None`` if there is none, or a subclass replaces one of them."""
    replaced: set[str] = set()
    for base in kind.__mro__:
        if trait in vars(base):
            names = (name for name in dir(base) if inspect.isfunction(inspect.getattr_static(base, name, None)))
            methods = frozenset({*names, "__getitems__"} - _NOT_RUN_BY_LOADERS)
            return None if methods & replaced else methods
        replaced.update(vars(base))
    return None


def has_trait(thing: object, trait: str) -> bool:
    """Whether ``thing`` declares the trait. ``None`` has every trait.

    A declaration does not count if a subclass, or the instance, replaces one of the declaring class's methods.
    """
    if thing is None:
        return True
    kind: type = type(thing)
    methods = _covered_methods(kind, trait)
    return methods is not None and getattr(thing, trait) is True and methods.isdisjoint(getattr(thing, "__dict__", ()))


class TraitOf:
    """Gives a class a trait if all the attributes of these names have it. In a list, all items must."""

    def __init__(self, *parts: str) -> None:
        self._parts = parts

    def __set_name__(self, owner: type, name: str) -> None:
        self._trait = name

    def __get__(self, thing: object, owner: type | None = None) -> bool:
        for name in self._parts:
            # An attribute that is missing must not count as `None`, which has every trait.
            value = getattr(thing, name, self)
            parts = value if type(value) is list else [value]
            if not all(has_trait(part, self._trait) for part in parts):
                return False
        return True


class Forwarded(Generic[T]):
    """An attribute that is read from, and written to, the object at ``path``."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, thing: object, owner: type | None = None) -> T:
        value: T = self if thing is None else operator.attrgetter(f"{self._path}.{self._name}")(thing)  # type: ignore[assignment]
        return value

    def __set__(self, thing: object, value: T) -> None:
        setattr(operator.attrgetter(self._path)(thing), self._name, value)
