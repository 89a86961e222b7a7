"""What the wrapper of each ``Image`` method tries first. With ``None``, Pillow's own method runs.

Each function has the parameters of its method. It takes only arguments that Pillow is sure to accept,
so every error is still Pillow's own.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageFilter

from lit_prefetch._adapters.pillow_internals import is_decoded, is_own_filter_class, mark_as_loaded, unread_jpeg
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import Header
from lit_prefetch.images._cache.encoders import was_just_encoded
from lit_prefetch.images._cache.pictures import CachedFile, CachedPicture
from lit_prefetch.images._cache.pillow_loads import load_key, load_without_pixels
from lit_prefetch.images._context import Fetch, Operation, current
from lit_prefetch.images._fusing import deferred
from lit_prefetch.images._fusing.deferred import LazyPixels, attach, derived, lazy_of, pixels_of
from lit_prefetch.images._fusing.self_checks import kernel_for
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import FILTERS, MAX_PIXELS, View

# On fewer pixels than this, Pillow is done before a call into the kernel would be.
FEWEST_PIXELS = 48 * 48
# No number of a filter or a matrix may be larger, so that no sum overflows.
_LARGEST_NUMBER = 1e9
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


def _are_numbers(values: Any, length: int) -> bool:
    return _is_sequence(values, length) and all(
        isinstance(value, int | float) and abs(value) <= _LARGEST_NUMBER for value in values
    )


def _height_and_width(size: Any) -> tuple[int, int] | None:
    if not _is_sequence(size, 2):
        return None
    width, height = map(operator.index, size)
    return (height, width) if height > 0 and 0 < height * width <= MAX_PIXELS else None


def _picture_of_jpeg(fetch: Fetch, image: Image.Image) -> Picture | None:
    """Leave an opened JPEG to the kernel. Pillow would load it now, so it must be sure to decode without an error."""
    data = unread_jpeg(image)
    size = (image.height, image.width)
    if data is None or kernel_for(fetch, Operation.DECODE) is None:
        return None
    if not cpu_backend().cannot_fail(data, size):
        return None
    encoded = Encoded(data, "the image", Header(*size, exif=b""))
    cache = current.cache
    if cache is None or was_just_encoded(len(data)):
        picture = Picture(encoded)
    else:
        picture = CachedPicture(cache, CachedFile(load_key(image, data), size, encoded))
    mark_as_loaded(image)
    fetch.stats.done[Operation.DECODE] += 1
    return picture


def _lazy_of_file(fetch: Fetch, image: Image.Image) -> LazyPixels | None:
    """Defer an opened JPEG. With a cache, defer other files too, as what is cut from them decides what is stored."""
    if type(image) is Image.Image or image.height * image.width > MAX_PIXELS:
        return None
    picture = _picture_of_jpeg(fetch, image)
    if picture is None and current.cache is not None and kernel_for(fetch, Operation.RESIZE) is not None:
        picture = load_without_pixels(current.cache, image)
    if picture is None:
        return None
    lazy = LazyPixels.of_picture(picture)
    attach(fetch, image, lazy)
    return lazy


def _lazy_of_rgb(fetch: Fetch, image: Image.Image) -> LazyPixels | None:
    """The lazy pixels of an RGB image that is deferred, or is a file that can be."""
    if image.mode != "RGB":
        return None
    return lazy_of(image) or _lazy_of_file(fetch, image)


def has_pixels_for_kernel(fetch: Fetch, image: Image.Image, mode: str = "RGB") -> bool:
    """Whether ``pixels_of`` gives what Pillow would work on, with no error."""
    width, height = image.size
    if image.mode != mode or not 0 < height * width <= MAX_PIXELS:
        return False
    return lazy_of(image) is not None or is_decoded(image) or _lazy_of_file(fetch, image) is not None


def _extended(
    fetch: Fetch, image: Image.Image, lazy: LazyPixels, operation: Operation, step: Callable[[View], View | None]
) -> Image.Image | None:
    """A deferred image with one more step than ``lazy``. If its view cannot take the step, that view is cut first."""
    source, view = lazy.start_of_next_step()
    longer = step(view)
    if longer is None:
        lazy.pixels()
        return _extended(fetch, image, lazy, operation, step)
    fetch.stats.done[operation] += 1
    return derived(fetch, image, LazyPixels(source, longer))


def _computed(
    fetch: Fetch, image: Image.Image, operation: Operation, pixels: Pixels | None, mode: str = "RGB"
) -> Image.Image | None:
    """Return a result of the kernel as a deferred image, as the next step may be the kernel's too."""
    if pixels is None:
        return None
    fetch.stats.done[operation] += 1
    return derived(fetch, image, LazyPixels.of_pixels(pixels), mode)


def _is_worth_it(fetch: Fetch, image: Image.Image, mode: str = "RGB") -> bool:
    return image.height * image.width >= FEWEST_PIXELS and has_pixels_for_kernel(fetch, image, mode)


def convert(fetch: Fetch, image: Image.Image, mode: str | None = None) -> Image.Image | None:
    if "transparency" in image.info:
        return None
    if mode == "RGB" and image.mode in ("RGB", "L"):
        lazy = lazy_of(image) or _lazy_of_file(fetch, image)
        return None if lazy is None else derived(fetch, image, lazy)
    if mode == "HSV" and _is_worth_it(fetch, image):
        kernel = kernel_for(fetch, Operation.TO_HSV)
        if kernel is not None:
            return _computed(fetch, image, Operation.TO_HSV, kernel.to_hsv(pixels_of(image)), "HSV")
    if mode == "RGB" and _is_worth_it(fetch, image, "HSV"):
        kernel = kernel_for(fetch, Operation.FROM_HSV)
        if kernel is not None:
            return _computed(fetch, image, Operation.FROM_HSV, kernel.from_hsv(pixels_of(image)))
    return None


def copy(fetch: Fetch, image: Image.Image) -> Image.Image | None:
    lazy = _lazy_of_rgb(fetch, image)
    return None if lazy is None else derived(fetch, image, lazy)


def tobytes(fetch: Fetch, image: Image.Image) -> bytes | None:
    """Return the bytes of a deferred image. numpy also reads an image this way."""
    lazy = lazy_of(image) if image.mode == "RGB" else None
    return None if lazy is None else lazy.pixels().tobytes()


def crop(fetch: Fetch, image: Image.Image, box: Any) -> Image.Image | None:
    is_in_memory = type(image) is Image.Image and lazy_of(image) is None
    if is_in_memory or not _is_sequence(box, 4):
        return None
    left, top, right, bottom = map(int, map(round, box))  # numpy may round to a float.
    width, height = image.size
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        return None
    size = (bottom - top, right - left)
    if Image.MAX_IMAGE_PIXELS is not None and size[0] * size[1] > Image.MAX_IMAGE_PIXELS:
        return None
    lazy = _lazy_of_rgb(fetch, image)
    if lazy is None or kernel_for(fetch, Operation.CROP) is None:
        return None
    return _extended(fetch, image, lazy, Operation.CROP, lambda view: deferred.cropped(view, top, left, size))


def transpose(fetch: Fetch, image: Image.Image, method: Image.Transpose) -> Image.Image | None:
    flips = _FLIPS.get(method) if isinstance(method, int) else None
    if flips is None:
        return None
    lazy = _lazy_of_rgb(fetch, image)
    if lazy is None or kernel_for(fetch, Operation.FLIP) is None:
        return None
    return _extended(fetch, image, lazy, Operation.FLIP, lambda view: deferred.flipped(view, *flips))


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
    lazy = _lazy_of_rgb(fetch, image)
    if lazy is None and max(new[0] * new[1], image.height * image.width) < FEWEST_PIXELS:
        return None
    if not has_pixels_for_kernel(fetch, image) or kernel_for(fetch, Operation.RESIZE) is None:
        return None
    lazy = lazy or LazyPixels.of_pixels(pixels_of(image))
    interpolation = _INTERPOLATIONS[resample]
    return _extended(fetch, image, lazy, Operation.RESIZE, lambda view: deferred.resized(view, new, interpolation))


def filter(fetch: Fetch, image: Image.Image, filter: Any) -> Image.Image | None:
    if isinstance(filter, type) and is_own_filter_class(filter):
        filter = filter()
    is_pillows = is_own_filter_class(type(filter)) and "filter" not in vars(filter)
    if not is_pillows or not _is_worth_it(fetch, image):
        return None
    if type(filter) is ImageFilter.GaussianBlur:
        return _blur(fetch, image, filter.radius)
    if isinstance(filter, ImageFilter.BuiltinFilter) and type(filter).filter is ImageFilter.BuiltinFilter.filter:
        return _filter3(fetch, image, *filter.filterargs)
    return None


def _blur(fetch: Fetch, image: Image.Image, radius: Any) -> Image.Image | None:
    deviations = (radius, radius) if isinstance(radius, int | float) else radius
    if not _are_numbers(deviations, 2) or min(deviations) < 0:
        return None
    kernel = kernel_for(fetch, Operation.BLUR)
    if kernel is None:
        return None
    return _computed(fetch, image, Operation.BLUR, kernel.blur(pixels_of(image), deviations))


def _filter3(
    fetch: Fetch, image: Image.Image, size: object, divisor: float, offset: float, weights: Sequence[float]
) -> Image.Image | None:
    if _height_and_width(size) != (3, 3) or not _are_numbers(weights, 9) or not _are_numbers((divisor, offset), 2):
        return None
    kernel = kernel_for(fetch, Operation.FILTER)
    if kernel is None or abs(divisor) < 1 / _LARGEST_NUMBER:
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
    if new is None or not isinstance(method, int) or method != Image.Transform.AFFINE or not _are_numbers(data, 6):
        return None
    operation = _AFFINE_OPERATIONS.get(resample) if isinstance(resample, int) else None
    # The kernel copies the whole source first, which a small patch of it does not pay for.
    if operation is None or 8 * new[0] * new[1] < image.height * image.width:
        return None
    colour = Image.new("RGB", (1, 1), 0 if fillcolor is None else fillcolor).tobytes()
    kernel = kernel_for(fetch, operation) if _is_worth_it(fetch, image) else None
    if kernel is None:
        return None
    pixels = kernel.affine(pixels_of(image), new, data, operation is Operation.BICUBIC, colour)
    return _computed(fetch, image, operation, pixels)


METHODS: tuple[Callable[..., object], ...] = (convert, copy, tobytes, crop, transpose, resize, filter, transform)
