"""Turn the bytes of an image file into the pixels that a viewer shows."""

import copy
import io
import math
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from lit_prefetch._adapters import libraries
from lit_prefetch._utils import files
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.urls import shown
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.pillow import Header
from lit_prefetch.images._backends.triton.inputs import Jpeg, inspect_files
from lit_prefetch.images._cache import encoders
from lit_prefetch.images._cache.cache import content_key, derived_key
from lit_prefetch.images._cache.decoders import remembered
from lit_prefetch.images._context import current, stock_libraries
from lit_prefetch.images._plan import Pixels, plan_of_views
from lit_prefetch.images.view import MAX_PIXELS, View, exif_orientation, turned, upright

Background = tuple[int, int, int] | None
WHITE = (255, 255, 255)
_WIDE_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ALPHA_MODES = ("RGBA", "RGBa", "LA", "La", "PA")
_ICONS = (b"\0\0\1\0", b"icns")
_PNG_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n.{4}IHDR(.{8})", re.DOTALL)


class Decoded(NamedTuple):
    """RGB pixels as the file stores them, at 1/``shrink`` of its size. ``size`` is upright and full."""

    pixels: Pixels
    orientation: int
    size: tuple[int, int]
    shrink: int = 1


@contextmanager
def _pillow_errors(name: str) -> Iterator[None]:
    try:
        # The wrappers would hand the file back to us, and would cache a result that our callers cache too.
        with stock_libraries():
            yield
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image in a known format, or is cut short") from None
    except Image.DecompressionBombError as error:
        raise DataError(f"{name} is past the pixel limit: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error) as error:
        problem = "is cut short" if "truncated" in str(error).lower() else f"is damaged ({error})"
        raise DataError(f"{name} {problem}") from error


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff")


def _open(data: bytes) -> Image.Image:
    if is_jpeg(data):  # Image.open would apply Pillow's pixel limit in place of ours.
        return JpegImageFile(io.BytesIO(data))
    try:
        return Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        libraries.register_pillow_plugins()
        return Image.open(io.BytesIO(data))


def too_many_pixels(name: str, width: int, height: int, max_pixels: int) -> DataError:
    return DataError(f"{name} is {width}x{height}, past the limit of {max_pixels:,} pixels (max_pixels)")


def _check_icon(data: bytes, name: str, max_pixels: int) -> None:
    """An icon may hold a PNG of any size, whatever size it states. Pillow decodes an ICO's as it opens the file."""
    if data.startswith(_ICONS):
        for header in _PNG_HEADER.finditer(data):
            width, height = struct.unpack(">II", header[1])
            if width * height > max_pixels:
                raise too_many_pixels(name, width, height, max_pixels)


class Encoded:
    """An image file whose header has been read and checked, and whose pixels have not.

    ``header`` is what the backend's ``headers`` gave for it, if that was already asked.
    """

    def __init__(
        self, data: bytes, name: str, header: Header | None = None, *, exif: bool = True, max_pixels: int = MAX_PIXELS
    ) -> None:
        if not data:
            raise DataError(f"{name} is empty")
        self.data = data
        self._name = name
        self._exif = exif
        self._for_gpu: Jpeg | str | None = None
        self._image: Image.Image | None = None
        header = header or cpu_backend().headers([data])[0]
        if header is not None:
            height = header.height
            width = header.width
            orientation = exif_orientation(header.exif) if header.exif else 1
        else:
            _check_icon(data, name, max_pixels)
            with _pillow_errors(name):
                self._image = _open(data)
            width, height = self._image.size
            orientation = 1
        if height * width > max_pixels:
            raise too_many_pixels(name, width, height, max_pixels)
        if self._image is not None:
            (height, width), orientation = self._geometry(self._image)
        self.suits_kernel = header is not None
        self.orientation = orientation if exif else 1
        self.size = turned((height, width), self.orientation)

    def _geometry(self, image: Image.Image) -> tuple[tuple[int, int], int]:
        with _pillow_errors(self._name):
            if image.format == "TIFF":  # Pillow turns a TIFF upright as it loads.
                tag = image.getexif().get(0x0112, 1)
                image.load()
                if not self._exif and tag in range(2, 9):
                    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[tag]
                    image = image.transpose(Image.Transpose(undo))
                    self._image = image
            elif image.format == "PNG":  # Its EXIF block may follow the pixels.
                image.load()
        exif = b"" if image.format == "TIFF" else image.info.get("exif")
        return (image.height, image.width), exif_orientation(exif) if isinstance(exif, bytes) else 1

    @property
    def for_gpu(self) -> Jpeg | str:
        """The file as the GPU takes it, or why it does not."""
        if self._for_gpu is None:
            (self._for_gpu,) = inspect_files([self.data])
        return self._for_gpu

    def turned(self, orientation: int) -> "Encoded":
        """Return the same file, to be turned upright from this EXIF orientation."""
        other = copy.copy(self)
        other.orientation = orientation
        other.size = turned(turned(self.size, self.orientation), orientation)
        return other

    def is_plain_jpeg(self) -> bool:
        """Whether it is grey or colour, and reaches its end marker, so that any decoder gives the same picture."""
        usual = self._image is None or (self._image.format == "JPEG" and self._image.mode in ("L", "RGB"))
        return usual and self.data.endswith(b"\xff\xd9")

    def pillow(self, mode: str = "RGB", background: Background = WHITE, shrink: int = 1) -> Image.Image:
        """The image as it is stored, at 1/``shrink`` of its size, decoded by Pillow."""
        with _pillow_errors(self._name):
            image = _open(self.data) if self._image is None or self._image.format == "JPEG" else self._image
            drafted = shrink > 1 and image.format == "JPEG" and image.mode != "CMYK"
            if drafted:
                image.draft(None, (image.width // shrink, image.height // shrink))
            image.load()
        image = convert(image, mode, background)
        return image.reduce(shrink) if shrink > 1 and not drafted else image

    def decode(self, shrink: int = 1, background: Background = WHITE) -> Decoded:
        if self.suits_kernel:
            stored = turned(self.size, self.orientation)
            height, width = stored
            size = (math.ceil(height / shrink), math.ceil(width / shrink))
            pixels = np.empty((*size, 3), np.uint8)
            plan = plan_of_views(self.data, stored, 1, shrink, [View(0, 0, *stored, size, size)])
            if cpu_backend().run([plan], [[pixels]])[0]:
                return Decoded(pixels, self.orientation, self.size, shrink)
        return Decoded(np.array(self.pillow("RGB", background, shrink)), self.orientation, self.size, shrink)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float image to 8 bits. Pillow's own conversion clips at 255, and so turns it white."""
    values = np.asarray(image)
    bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # A TIFF may have 12 or 32.
    if image.mode == "F" or bits == 32:
        # These say nothing of their range, so the smallest usual one that holds them is taken. Floats overshoot.
        top = np.max(values, where=np.isfinite(values), initial=0) / (2 if image.mode == "F" else 1)
        usual = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0, 2.0**31 - 1)
        white = next((white for white in usual if top <= white), 2.0 * top)
    else:
        white = 2.0**bits - 1
    grey = Image.fromarray(np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def _from_cmyk(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        with suppress(Exception):  # A broken profile must not cost us the pixels.
            from PIL import ImageCms

            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def convert(image: Image.Image, mode: str, background: Background = WHITE) -> Image.Image:
    """``image`` in ``mode`` with its true tones. Where alpha is lost, it lies over ``background``."""
    if image.mode == mode and (mode != "RGB" or "transparency" not in image.info):
        return image
    if image.mode in _WIDE_MODES:
        if mode in _WIDE_MODES:
            return image.convert("I").convert(mode)
        image = _to_eight_bits(image)
    if image.mode == "CMYK":
        image = _from_cmyk(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode not in _ALPHA_MODES and background is not None:
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    if mode in ("P", "PA") and image.mode in ("1", "L", "LA"):  # A grey mask keeps its values. RGB would dither them.
        return image.convert("L" if mode == "P" else "LA").convert(mode)
    if mode == "La":
        return image.convert("LA").convert(mode)
    return image.convert("RGBA" if mode in _ALPHA_MODES else "RGB").convert(mode)


def read_image(
    source: files.PathLike | bytes | bytearray | memoryview | IO[bytes],
    *,
    mode: str = "RGB",
    exif: bool = True,
    background: Background = WHITE,
    max_pixels: int = MAX_PIXELS,
) -> NDArray[Any]:
    """Read an image, whatever its name says, into an array of height x width x channels.

    Images of 16 or 32 bits are scaled to 8. CMYK goes through its ICC profile, but RGB profiles and PNG gamma are not
    applied. A file that Pillow refuses is a ``DataError``.

    Args:
        source: A path, an fsspec URL, bytes or a binary file.
        mode: A Pillow mode or ``"BGR"``. The array is uint8, but for Pillow's ``I`` and ``F`` modes.
        exif: Whether to turn the image upright.
        background: What shows through transparent pixels in a mode without alpha. ``None`` drops alpha.
        max_pixels: A larger image is refused before it is decoded.
    """
    if mode != "BGR" and mode not in Image.MODES:
        raise ValueError(f"mode must be BGR or one of Pillow's ({', '.join(Image.MODES)}), not {mode!r}")
    if isinstance(source, str | os.PathLike):
        name = shown(os.fspath(source))
        data = read_file(files.absolute(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        name = "the image"
        data = bytes(source)
    elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        name = str(getattr(source, "name", "the image"))
        data = source.read()
    else:
        raise TypeError(f"read_image takes a path, a URL, bytes or a binary file, not {type(source).__name__}")

    def decode() -> NDArray[Any]:
        return _as_array(Encoded(data, name, exif=exif, max_pixels=max_pixels), mode, background)

    cache = current.cache
    if cache is None or encoders.was_just_encoded(len(data)):
        return decode()
    key = derived_key(content_key(data), "read_image", mode, exif, background, max_pixels)
    pixels: NDArray[Any] = remembered(cache, key, decode, is_unchanged=lambda: True)
    return pixels


def _as_array(encoded: Encoded, mode: str, background: Background) -> NDArray[Any]:
    pixels: NDArray[Any]
    if mode in ("RGB", "BGR"):
        pixels = encoded.decode(background=background).pixels[..., :: -1 if mode == "BGR" else 1]
    else:
        image = encoded.pillow(mode, background)
        pixels = np.atleast_3d(np.array(image.convert("L") if mode == "1" else image))
    return np.require(upright(pixels, encoded.orientation), requirements=["C", "W"])


def read_file(path: str) -> bytes:
    """Read a local file or a URL."""
    from lit_prefetch._storage.store import DEFAULT_STORE  # The callback does not import the storage code.

    return DEFAULT_STORE.read(path)
