"""What the wrapper of each ``Image`` method tries first. With ``None``, Pillow's own method runs.

Each function has the parameters of its method. It takes only arguments that Pillow is sure to accept,
so every error is still Pillow's own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageFilter

from lit_prefetch._adapters.pillow_internals import is_own_filter_class, rounded_box
from lit_prefetch.images._augmentations import AFFINE_KINDS, Affine, Blend, Blur, Kernel, shift, transposition
from lit_prefetch.images._context import Fetch, Operation
from lit_prefetch.images._fusing import deferred, opened_files
from lit_prefetch.images._fusing.deferred import LazyPixels, Planned, derived, lazy_of, pixels_of
from lit_prefetch.images._fusing.opened_files import has_pixels_for_kernel, is_worth_it, lazy_of_file, lazy_of_rgb
from lit_prefetch.images._fusing.recording.steps import MAX_FACTOR, recorded, recorded_resize, rgb_of
from lit_prefetch.images._fusing.self_checks import kernel_for, may_defer
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import FILTERS, MAX_PIXELS, UPRIGHT, View, exif_orientation

# No number of a filter or a matrix may be larger, so that no sum overflows.
_LARGEST_NUMBER = 1e9
# The GPU's time for a blur grows with its radius.
_MAX_RECORDED_BLUR = 50
_INTERPOLATIONS = {number: name for name, number in FILTERS.items()}
_AFFINE_OPERATIONS = {Image.Resampling.BILINEAR: Operation.BILINEAR, Image.Resampling.BICUBIC: Operation.BICUBIC}
# Whether each mirrors left and right, and top and bottom.
_FLIPS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True),
    Image.Transpose.ROTATE_180: (True, True),
}


def _is_sequence(value: Any, length: int) -> bool:
    return type(value) in (tuple, list) and len(value) == length


def are_numbers(values: Any, length: int) -> bool:
    return _is_sequence(values, length) and all(
        isinstance(value, int | float) and abs(value) <= _LARGEST_NUMBER for value in values
    )


def _height_and_width(size: Any) -> tuple[int, int] | None:
    if not _is_sequence(size, 2):
        return None
    width, height = map(operator.index, size)
    return (height, width) if height > 0 and 0 < height * width <= MAX_PIXELS else None


def _extended(
    fetch: Fetch, image: Image.Image, lazy: LazyPixels, operation: Operation, extend: Callable[[View], View | None]
) -> Image.Image | None:
    """Return a deferred image with a longer view than ``lazy``, if that has no steps and its view can be extended."""
    source, view, steps = lazy.planned() if fetch.gpu_steps is not None else lazy.start_of_next_view()
    longer = None if steps else extend(view)
    if longer is None:
        return None
    fetch.stats.done[operation] += 1
    return derived(fetch, image, LazyPixels(Planned(source, longer), longer.size))


def _cut_and_extended(
    fetch: Fetch, image: Image.Image, lazy: LazyPixels, operation: Operation, extend: Callable[[View], View | None]
) -> Image.Image | None:
    """Make the pixels that ``lazy`` has so far, and begin a new view on them."""
    lazy.pixels()
    return _extended(fetch, image, lazy, operation, extend)


def _computed(
    fetch: Fetch, image: Image.Image, operation: Operation, pixels: Pixels | None, mode: str = "RGB"
) -> Image.Image | None:
    """Return a result of the kernel as a deferred image, as the next step may be the kernel's too."""
    if pixels is None:
        return None
    fetch.stats.done[operation] += 1
    return derived(fetch, image, LazyPixels.of_pixels(pixels), mode)


def convert(fetch: Fetch, image: Image.Image, mode: str | None = None) -> Image.Image | None:
    if "transparency" in image.info:
        return None
    if mode == "RGB" and image.mode in ("RGB", "L"):
        lazy = lazy_of(image) or lazy_of_file(fetch, image)
        return None if lazy is None else derived(fetch, image, lazy)
    if mode == "HSV" and is_worth_it(fetch, image):
        kernel = kernel_for(fetch, Operation.TO_HSV)
        if kernel is not None:
            return _computed(fetch, image, Operation.TO_HSV, kernel.to_hsv(pixels_of(image)), "HSV")
    if mode == "RGB" and is_worth_it(fetch, image, "HSV"):
        kernel = kernel_for(fetch, Operation.FROM_HSV)
        if kernel is not None:
            return _computed(fetch, image, Operation.FROM_HSV, kernel.from_hsv(pixels_of(image)))
    return None


def copy(fetch: Fetch, image: Image.Image) -> Image.Image | None:
    lazy = lazy_of_rgb(fetch, image)
    return None if lazy is None else derived(fetch, image, lazy)


def tobytes(fetch: Fetch, image: Image.Image) -> bytes | None:
    """Return the bytes of a deferred image. numpy also reads an image this way."""
    lazy = lazy_of(image) if image.mode == "RGB" else None
    return None if lazy is None else lazy.pixels().tobytes()


def crop(fetch: Fetch, image: Image.Image, box: Any) -> Image.Image | None:
    is_in_memory = type(image) is Image.Image and lazy_of(image) is None
    if is_in_memory or not _is_sequence(box, 4):
        return None
    left, top, right, bottom = rounded_box(image, box)
    size = (bottom - top, right - left)
    if min(size) < 1:
        return None
    width, height = image.size
    if left < 0 or top < 0 or right > width or bottom > height:
        return recorded(fetch, image, shift(size, top, left))
    lazy = lazy_of_rgb(fetch, image)
    if lazy is None or not may_defer(fetch, Operation.CROP):
        return None
    call = (fetch, image, lazy, Operation.CROP, lambda view: deferred.cropped(view, top, left, size))
    return _extended(*call) or recorded(fetch, image, shift(size, top, left)) or _cut_and_extended(*call)


def load(fetch: Fetch, image: Image.Image) -> bool:
    """For a call whose result is dropped. Return whether the image is loaded, but for its pixels."""
    return lazy_of_rgb(fetch, image) is not None


def _upright(image: Image.Image, lazy: LazyPixels, method: int) -> Picture | None:
    """If ``method`` turns a whole file upright, return that file as a picture which does so as it is cut.

    Any other turn may be random, and the cache would keep a picture for each.
    """
    exif = image.info.get("exif")
    orientation = exif_orientation(exif) if isinstance(exif, bytes) else 1
    source = lazy.whole_source() if UPRIGHT.get(orientation) == method else None
    return None if source is None else source.picture.turned(orientation)


def transpose(fetch: Fetch, image: Image.Image, method: Image.Transpose) -> Image.Image | None:
    lazy = lazy_of_rgb(fetch, image) if isinstance(method, int) and method in UPRIGHT.values() else None
    if lazy is None or not may_defer(fetch, Operation.FLIP):
        return None
    upright = _upright(image, lazy, method)
    if upright is not None:
        fetch.stats.done[Operation.FLIP] += 1
        return derived(fetch, image, LazyPixels.of_picture(upright))
    flips = _FLIPS.get(method)
    if flips is None:
        return recorded(fetch, image, transposition(lazy.size, method))
    call = (fetch, image, lazy, Operation.FLIP, lambda view: deferred.flipped(view, *flips))
    return _extended(*call) or recorded(fetch, image, transposition(lazy.size, method)) or _cut_and_extended(*call)


def resize(
    fetch: Fetch,
    image: Image.Image,
    size: object,
    resample: Image.Resampling | None = None,
    box: object = None,
    reducing_gap: float | None = None,
) -> Image.Image | None:
    resample = Image.Resampling.BICUBIC if resample is None else resample
    new = _height_and_width(size)
    if new is None or box is not None or reducing_gap is not None:
        return None
    if not isinstance(resample, int) or resample not in _INTERPOLATIONS or new == (image.height, image.width):
        return None
    lazy = lazy_of_rgb(fetch, image)
    if lazy is None and max(new[0] * new[1], image.height * image.width) < opened_files.FEWEST_PIXELS:
        return None
    if not has_pixels_for_kernel(fetch, image) or not may_defer(fetch, Operation.RESIZE):
        return None
    lazy = lazy or LazyPixels.of_pixels(pixels_of(image))
    interpolation = _INTERPOLATIONS[resample]
    call = (fetch, image, lazy, Operation.RESIZE, lambda view: deferred.resized(view, new, interpolation))
    return _extended(*call) or recorded_resize(fetch, image, new, interpolation) or _cut_and_extended(*call)


def filter(fetch: Fetch, image: Image.Image, filter: Any) -> Image.Image | None:
    if isinstance(filter, type) and is_own_filter_class(filter):
        filter = filter()
    is_pillows = is_own_filter_class(type(filter)) and "filter" not in vars(filter)
    if not is_pillows:
        return None
    if type(filter) is ImageFilter.GaussianBlur:
        return _blur(fetch, image, filter.radius)
    if isinstance(filter, ImageFilter.BuiltinFilter) and type(filter).filter is ImageFilter.BuiltinFilter.filter:
        return _filter3(fetch, image, *filter.filterargs)
    return None


def _blur(fetch: Fetch, image: Image.Image, radius: Any) -> Image.Image | None:
    deviations = (radius, radius) if isinstance(radius, int | float) else radius
    if not are_numbers(deviations, 2) or min(deviations) < 0:
        return None
    if min(deviations) > 0 and max(deviations) <= _MAX_RECORDED_BLUR:
        result = recorded(fetch, image, Blur(*map(float, deviations)))
        if result is not None:
            return result
    kernel = kernel_for(fetch, Operation.BLUR) if is_worth_it(fetch, image) else None
    if kernel is None:
        return None
    return _computed(fetch, image, Operation.BLUR, kernel.blur(pixels_of(image), deviations))


def _filter3(
    fetch: Fetch, image: Image.Image, size: object, divisor: float, offset: float, weights: Sequence[float]
) -> Image.Image | None:
    if _height_and_width(size) != (3, 3) or not are_numbers(weights, 9) or not are_numbers((divisor, offset), 2):
        return None
    if abs(divisor) < 1 / _LARGEST_NUMBER:
        return None
    if fetch.gpu_steps is not None and max(abs(offset), sum(map(abs, weights)) / abs(divisor)) <= MAX_FACTOR:
        result = recorded(fetch, image, Blend("filter", 0.0, Kernel(tuple(weights), divisor, offset)))
        if result is not None:
            return result
    kernel = kernel_for(fetch, Operation.FILTER) if is_worth_it(fetch, image) else None
    if kernel is None:
        return None
    return _computed(fetch, image, Operation.FILTER, kernel.filter3(pixels_of(image), weights, divisor, offset))


def transform(
    fetch: Fetch,
    image: Image.Image,
    size: object,
    method: object,
    data: Any,
    resample: Image.Resampling = Image.Resampling.NEAREST,
    fill: int = 1,
    fillcolor: float | tuple[float, ...] | str | None = None,
) -> Image.Image | None:
    """``rotate`` comes here too. Pillow itself ignores ``fill`` for an affine transform."""
    new = _height_and_width(size)
    if new is None or not isinstance(method, int) or method != Image.Transform.AFFINE or not are_numbers(data, 6):
        return None
    if not isinstance(resample, int) or resample not in AFFINE_KINDS:
        return None
    if fetch.gpu_steps is not None:
        result = recorded(fetch, image, Affine(new, tuple(map(float, data)), int(resample), rgb_of(fillcolor)))
        if result is not None:
            return result
    operation = _AFFINE_OPERATIONS.get(resample)
    # The kernel copies the whole source first, which a small patch of it does not pay for.
    if operation is None or 8 * new[0] * new[1] < image.height * image.width:
        return None
    colour = rgb_of(fillcolor)
    kernel = kernel_for(fetch, operation) if is_worth_it(fetch, image) else None
    if kernel is None:
        return None
    pixels = kernel.affine(pixels_of(image), new, data, operation is Operation.BICUBIC, colour)
    return _computed(fetch, image, operation, pixels)


METHODS: tuple[Callable[..., object], ...] = (convert, copy, tobytes, crop, transpose, resize, filter, transform)
