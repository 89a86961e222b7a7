"""Deferred images: real Pillow images that know how to make their pixels, and have not yet done so.

Such an image lacks the attribute in which Pillow keeps pixels. Whatever reads that attribute finds
``PixelsOnDemand`` on the class, which makes them. From then on the image is like any other.
"""

import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_prefetch._adapters.pillow_internals import CORE, derived_without_pixels
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._augmentations import Step, apply_all, size_after
from lit_prefetch.images._cache.pictures import bytes_to_keep
from lit_prefetch.images._context import Fetch, current, entered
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


# Code that only passes a call on. The report names its caller.
_GO_BETWEENS = ("lit_prefetch.", "PIL.Image.", "torch.", "numpy.")
NEEDED_BY_A_CALL = "a call needed the pixels"


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back is not None and f"{frame.f_globals.get('__name__')}.".startswith(_GO_BETWEENS):
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})"


class Source:
    """A picture that views are cut from. A file is decoded in part for one view, and whole for several."""

    def __init__(self, picture: Picture, is_counted: bool = False, pixels: Pixels | None = None) -> None:
        """``pixels`` are all of the picture's, if those are at hand."""
        self.picture = picture
        self.pixels = pixels
        # Whether the counters of `decode="gpu"` already have it among the CPU's images.
        self.is_counted = is_counted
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
        if self.pixels is not None and view == whole_view(self.picture.size):
            return self.pixels
        fetch = current.fetch
        if fetch is None or self.picture.is_decoded:
            return self.use().cut([view])[0]
        # The kernel decodes and resizes in one call, so both count as decoding.
        began = time.perf_counter()
        size = 0 if self._was_used else bytes_to_keep([view], self.picture.size)
        (pixels,) = self.use().cut([view])
        fetch.stats.count_decode(time.perf_counter() - began, size)
        return pixels

    def count_forced(self, fetch: Fetch) -> None:
        if self._is_file and not self.is_counted:
            self.is_counted = True
            fetch.stats.cpu_images[NEEDED_BY_A_CALL] += 1
            fetch.stats.forcing_calls[_caller()] += 1


def run_steps(pixels: Pixels, steps: Sequence[Step]) -> Pixels:
    """Run recorded steps on the CPU. Inside a fetch, the wrappers give some of them to the kernel."""
    fetch = current.fetch
    with entered(None if fetch is None else replace(fetch, gpu_steps=None)):
        return pixels_of(apply_all(Image.fromarray(pixels), steps))


class Planned(NamedTuple):
    source: Source
    view: View
    # They follow the view. There are some only where calls are recorded for a GPU.
    steps: tuple[Step, ...] = ()


class LazyPixels:
    """How to make one image's pixels. Copies of the image share it, so nobody may change the pixels."""

    def __init__(self, planned: Planned, size: Size, pixels: Pixels | None = None) -> None:
        # The height and the width, after any steps.
        self.size = size
        # One attribute, so that another thread never sees pixels together with the wrong plan.
        self._state = (planned, pixels)
        self._extended = False

    @classmethod
    def of_picture(cls, picture: Picture) -> "LazyPixels":
        return cls(Planned(Source(picture), whole_view(picture.size)), picture.size)

    @classmethod
    def of_pixels(cls, pixels: Pixels, is_counted: bool = False) -> "LazyPixels":
        size = (pixels.shape[0], pixels.shape[1])
        source = Source(Picture(Decoded(pixels, 1, size)), is_counted, pixels)
        return cls(Planned(source, whole_view(size)), size, pixels)

    def planned(self) -> Planned:
        return self._state[0]

    def pixels(self) -> Pixels:
        (source, view, steps), pixels = self._state
        if pixels is None:
            fetch = current.fetch
            if fetch is not None and fetch.gpu_steps is not None:
                source.count_forced(fetch)
            pixels = source.cut(view)
            if steps:
                pixels = run_steps(pixels, steps)
            self._state = LazyPixels.of_pixels(pixels, source.is_counted)._state
        return pixels

    def start_of_next_view(self) -> Planned:
        """A resize that several images start from, as those of ``FiveCrop`` do, is run now and not for each."""
        if self._extended and resizes(self.planned().view):
            self.pixels()
        self._extended = True
        return self.planned()

    def then(self, step: Step) -> "LazyPixels":
        source, view, steps = self.planned()
        return LazyPixels(Planned(source, view, (*steps, step)), size_after(self.size, step))

    def whole_source(self) -> Source | None:
        """Return the source, if these are all its pixels as they are."""
        source, view, steps = self.planned()
        return source if not steps and view == whole_view(source.picture.size) else None


def lazy_of(image: Image.Image) -> LazyPixels | None:
    """``None`` unless the image is deferred. Closing an image, or giving it other pixels, ends that."""
    attributes = vars(image)
    return None if CORE in attributes else attributes.get(_LAZY)


def may_be_deferred(image: Image.Image) -> bool:
    """A quick test that all deferred images pass, and all opened files."""
    attributes = vars(image)
    return _LAZY in attributes or bool(attributes.get("tile"))


def undecoded_picture(image: Image.Image) -> Picture | None:
    """The picture behind a deferred RGB image that is all of it, so that a built-in crop can decode only its part."""
    lazy = lazy_of(image)
    if lazy is None or image.mode != "RGB" or "transparency" in image.info:
        return None
    source = lazy.whole_source()
    return None if source is None else source.use()


def attach(fetch: Fetch, image: Image.Image, lazy: LazyPixels) -> Image.Image:
    vars(image)[_LAZY] = lazy
    if fetch.deferred is not None:
        fetch.deferred.append(weakref.ref(image))
    return image


_WITHOUT_INFO = Image.new("RGB", (1, 1))


def derived(fetch: Fetch, source: Image.Image | None, lazy: LazyPixels, mode: str = "RGB") -> Image.Image:
    """The result of an operation. It has the ``info`` of ``source``, if there is one."""
    source = _WITHOUT_INFO if source is None else source
    return attach(fetch, derived_without_pixels(source, mode, lazy.size[::-1]), lazy)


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
        if image.mode == "L":  # A grey file, which is decoded into three equal channels.
            pixels = np.ascontiguousarray(pixels[..., 0])
        vars(image).setdefault(CORE, Image.frombytes(image.mode, lazy.size[::-1], pixels.data).im)
    vars(image).pop(_LAZY, None)


def end_fetch(fetch: Fetch) -> None:
    """Give pixels to every image that is still deferred, as the wrappers may go."""
    for reference in fetch.deferred or ():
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
