"""albumentations' transforms."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lit_prefetch._adapters.classes import is_instance


def is_transform(step: object) -> bool:
    return is_instance(step, "albumentations", "BaseCompose", "BasicTransform")


def apply(step: Any, image: object) -> Any:
    """A transform takes an array of H x W x C by keyword, and returns a dict."""
    return step(image=image)["image"]


def seed_function(transform: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform's own generator, if it has one."""
    method = getattr(type(transform), "set_random_seed", None)
    return partial(method, transform) if callable(method) else None
