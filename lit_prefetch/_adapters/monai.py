"""MONAI's transforms."""

from collections.abc import Callable
from functools import partial


def seed_function(transform: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform's own generator, if it has one."""
    method = getattr(type(transform), "set_random_state", None)
    return partial(method, transform) if callable(method) else None
