"""Answer Pillow's ``load`` from the cache, for a file of any of its formats."""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from lit_prefetch._adapters import pillow_decoding
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._adapters.pillow_decoding import Load, pixel_memory
from lit_prefetch._adapters.pillow_internals import is_pillows_own
from lit_prefetch.images._cache import encoders
from lit_prefetch.images._cache.cache import ImageCache, content_key, derived_key
from lit_prefetch.images._cache.pictures import CachedFile, CachedPicture, get_decoded, put_decoded
from lit_prefetch.images._context import current, stock_libraries
from lit_prefetch.images.decode import Decoded, Encoded


def load_key(image: Image.Image, data: bytes) -> bytes:
    """Return the key of what loading this opened file gives."""
    return derived_key(content_key(data), *pillow_decoding.decoder_settings(image))


def _whole_file(image: Image.Image) -> bytes | None:
    """Return ``None`` for a file that is not to be cached."""
    try:
        data = pillow_decoding.whole_file(image)
    except Exception:  # A closed file, or one that cannot seek to its end. Pillow raises its own error, if any.
        return None
    return None if data is None or encoders.was_just_encoded(len(data)) else data


def _decoded_bytes(image: Image.Image) -> int:
    sample_bytes = 4 if image.mode in ("I", "F") else 2 if image.mode.startswith("I;16") else 1
    return image.width * image.height * len(image.getbands()) * sample_bytes


def _as_decoded(image: Image.Image) -> Decoded:
    size = (image.height, image.width)
    return Decoded(np.frombuffer(image.tobytes(), np.uint8).reshape(*size, 3), 1, size)


def _get_answers(cache: ImageCache, key: bytes) -> list[object] | None:
    found = cache.get_described(derived_key(key, "answers"))
    return None if found is None else list(found[0])


def _put_answers(cache: ImageCache, key: bytes, answers: list[object]) -> None:
    cache.put_described(derived_key(key, "answers"), tuple(answers))


def _get_pixels(cache: ImageCache, key: bytes, mode: str) -> memoryview | None:
    """RGB pixels are kept as a picture, so a file that is both loaded and cut from has one entry."""
    if mode != "RGB":
        return cache.table.get(derived_key(key, "pixels"))
    decoded = get_decoded(cache, key)
    return None if decoded is None else decoded.pixels.data.cast("B")


def _cached_load(cache: ImageCache, image: Image.Image, load: Load) -> object:
    data = _whole_file(image)
    if data is None:
        return load(image)
    key = load_key(image, data)
    answers = _get_answers(cache, key)
    pixels = _get_pixels(cache, key, image.mode)
    if answers is not None and pixels is not None:
        cache.table.count(hits=1)
        return pillow_decoding.replay(image, load, answers, lambda: pixel_memory(image).frombytes(pixels))

    is_rgb = image.mode == "RGB"
    has_room = pixels is None and cache.table.has_room(_decoded_bytes(image))
    copies: list[Decoded | bytes] = []

    def copy_pixels() -> None:
        memory = pixel_memory(image)
        if has_room and is_rgb == (memory.mode == "RGB"):
            copies.append(_as_decoded(memory) if is_rgb else memory.tobytes())

    new_answers: list[object] = []
    result = pillow_decoding.record(image, load, new_answers, copy_pixels)
    if not pillow_decoding.can_replay(new_answers):
        return result
    cache.table.count(misses=1)
    # Only now is the file known to load without an error.
    for copy in copies:
        if isinstance(copy, Decoded):
            put_decoded(cache, key, copy)
        else:
            cache.put(derived_key(key, "pixels"), copy)
    if answers is None and (copies or pixels is not None):
        _put_answers(cache, key, new_answers)
    return result


@functools.cache
def _load_wrapper(original: Load) -> Callable[..., object]:
    @functools.wraps(original)
    def load(image: Image.Image) -> object:
        cache = current.cache
        if cache is None or not pillow_decoding.is_unread(image):
            return original(image)
        with stock_libraries():  # One class's `load` may call another's.
            return _cached_load(cache, image, original)

    return load


def load_wrapper_of(function: Any) -> Any:
    """Return what ``patches`` puts in the place of a ``load`` method."""
    return _load_wrapper(function) if is_pillows_own(function) else function


def unwrapped(function: Any) -> Any:
    """Return the ``load`` behind one of our wrappers, and any other function as it is."""
    inner = getattr(function, "__wrapped__", None)
    return inner if inner is not None and load_wrapper_of(inner) is function else function


def _patches() -> list[Patch]:
    """A ``load`` that other code has replaced is left alone, as it may take other arguments or do other work."""
    if not pillow_decoding.is_supported():
        return []
    new_decoder = pillow_decoding.new_decoder_wrapper(getattr(Image, pillow_decoding.NEW_DECODER))
    owners = pillow_decoding.classes_with_own_load()
    loads = [Patch(owner, "load", load_wrapper_of(vars(owner)["load"])) for owner in owners]
    return [Patch(Image, pillow_decoding.NEW_DECODER, new_decoder), *loads]


patches = SharedPatches(_patches)


class _OpenedFile(CachedFile):
    """Its pixels come from a second image of the same file, so that an error leaves the user's image as it was."""

    def __init__(self, image: Image.Image, data: bytes) -> None:
        super().__init__(load_key(image, data), (image.height, image.width), None)
        self._data = data
        self._format = str(image.format)
        self._may_be_truncated = ImageFile.LOAD_TRUNCATED_IMAGES

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=[self._format])

    def _keep_pixels(self, image: Image.Image) -> Decoded:
        decoded = _as_decoded(image if image.mode == "RGB" else image.convert("RGB"))
        self.source = decoded
        return decoded

    def load_now(self) -> list[object]:
        """Return the decoders' answers. There are none if the user's image was changed, as by ``draft``."""
        answers: list[object] = []
        with stock_libraries():
            image = self._open()
            if load_key(image, self._data) == self.key:
                pillow_decoding.record(image, type(image).load, answers, lambda: None)
                self._keep_pixels(image)
        return answers

    def read(self) -> Encoded | Decoded:
        if self.source is not None:
            return self.source
        with stock_libraries(), pillow_decoding.accepting_truncated_files(self._may_be_truncated):
            return self._keep_pixels(self._open())


def load_without_pixels(cache: ImageCache, image: Image.Image) -> CachedPicture | None:
    """Leave an opened RGB or grey file as ``load`` would, but with no pixels. Return the picture that has them.

    With ``None``, or with an error, the image is as it was.
    """
    if image.mode not in ("RGB", "L") or "transparency" in image.info or not pillow_decoding.is_unread(image):
        return None
    if not pillow_decoding.keeps_decoded_pixels(image) or not hasattr(type(image).load, "__wrapped__"):
        return None
    data = _whole_file(image)
    if data is None:
        return None
    file = _OpenedFile(image, data)
    # Answers under this key also prove that the file can be opened again and read later, without an error.
    key = derived_key(file.key, "opened again")
    answers = _get_answers(cache, key)
    if answers is None:
        answers = file.load_now()
        if not pillow_decoding.can_replay(answers):
            return None
        _put_answers(cache, key, answers)
    with stock_libraries():
        pillow_decoding.replay(image, type(image).load, answers, lambda: None)
    pillow_decoding.drop_pixels(image)
    return CachedPicture(cache, file)
