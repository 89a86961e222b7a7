"""Record what Pillow's decoders answer during a ``load``, and run a later ``load`` of the same file on those answers.

Everything else in ``load`` runs as usual both times: reading, palettes, trailing metadata, turning and closing.
"""

import importlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from PIL import Image, ImageFile

from lit_prefetch._adapters import features
from lit_prefetch._adapters.pillow_internals import CORE

# The function of `PIL.Image` that makes each decoder.
NEW_DECODER = "_getdecoder"
# A file of more bytes than this holds much besides the image, and is not read whole.
_MAX_BYTES_A_PIXEL = 16
_MAX_METADATA_BYTES = 1 << 20
# These decode a frame with an object of their own, and then pass it through the raw decoder.
_FRAME_FORMATS = ("WEBP", "AVIF")
_ORIENTATION = 0x0112

Load = Callable[[Any], object]


def is_supported() -> bool:
    missing = features.missing_from(Image, [NEW_DECODER, "Image._new"])
    return features.is_on("fusing and caching Pillow's work", "this version of Pillow", missing)


def classes_with_own_load() -> list[type]:
    """Return the classes whose ``load`` decodes. Those of all other formats end in ``ImageFile``'s."""
    classes: list[type] = [ImageFile.ImageFile]
    for name in ("Tiff", "WebP", "Avif"):
        with suppress(ImportError):
            classes.append(getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile"))
    return classes


def is_unread(image: Any) -> bool:
    """Whether it is a file of one of Pillow's own formats, whose pixels will depend on no earlier frame."""
    attributes = vars(image)
    if attributes.get(CORE, True) is not None or attributes.get("fp") is None or "load_end" in attributes:
        return False
    if not type(image).__module__.startswith("PIL."):
        return False
    return image.format not in _FRAME_FORMATS or (hasattr(image, "_decoder") and image.n_frames == 1)


def whole_file(image: Any) -> bytes | None:
    file = image.fp
    position = file.tell()
    try:
        file.seek(0, os.SEEK_END)
        if file.tell() > _MAX_BYTES_A_PIXEL * image.width * image.height + _MAX_METADATA_BYTES:
            return None
        size = file.tell()
        file.seek(0)
        data = file.read(size)
        return data if isinstance(data, bytes) and len(data) == size else None
    finally:
        file.seek(position)


def decoder_settings(image: Any) -> tuple[object, ...]:
    """Return all that decides the decoders' pixels, besides the file."""
    # JPEG 2000 has a file descriptor among its arguments, after the codec, the reduction and the layers.
    tiles = [(*tile[:3], tile[3][:3]) if tile[0] == "jpeg2k" else tuple(tile) for tile in image.tile or ()]
    options = (image.decoderconfig, image.decodermaxblock, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
    return type(image).__name__, image.mode, image.size, image.tell(), tiles, options


def keeps_decoded_pixels(image: Any) -> bool:
    """Whether the image has the decoders' pixels for good: ``load`` does not turn them, and there is no other frame."""
    if getattr(image, "is_animated", False):
        return False
    if image.format == "TIFF":
        return bool(image.getexif().get(_ORIENTATION, 1) == 1)
    return image.format in ("JPEG", "PNG", "BMP", "PPM", *_FRAME_FORMATS)


@contextmanager
def accepting_truncated_files(accepts: bool) -> Iterator[None]:
    """For a load that was put off, while the script had Pillow's global flag set."""
    if not accepts or ImageFile.LOAD_TRUNCATED_IMAGES:
        yield
        return
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False


def pixel_memory(image: Any) -> Image.Image:
    """Return a plain image on the pixels that the decoders write to."""
    return Image.Image()._new(image.im)


class _Running(threading.local):
    # What takes the place of `NEW_DECODER` on this thread.
    new_decoder: Callable[..., object] | None = None


_running = _Running()


def new_decoder_wrapper(original: Callable[..., object]) -> Callable[..., object]:
    def new_decoder(*args: object, **kwargs: object) -> object:
        replacement = _running.new_decoder
        if replacement is None:
            return original(*args, **kwargs)
        return replacement(lambda: original(*args, **kwargs))

    return new_decoder


@contextmanager
def _decoders_from(new_decoder: Callable[..., object] | None) -> Iterator[None]:
    outer = _running.new_decoder
    _running.new_decoder = new_decoder
    try:
        yield
    finally:
        _running.new_decoder = outer


class _Recorded:
    """Stands for a decoder, and notes each of its answers."""

    def __init__(self, decoder: Any, answers: list[object]) -> None:
        self._decoder = decoder
        self._answers = answers

    def __getattr__(self, name: str) -> Any:
        if name not in ("setimage", "setfd", "cleanup"):
            self._answers.append(None)  # This version of Pillow asks what we could not answer again.
        return getattr(self._decoder, name)

    @property
    def pulls_fd(self) -> bool:
        self._answers.append(bool(self._decoder.pulls_fd))
        return bool(self._decoder.pulls_fd)

    def decode(self, data: bytes) -> tuple[int, int]:
        with _decoders_from(None):  # A decoder in Python may use others.
            consumed, error = self._decoder.decode(data)
        self._answers.append((int(consumed), int(error)))
        return consumed, error

    def _frame(self, frame: Any) -> Any:
        self._answers.append(None if frame is None else (len(frame[0]), *frame[1:]))
        return frame

    def get_next(self) -> Any:
        return self._frame(self._decoder.get_next())

    def get_frame(self, *arguments: object) -> Any:
        return self._frame(self._decoder.get_frame(*arguments))


class _Replayed:
    """Stands for every decoder of one ``load``. It gives the recorded answers, and decodes nothing."""

    def __init__(self, answers: list[Any]) -> None:
        self._answers = iter(answers)

    def _nothing(self, *_: object) -> None:
        pass

    setimage = setfd = cleanup = _nothing

    @property
    def pulls_fd(self) -> Any:
        return next(self._answers)

    def decode(self, _: bytes) -> Any:
        return next(self._answers)

    def get_frame(self, *_: object) -> tuple[object, ...]:
        length, *times = next(self._answers)
        return bytes(length), *times

    get_next = get_frame


def _run(
    image: Any, load: Load, stand_in: Callable[[Callable[[], object]], object], after_decoders: Callable[[], None]
) -> object:
    """Run ``load`` with ``stand_in(make_decoder)`` in place of each decoder."""
    attributes = vars(image)
    own_decoder = attributes.get("_decoder") if image.format in _FRAME_FORMATS else None

    def load_end() -> None:
        _running.new_decoder = None
        del attributes["load_end"]
        after_decoders()
        image.load_end()

    attributes["load_end"] = load_end
    if own_decoder is not None:
        attributes["_decoder"] = stand_in(lambda: own_decoder)
    try:
        with _decoders_from(stand_in):
            result = load(image)
    finally:
        skipped_load_end = attributes.pop("load_end", None) is not None
        if own_decoder is not None and "_decoder" in attributes:
            attributes["_decoder"] = own_decoder
    if skipped_load_end:  # As for WebP and AVIF since Pillow 13.1.
        after_decoders()
    return result


def record(image: Any, load: Load, answers: list[object], after_decoders: Callable[[], None]) -> object:
    """Return ``load(image)``, and add the decoders' answers to ``answers``. See ``can_replay``."""
    return _run(image, load, lambda make: _Recorded(make(), answers), after_decoders)


def can_replay(answers: list[object]) -> bool:
    """A file that Pillow maps into memory has no answers."""
    return bool(answers) and None not in answers


def replay(image: Any, load: Load, answers: list[object], after_decoders: Callable[[], None]) -> object:
    """Return ``load(image)``, which decodes nothing. ``after_decoders`` may fill ``pixel_memory(image)``."""
    decoder = _Replayed(answers)
    return _run(image, load, lambda _: decoder, after_decoders)


def drop_pixels(image: Any) -> None:
    del vars(image)[CORE]
