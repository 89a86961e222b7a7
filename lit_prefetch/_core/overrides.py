"""Tell a subclass's override of our method from a member that only has the same name.

A release may add a method to a public class. A user's subclass may already use that name for something else, as in
``self.inputs = [...]`` or ``def load(self, index)``. Such a member stays the user's, and we call our own method.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Concatenate, ParamSpec, TypeVar

Owner = TypeVar("Owner")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.lru_cache(maxsize=256)
def _is_override(function: Callable[..., object], declared: Callable[..., object]) -> bool:
    """Whether ``function`` takes the arguments of ``declared``, and gives none of them another name."""
    expected = list(inspect.signature(declared).parameters)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*expected).arguments
    except TypeError:
        return False
    # Each value is the name that the parameter has in `declared`, or a tuple of those for `*args`.
    renamed = [name for name, value in bound.items() if value in expected[1:] and name.lstrip("_") not in ("", value)]
    if not renamed:
        return True
    warnings.warn(
        f"lit_prefetch does not call {function.__qualname__}, which has the name of {declared.__qualname__} but other "
        f"parameters. To override that method, use ({', '.join(expected)}). Otherwise rename yours.",
        stacklevel=2,
    )
    return False


def method_of(
    instance: Owner, declared: Callable[Concatenate[Owner, Arguments], Result]
) -> Callable[Arguments, Result]:
    """Return the nearest override of the method ``declared``, bound to ``instance``."""
    if getattr(type(instance), declared.__name__, None) is declared:
        return MethodType(declared, instance)
    for kind in type(instance).__mro__:
        member = vars(kind).get(declared.__name__)
        if member is declared or (inspect.isfunction(member) and _is_override(member, declared)):
            return MethodType(member, instance)
    return MethodType(declared, instance)
