"""Put in place what only recording needs, for the rest of a worker's life, and check it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from lit_prefetch._adapters import lazy_tensors, torch_internals, torchvision_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._adapters.pillow_internals import is_pillows_own
from lit_prefetch.images._augmentations import Blend
from lit_prefetch.images._context import current
from lit_prefetch.images._fusing import tensor_functions, wrappers
from lit_prefetch.images._fusing.deferred import lazy_of
from lit_prefetch.images._fusing.recording import crop_draws, self_check, steps, tensors

_Function = Callable[..., Any]


def _point_wrapper(original: _Function) -> _Function:
    recording = wrappers.pillow_wrapper(original, steps.point)

    @functools.wraps(original)
    def point(image: Image.Image, lut: Any, mode: str | None = None) -> Any:
        is_function = callable(lut) and not isinstance(lut, Image.ImagePointHandler)
        if is_function and image.mode == "RGB" and lazy_of(image) is not None:
            lut = [lut(value) for value in range(256)] * 3  # It may draw, so it runs now, and only once.
        return recording(image, lut, mode)

    return point


def _enhancer_wrapper(original: _Function, kind: str) -> _Function:
    def other_image(fetch: Any, image: Image.Image) -> Image.Image | None:
        return steps.recorded(fetch, image, Blend(kind), keeps_info=kind == "colour")

    recording = wrappers.pillow_wrapper(lambda _: None, other_image)

    @functools.wraps(original)
    def init(enhancer: Any, image: Image.Image) -> None:
        other = recording(image)
        if other is None:
            original(enhancer, image)
        else:
            enhancer.image = image
            enhancer.degenerate = other
            if kind == "colour":
                enhancer.intermediate_mode = "L"

    return init


def _pillow_patches() -> Iterator[Patch]:
    """A function that other code has replaced is left alone."""
    wrap: dict[tuple[object, str], _Function] = {
        (Image.Image, "point"): _point_wrapper,
        (ImageEnhance.Brightness, "__init__"): functools.partial(_enhancer_wrapper, kind="brightness"),
        (ImageEnhance.Contrast, "__init__"): functools.partial(_enhancer_wrapper, kind="contrast"),
        (ImageEnhance.Color, "__init__"): functools.partial(_enhancer_wrapper, kind="colour"),
    }
    for owner, attempt in (
        (Image, steps.blend),
        (ImageOps, steps.autocontrast),
        (ImageOps, steps.equalize),
        (ImageOps, steps.expand),
    ):
        wrap[owner, attempt.__name__] = functools.partial(wrappers.pillow_wrapper, attempt=attempt)
    for (holder, name), make_wrapper in wrap.items():
        if is_pillows_own(getattr(holder, name)):
            yield Patch(holder, name, make_wrapper(getattr(holder, name)))
    for function in (steps.adjust_hue, steps.to_grayscale):
        for place in torchvision_internals.pillow_places(function.__name__):
            yield Patch(place.owner, place.key, wrappers.pillow_wrapper(place.function, function))


def _collation_wrapper(original: _Function) -> _Function:
    @functools.wraps(original)
    def collate(values: Sequence[Any], **options: object) -> Any:
        lazy = None if current.fetch is None else tensors.stack(values, is_collation=True)
        return original(values, **options) if lazy is None else lazy

    return collate


def _crop_draw_patches() -> Iterator[Patch]:
    for place in torchvision_internals.crop_draw_places():
        wrapper = crop_draws.wrapper(place.function)
        if self_check.draws_alike(place.function, wrapper):
            yield Patch(place.owner, place.key, staticmethod(wrapper))


def _patches() -> list[Patch]:
    return [
        *_pillow_patches(),
        *_crop_draw_patches(),
        *wrappers.torchvision_patches(tensors.FUNCTIONS.keys() - tensor_functions.FUNCTIONS.keys()),
        *lazy_tensors.patches(tensors.erase, tensors.may_stay_lazy),
        *torch_internals.tensor_collation_patches(_collation_wrapper),
    ]


patches = SharedPatches(_patches)


@functools.cache
def obstacle() -> str | None:
    """Start recording in this worker process, or return why it cannot be."""
    missing = lazy_tensors.missing_parts()
    if missing:
        return f"torch {torch.__version__} has no {', '.join(missing)}"
    if not torch_internals.collates_as_stock():
        return "other code has replaced torch's collation of tensors"
    patches.acquire()
    failure = self_check.failure()
    if failure is not None:
        patches.release()
        return failure
    # A worker now allocates only files. glibc would return their memory to the system after each batch, and take it
    # again page by page. Once it has freed a block of up to 32 MiB, it keeps twice that much.
    np.empty(31 << 20, np.uint8)
    return None
