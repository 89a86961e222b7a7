"""Turn a file that Pillow has opened into a deferred image, at the point where Pillow would decode it."""

from PIL import Image

from lit_prefetch._adapters.pillow_internals import is_decoded, mark_as_loaded, unread_jpeg
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import Header
from lit_prefetch.images._backends.triton.inputs import Jpeg
from lit_prefetch.images._cache.encoders import was_just_encoded
from lit_prefetch.images._cache.pictures import CachedFile, CachedPicture
from lit_prefetch.images._cache.pillow_loads import load_key, load_without_pixels
from lit_prefetch.images._context import Fetch, Operation, current
from lit_prefetch.images._fusing.deferred import LazyPixels, attach, lazy_of
from lit_prefetch.images._fusing.self_checks import kernel_for, may_defer
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import MAX_PIXELS

# On fewer pixels than this, Pillow is done before a call is recorded, or one into the kernel is.
FEWEST_PIXELS = 48 * 48


def _cannot_fail(fetch: Fetch, file: Encoded) -> bool:
    jpeg = None if fetch.gpu_steps is None else file.for_gpu
    if isinstance(jpeg, Jpeg):
        return (jpeg.header.height, jpeg.header.width) == file.size
    return cpu_backend().cannot_fail(file.data, file.size)


def _picture_of_jpeg(fetch: Fetch, image: Image.Image) -> Picture | None:
    """Put off the decode of an opened JPEG. Pillow would load it now, so it must be sure to decode without an error."""
    data = unread_jpeg(image)
    size = (image.height, image.width)
    if data is None or not may_defer(fetch, Operation.DECODE):
        return None
    encoded = Encoded(data, "the image", Header(*size, exif=b""))
    if not _cannot_fail(fetch, encoded):
        return None
    cache = current.cache
    if cache is None or was_just_encoded(len(data)):
        picture = Picture(encoded)
    else:
        picture = CachedPicture(cache, CachedFile(load_key(image, data), size, encoded))
    mark_as_loaded(image)
    fetch.stats.done[Operation.DECODE] += 1
    return picture


def lazy_of_file(fetch: Fetch, image: Image.Image) -> LazyPixels | None:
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


def lazy_of_rgb(fetch: Fetch, image: Image.Image) -> LazyPixels | None:
    """The lazy pixels of an RGB image that is deferred, or is a file that can be."""
    if image.mode != "RGB":
        return None
    return lazy_of(image) or lazy_of_file(fetch, image)


def has_pixels_for_kernel(fetch: Fetch, image: Image.Image, mode: str = "RGB") -> bool:
    """Whether ``pixels_of`` gives what Pillow would work on, with no error."""
    width, height = image.size
    if image.mode != mode or not 0 < height * width <= MAX_PIXELS:
        return False
    return lazy_of(image) is not None or is_decoded(image) or lazy_of_file(fetch, image) is not None


def is_worth_it(fetch: Fetch, image: Image.Image, mode: str = "RGB") -> bool:
    return image.height * image.width >= FEWEST_PIXELS and has_pixels_for_kernel(fetch, image, mode)
