"""Call a user's transform: with each step of albumentations in its own way, and on a built-in dataset's pictures."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import libraries, torchvision_internals
from lit_prefetch._adapters.torch_internals import has_hooks
from lit_prefetch.images._context import Operation, current
from lit_prefetch.images._fusing.deferred import LazyPixels, derived
from lit_prefetch.images._fusing.self_checks import may_defer
from lit_prefetch.images._fusing.wrappers import in_a_fetch
from lit_prefetch.images.picture import Picture, takes_pictures


def steps_of(transform: Any) -> list[Any]:
    if torchvision_internals.transform_name(transform) != "Compose" or has_hooks(transform):
        return [transform]
    return [step for inner in transform.transforms for step in steps_of(inner)]


def apply(transform: Any, image: Image.Image) -> Any:
    """``transform(image)``, with each step of albumentations called in its own way."""
    steps = steps_of(transform)
    if not any(map(libraries.is_albumentations, steps)):
        return transform(image)
    value: Any = image
    for step in steps:
        value = (
            libraries.apply_albumentations(step, _as_array(value)) if libraries.is_albumentations(step) else step(value)
        )
    return value


def _as_array(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.permute(1, 2, 0).contiguous().numpy()
    return np.array(value) if isinstance(value, Image.Image) else value


def _as_pillow(picture: Picture) -> Image.Image:
    """Return the picture as a Pillow image, deferred if possible.

    A file that may be damaged is decoded now, so that its error does not come from within the transform.
    """
    fetch = current.fetch
    if fetch is None or not fetch.pillow_is_intact or not may_defer(fetch, Operation.RESIZE):
        return picture.pillow()
    if not picture.is_decoded and picture.cannot_fail():
        fetch.stats.done[Operation.DECODE] += 1
    else:
        picture.decode_once()
    return derived(fetch, None, LazyPixels.of_picture(picture))


def unless_turned_off() -> AbstractContextManager[object]:
    """Return the context in which built-in code fuses. It does so under any loader without ``fuse=False``."""
    return nullcontext() if current.turned_off else in_a_fetch()


def transformed(transform: Callable[..., Any], picture: Picture) -> Any:
    if takes_pictures(transform):
        return transform.from_picture(picture)
    with unless_turned_off():
        return apply(transform, _as_pillow(picture))
