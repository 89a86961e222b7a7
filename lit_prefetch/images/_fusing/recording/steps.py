"""What the wrappers of Pillow's augmentations try first. Each adds a step to a deferred image, or gives ``None``.

Solarizing, posterizing, inverting and gamma come here as ``point``, and ``ImageEnhance`` as ``blend``.
"""

import functools
import operator
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._augmentations import Affine, Blend, Hue, LookUp, ResizePass, Step, Stretch, shift
from lit_prefetch.images._backends.self_check import pass_order
from lit_prefetch.images._backends.triton import jobs
from lit_prefetch.images._context import Fetch
from lit_prefetch.images._fusing.deferred import LazyPixels, Planned, derived, lazy_of, pixels_of
from lit_prefetch.images._fusing.opened_files import is_worth_it, lazy_of_rgb

# With no larger factor, every result fits an int32 before it is clipped.
MAX_FACTOR = 1e4
# Each step of the longest chain is a launch for the whole batch.
_MAX_STEPS = 32
# An image that is already decoded is copied at its first step. A larger one is likely to be resized later.
_MAX_COPIED_PIXELS = 512 * 512


@functools.lru_cache(maxsize=64, typed=True)
def _rgb_of_hashable(colour: Any, _kinds: object) -> bytes:
    return Image.new("RGB", (1, 1), colour).tobytes()


def rgb_of(colour: Any) -> bytes:
    """Return the pixel that Pillow fills with. It raises for a colour that Pillow refuses."""
    if colour is None:
        return bytes(3)
    return _rgb_of_hashable(colour, tuple(map(type, colour)) if type(colour) is tuple else None)


def _fits(size: tuple[int, int]) -> bool:
    return 0 < size[0] * size[1] <= jobs.MAX_PIXELS and max(size) <= jobs.MAX_SIDE


def _lazy_for_a_step(fetch: Fetch, image: Image.Image) -> LazyPixels | None:
    if not _fits(image.size) or "transparency" in image.info:
        return None
    lazy = lazy_of_rgb(fetch, image)
    if lazy is not None:
        return lazy if len(lazy.planned().steps) < _MAX_STEPS else None
    if image.width * image.height <= _MAX_COPIED_PIXELS and is_worth_it(fetch, image):
        return LazyPixels.of_pixels(pixels_of(image))
    return None


def _can_run(fetch: Fetch, step: Step) -> bool:
    if fetch.gpu_steps is None or step.kind not in fetch.gpu_steps:
        return False
    if type(step) is Affine:
        return _fits(step.size) and jobs.fits_fixed_point(step)
    return type(step) is not ResizePass or _fits(step.size)


def recorded(fetch: Fetch, image: Image.Image, *steps: Step, keeps_info: bool = True) -> Image.Image | None:
    """Return the image with more steps, if calls are recorded and the GPU can run these."""
    for step in steps:
        if not _can_run(fetch, step):
            return None
    lazy = _lazy_for_a_step(fetch, image)
    if lazy is None:
        return None
    fetch.stats.recorded_calls += 1
    return derived(fetch, image if keeps_info else None, functools.reduce(LazyPixels.then, steps, lazy))


def recorded_resize(fetch: Fetch, image: Image.Image, size: Size, interpolation: str) -> Image.Image | None:
    """For a resize that the image's view cannot take. The order of its two passes changes their rounding."""
    if fetch.gpu_steps is None:
        return None
    is_vertical_first = pass_order()(image.height, image.width, *size)
    halfway = (size[0], image.width) if is_vertical_first else (image.height, size[1])
    sizes = [size] if halfway in (size, (image.height, image.width)) else [halfway, size]
    return recorded(fetch, image, *(ResizePass(one, interpolation) for one in sizes))


def point(fetch: Fetch, image: Image.Image, lut: Any, mode: None = None) -> Image.Image | None:
    if mode is not None or type(lut) not in (list, tuple) or len(lut) != 3 * 256:
        return None
    try:
        table = bytes(lut)
    except (TypeError, ValueError):  # Pillow rounds and clips.
        table = np.array([operator.index(round(value)) for value in lut], np.int32).clip(0, 255).astype("B").tobytes()
    return recorded(fetch, image, LookUp(table))


def _is_made_from(first: Planned, second: Planned) -> bool:
    """Whether ``first`` is ``second`` with one more step."""
    if first.view != second.view or first.steps[:-1] != second.steps:
        return False
    if first.source is second.source:
        return True
    # Each call on a decoded image takes its own copy.
    one = first.source.pixels
    other = second.source.pixels
    return one is not None and other is not None and np.array_equal(one, other)


def blend(fetch: Fetch, im1: Image.Image, im2: Image.Image, alpha: float) -> Image.Image | None:
    """It is recorded if the first image was made from the second, as in all of ``ImageEnhance``."""
    first = lazy_of(im1) if im1.mode == "RGB" else None
    if first is None or not isinstance(alpha, int | float) or not abs(alpha) <= MAX_FACTOR:
        return None
    planned = first.planned()
    last = planned.steps[-1] if planned.steps else None
    second = _lazy_for_a_step(fetch, im2) if type(last) is Blend and last.factor == 0 else None
    if second is None or type(last) is not Blend or not _is_made_from(planned, second.planned()):
        return None
    fetch.stats.recorded_calls += 1
    return derived(fetch, im1, second.then(Blend(last.kind, float(alpha), last.kernel)))


def autocontrast(fetch: Fetch, image: Image.Image) -> Image.Image | None:
    return recorded(fetch, image, Stretch("autocontrast"))


def equalize(fetch: Fetch, image: Image.Image) -> Image.Image | None:
    return recorded(fetch, image, Stretch("equalize"))


@functools.cache
def _expand_keeps_info() -> bool:
    """It does since Pillow 13.1."""
    image = Image.new("L", (1, 1))
    image.info["key"] = 1
    return bool(ImageOps.expand(image, 1).info)


def expand(fetch: Fetch, image: Image.Image, border: Any = 0, fill: Any = 0) -> Image.Image | None:
    sides = border * (4 // len(border)) if type(border) is tuple and len(border) in (2, 4) else (border,) * 4
    left, top, right, bottom = map(operator.index, sides)
    if min(left, top, right, bottom) < 0 or fill is None:
        return None
    size = (top + image.height + bottom, left + image.width + right)
    return recorded(fetch, image, shift(size, -top, -left, rgb_of(fill)), keeps_info=_expand_keeps_info())


def adjust_hue(fetch: Fetch, img: Image.Image, hue_factor: float) -> Image.Image | None:
    if not isinstance(hue_factor, float) or not -0.5 <= hue_factor <= 0.5:
        return None
    return recorded(fetch, img, Hue(int(hue_factor * 255) % 256), keeps_info=False)


def to_grayscale(fetch: Fetch, img: Image.Image, num_output_channels: int) -> Image.Image | None:
    """With one channel it only calls ``convert``."""
    return recorded(fetch, img, Blend("colour"), keeps_info=False) if num_output_channels == 3 else None
