"""Pictures in the cache: a file's whole decode, or the result of resizing all of it."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._cache.cache import ImageCache, content_key, derived_key
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images.decode import Decoded, Encoded
from lit_prefetch.images.picture import Picture
from lit_prefetch.images.view import View, check_view

# Before the pixels: their height and width, their orientation, and the full upright size.
_HEADER = struct.Struct("5q")
_HEADER_WORDS = np.arange(5)
_SHRINK_NAMES = {shrink: b"decoded at 1/%d" % shrink for shrink in (1, 2, 4, 8)}

# An image, by how much it is or is to be reduced, and the views of it that give the pixels asked for.
Found = tuple[Encoded | Decoded, int, Sequence[View]]


class _Resize(NamedTuple):
    scaled: Size
    interpolation: str
    # How much of the result is kept, around its centre.
    size: Size


def _whole_resize(views: Sequence[View], size: Size, shrink: int) -> _Resize | None:
    """Return the resize that the only view starts with, if it is of the whole image and leaves fewer pixels.

    A crop of its centre is taken to be fixed too. Any other crop may be random.
    """
    if len(views) != 1:
        return None
    (view,) = views
    height, width = size
    if view.height != height or view.width != width or view.flips_first:
        return None
    scaled_height, scaled_width = view.scaled
    if scaled_height * scaled_width * shrink**2 >= height * width:
        return None
    scaled = (int(scaled_height), int(scaled_width))
    is_central = view.corner is None or view.corner == view._replace(corner=None).window
    kept_height, kept_width = view.size if is_central else scaled
    return _Resize(scaled, view.interpolation, (int(kept_height), int(kept_width)))


def bytes_to_keep(views: Sequence[View], size: Size, shrink: int = 1) -> int:
    """Return the memory that the cache takes for an image that these views are cut from."""
    resize = _whole_resize(views, size, shrink)
    if resize is None:
        return 3 * size[0] * size[1] // shrink**2
    return 3 * resize.size[0] * resize.size[1]


def _after_resize(view: View, resized: Decoded) -> Found:
    """Return what is left to do of a view, once its resize is done."""
    corner = (0, 0) if resized.size == view.size else view.window
    return resized, 1, [View(*corner, *view.size, view.size, view.size, view.flip, upside_down=view.upside_down)]


def _get(cache: ImageCache, key: bytes, shrink: int) -> Decoded | None:
    value = cache.table.get(key)
    if value is None:
        return None
    height, width, orientation, full_height, full_width = _HEADER.unpack_from(value)
    pixels = np.ndarray((height, width, 3), np.uint8, value, _HEADER.size)
    return Decoded(pixels, orientation, (full_height, full_width), shrink)


def _put(cache: ImageCache, key: bytes, image: Decoded) -> bool:
    header = _HEADER.pack(*image.pixels.shape[:2], image.orientation, *image.size)
    return cache.put(key, header, image.pixels.data)


def get_decoded(cache: ImageCache, key: bytes, shrink: int = 1) -> Decoded | None:
    """Return the whole decode of the file that has this key. Its pixels are read-only."""
    return _get(cache, content_key(key + _SHRINK_NAMES[shrink]), shrink)


class Located(NamedTuple):
    """The whole decodes of N files. A file that the cache lacks has an orientation of 0."""

    # The addresses hold for as long as this is referred to.
    memory: NDArray[np.int64]
    address: NDArray[np.int64]
    orientation: NDArray[np.int64]
    # Each is N x (height, width).
    size: NDArray[np.int64]
    full_size: NDArray[np.int64]


def locate_decoded(cache: ImageCache, keys: Sequence[bytes], shrinks: Sequence[int]) -> Located:
    """Do what ``get_decoded`` does, for many files."""
    entry_keys = [content_key(key + _SHRINK_NAMES[shrink]) for key, shrink in zip(keys, shrinks, strict=True)]
    memory, found = cache.table.locate(entry_keys)
    words = np.frombuffer(memory, np.int64, len(memory) // 8)
    starts = np.array(found)[:, None]
    headers = np.where(starts, words[starts // 8 + _HEADER_WORDS], 0) if len(words) else starts * _HEADER_WORDS
    addresses = starts[:, 0] + (words.ctypes.data + _HEADER.size)
    return Located(words, addresses, headers[:, 2], headers[:, :2], headers[:, 3:])


def put_decoded(cache: ImageCache, key: bytes, image: Decoded) -> bool:
    return _put(cache, content_key(key + _SHRINK_NAMES[image.shrink]), image)


def find(cache: ImageCache, key: bytes, size: Size, shrink: int, views: Sequence[View]) -> Found | None:
    """Return what the cache has of a file, if these views can be cut from it."""
    resize = _whole_resize(views, size, shrink)
    if resize is not None:
        for size_kept in (resize.size, resize.scaled):
            resized = _get(cache, derived_key(key, shrink, resize.scaled, resize.interpolation, size_kept), 1)
            if resized is not None:
                return _after_resize(views[0], resized)
    decoded = get_decoded(cache, key, shrink)
    return None if decoded is None else (decoded, shrink, views)


def keep(
    cache: ImageCache, key: bytes, image: Encoded | Decoded, shrink: int, views: Sequence[View]
) -> tuple[Found, bool]:
    """Store as little of a file as serves these views. Return what to cut them from, and whether it was stored.

    What is wanted of a file for a second time may be random. For another crop of the same resize, all of that resize
    is stored. For another resize, the whole decode is.
    """
    resize = _whole_resize(views, image.size, shrink)
    if resize is not None:
        first_resize_key = derived_key(key, shrink, "first resize")
        first_resize = cache.table.get(first_resize_key)
        this_resize = derived_key(b"", resize.scaled, resize.interpolation)
        if first_resize is None or first_resize == this_resize:
            if first_resize is not None:
                resize = resize._replace(size=resize.scaled)
            if not cache.table.has_room(3 * resize.size[0] * resize.size[1]):
                return (image, shrink, views), False
            whole = View(0, 0, *image.size, resize.scaled, resize.size, False, resize.interpolation)
            (pixels,) = Picture(image, shrink).cut([whole])
            resized = Decoded(pixels, 1, resize.size)
            is_stored = _put(cache, derived_key(key, shrink, *resize), resized)
            if is_stored:
                cache.put(first_resize_key, this_resize)
            return _after_resize(views[0], resized), is_stored
    if not cache.table.has_room(bytes_to_keep((), image.size, shrink)):
        return (image, shrink, views), False
    decoded = image.decode(shrink) if isinstance(image, Encoded) else image
    return (decoded, shrink, views), put_decoded(cache, key, decoded)


class CachedFile:
    """An image file as the cache knows it. Without a ``source``, a subclass reads it when it is needed."""

    source: Encoded | Decoded | None = None

    def __init__(self, key: bytes, size: Size, source: Encoded | Decoded | None) -> None:
        self.key = key
        self.size = size
        self.source = source

    def read(self) -> Encoded | Decoded:
        """Return the file or its pixels. This may correct ``key``."""
        assert self.source is not None
        return self.source

    def record_kept(self) -> None:
        """The cache has pixels of this file."""


class CachedPicture(Picture):
    """A picture that is looked up once its views are known, and is read and decoded only if the cache lacks them."""

    def __init__(self, cache: ImageCache, file: CachedFile, shrink: int = 1) -> None:
        self.size = file.size
        self._cache = cache
        self._file = file
        self._shrink = shrink
        # The whole decode, once several views are expected.
        self._decoded: Decoded | None = None

    def _found(self, views: Sequence[View]) -> Found:
        file = self._file
        found = find(self._cache, file.key, self.size, self._shrink, views)
        is_kept = True
        if found is None:
            self._cache.table.count(misses=1)
            source = file.read()
            found, is_kept = keep(self._cache, file.key, source, self._shrink, views)
        else:
            self._cache.table.count(hits=1)
        if is_kept:
            file.record_kept()
        return found

    def cut(self, views: Sequence[View]) -> list[Pixels]:
        if self._decoded is not None:
            return Picture(self._decoded, self._shrink).cut(views)
        for view in views:
            check_view(view, self.size)
        image, shrink, views = self._found(views)
        return Picture(image, shrink).cut(views)

    @property
    def is_decoded(self) -> bool:
        return self._decoded is not None

    def file(self) -> Encoded | None:
        source = self._file.source
        return source if isinstance(source, Encoded) and self._shrink == 1 and self._decoded is None else None

    def turned(self, orientation: int) -> Picture | None:
        file = self.file()
        if file is None or file.orientation != 1:
            return None
        file = file.turned(orientation)
        key = derived_key(self._file.key, "turned", orientation)
        return CachedPicture(self._cache, CachedFile(key, file.size, file))

    def cannot_fail(self) -> bool:
        """A file that may be damaged is decoded here, and raises here. What is stored still depends on its views."""
        source = self._file.source
        if isinstance(source, Encoded) and not Picture(source).cannot_fail():
            self._file.source = source.decode(self._shrink)
        return True

    def decode_once(self) -> None:
        if self._decoded is None:
            image, _, _ = self._found(())
            self._decoded = image.decode(self._shrink) if isinstance(image, Encoded) else image
