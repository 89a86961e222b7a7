"""Deferred images: real Pillow images that know how to make their pixels, and have not yet done so.

Such an image lacks the attribute in which Pillow keeps pixels. Whatever reads that attribute finds
``PixelsOnDemand`` on the class, which makes them. From then on the image is like any other.
"""

import time
import weakref

import numpy as np
from PIL import Image

from lit_prefetch._adapters.pillow_internals import CORE, derived_without_pixels
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._cache.pictures import bytes_to_keep
from lit_prefetch.images._context import Fetch, current
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images.decode import Decoded
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import View, whole_view


def resizes(view: View) -> bool:
    return view.scaled != (view.height, view.width)


def cropped(view: View, top: int, left: int, size: Size) -> View:
    """Return the view with a crop after it. The box must lie within the view's result."""
    height, width = size
    if view.upside_down and not view.flips_first:
        top = view.size[0] - top - height
    if view.flip and not view.flips_first:
        left = view.size[1] - left - width
    if resizes(view):
        row, column = view.window
        return view._replace(size=size, corner=(row + top, column + left))
    return view._replace(top=view.top + top, left=view.left + left, height=height, width=width, scaled=size, size=size)


def resized(view: View, size: Size, interpolation: str) -> View | None:
    """``size`` must differ from the view's."""
    if resizes(view):
        return None
    # Rounding is not symmetric, so a flip and a resize must keep their order.
    flips_first = view.flip or view.upside_down
    return view._replace(scaled=size, size=size, interpolation=interpolation, flips_first=flips_first)


def flipped(view: View, mirror: bool, upside_down: bool) -> View | None:
    if view.flips_first:
        return None
    return view._replace(flip=view.flip != mirror, upside_down=view.upside_down != upside_down)


_LAZY = "_lit_prefetch_lazy_pixels"


class Source:
    """A picture that views are cut from. A file is decoded in part for one view, and whole for several."""

    def __init__(self, picture: Picture) -> None:
        self.picture = picture
        self._is_file = not picture.is_decoded
        self._was_used = False

    def use(self) -> Picture:
        """The picture, to cut one view from."""
        if self._is_file:
            # Whether a second view will follow the first is not known yet, so expect what the latest file had.
            if self._was_used or current.several_views:
                self.picture.decode_once()
            current.several_views = self._was_used
            self._was_used = True
        return self.picture

    def cut(self, view: View) -> Pixels:
        fetch = current.fetch
        if fetch is None or self.picture.is_decoded:
            return self.use().cut([view])[0]
        # The kernel decodes and resizes in one call, so both count as decoding.
        began = time.perf_counter()
        size = 0 if self._was_used else bytes_to_keep([view], self.picture.size)
        (pixels,) = self.use().cut([view])
        fetch.stats.count_decode(time.perf_counter() - began, size)
        return pixels


class LazyPixels:
    """How to make one image's pixels. Copies of the image share it, so nobody may change the pixels."""

    def __init__(self, source: Source, view: View, pixels: Pixels | None = None) -> None:
        # One attribute, so that another thread never sees a source together with the wrong view.
        self._state = (source, view, pixels)
        self._extended = False

    @classmethod
    def of_picture(cls, picture: Picture) -> "LazyPixels":
        return cls(Source(picture), whole_view(picture.size))

    @classmethod
    def of_pixels(cls, pixels: Pixels) -> "LazyPixels":
        size = (pixels.shape[0], pixels.shape[1])
        return cls(Source(Picture(Decoded(pixels, 1, size))), whole_view(size), pixels)

    def pixels(self) -> Pixels:
        source, view, pixels = self._state
        if pixels is None:
            pixels = source.cut(view)
            self._state = LazyPixels.of_pixels(pixels)._state
        return pixels

    def start_of_next_step(self) -> tuple[Source, View]:
        """A resize that several images start from, as those of ``FiveCrop`` do, is run now and not for each."""
        if self._extended and resizes(self._state[1]):
            self.pixels()
        self._extended = True
        return self._state[:2]

    def whole_picture(self) -> Picture | None:
        source, view, _ = self._state
        return source.use() if view == whole_view(source.picture.size) else None

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, as Pillow orders them."""
        height, width = self._state[1].size
        return width, height


def lazy_of(image: Image.Image) -> LazyPixels | None:
    """``None`` unless the image is deferred. Closing an image, or giving it other pixels, ends that."""
    attributes = vars(image)
    return None if CORE in attributes else attributes.get(_LAZY)


def undecoded_picture(image: Image.Image) -> Picture | None:
    """The picture behind a deferred RGB image that is all of it, so that a built-in crop can decode only its part."""
    lazy = lazy_of(image)
    if lazy is None or image.mode != "RGB" or "transparency" in image.info:
        return None
    return lazy.whole_picture()


def attach(fetch: Fetch, image: Image.Image, lazy: LazyPixels) -> Image.Image:
    vars(image)[_LAZY] = lazy
    fetch.deferred.append(weakref.ref(image))
    return image


def derived(fetch: Fetch, source: Image.Image, lazy: LazyPixels, mode: str = "RGB") -> Image.Image:
    """The result of an operation on ``source``."""
    return attach(fetch, derived_without_pixels(source, mode, lazy.size), lazy)


def pixels_of(image: Image.Image) -> Pixels:
    """The H x W x 3 bytes of an image of three channels, deferred or not."""
    lazy = lazy_of(image)
    if lazy is not None:
        return lazy.pixels()
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)


def give_pixels(image: Image.Image) -> None:
    """Make an ordinary image of a deferred one. Any other is left as it is."""
    lazy = lazy_of(image)
    if lazy is not None:
        pixels = lazy.pixels()
        if image.mode == "L":  # A grey file, which the kernel decodes into three equal channels.
            pixels = np.ascontiguousarray(pixels[..., 0])
        vars(image).setdefault(CORE, Image.frombytes(image.mode, lazy.size, pixels.data).im)
    vars(image).pop(_LAZY, None)


def end_fetch(fetch: Fetch) -> None:
    """Give pixels to every image that is still deferred, as none may outlive its fetch."""
    for reference in fetch.deferred:
        image = reference()
        if image is not None:
            give_pixels(image)


class PixelsOnDemand:
    """Makes a deferred image's pixels when they are first read.

    It has no ``__set__``, so Python uses it only for an image that lacks the attribute.
    """

    def __get__(self, image: Image.Image | None, owner: type) -> object:
        if image is None:
            return self
        give_pixels(image)
        if CORE not in vars(image):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {CORE!r}")
        return vars(image)[CORE]
