"""Turn the bytes of an image file into the pixels that a viewer shows."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import files
from lit_prefetch.images import jpeg
from lit_prefetch.images.jpeg import Pixels

# Pillow's own limit, about 179 megapixels or 512 MiB of RGB.
MAX_PIXELS = 178_956_970
WHITE = (255, 255, 255)
_WIDE_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_ALPHA_MODES = ("RGBA", "RGBa", "LA", "La", "PA")


class Decoded(NamedTuple):
    """RGB pixels as the file stores them, at 1/``shrink`` of its size. ``size`` is upright and full."""

    pixels: Pixels
    orientation: int
    size: tuple[int, int]
    shrink: int = 1


def turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """A stored size as it is upright, or the other way round."""
    return (size[1], size[0]) if orientation >= 5 else size


def flips(orientation: int) -> tuple[bool, bool]:
    """Whether the stored rows and the stored columns run backwards. From 5 on they also swap."""
    return orientation in (3, 4, 6, 7), orientation in (2, 3, 7, 8)


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    rows, columns = flips(orientation)
    pixels = pixels[:: -1 if rows else 1, :: -1 if columns else 1]
    return pixels.swapaxes(0, 1) if orientation >= 5 else pixels


@contextmanager
def _pillow_errors(name: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image in a known format, or is cut short") from None
    except Image.DecompressionBombError as error:
        raise DataError(f"{name} is past the pixel limit: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        problem = "is cut short" if "truncated" in str(error).lower() else "is damaged"
        raise DataError(f"{name} {problem} ({error})") from error


class Encoded:
    """An image file whose header has been read and checked, and whose pixels have not."""

    def __init__(self, data: bytes, name: str, *, exif: bool = True, max_pixels: int = MAX_PIXELS) -> None:
        if not data:
            raise DataError(f"{name} is empty")
        self._data, self._name, self._exif = data, name, exif
        self._header = header = jpeg.read_header(data)
        self._image: Image.Image | None = None
        if header is not None:
            if not header.whole:
                raise DataError(f"{name} is cut short")
            height, width, orientation = header[:3]
        else:
            with _pillow_errors(name):
                self._image = Image.open(io.BytesIO(data))
            (width, height), orientation = self._image.size, 1
        if height * width > max_pixels:
            raise DataError(f"{name} is {width}x{height}, past the limit of {max_pixels:,} pixels (max_pixels)")
        if self._image is not None:
            (height, width), orientation = self._geometry(self._image)
        self.orientation = orientation if exif else 1
        self.stored_size = (height, width)
        self.size = turned(self.stored_size, self.orientation)

    def _geometry(self, image: Image.Image) -> tuple[tuple[int, int], int]:
        with _pillow_errors(self._name):
            if image.format == "TIFF":  # Pillow turns a TIFF upright as it loads.
                tag = image.getexif().get(0x0112, 1)
                image.load()
                if not self._exif and tag in range(2, 9):
                    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[tag]
                    self._image = image = image.transpose(Image.Transpose(undo))
            elif image.format == "PNG":  # Its EXIF block may follow the pixels.
                image.load()
        exif = b"" if image.format == "TIFF" else image.info.get("exif")
        return (image.height, image.width), jpeg.exif_orientation(exif) if isinstance(exif, bytes) else 1

    def pillow(self, mode: str, background: tuple[int, int, int] | None = WHITE) -> Image.Image:
        with _pillow_errors(self._name):
            image = self._image or Image.open(io.BytesIO(self._data))
            image.load()
        return convert(image, mode, background)

    def decode(
        self, shrink: int = 1, rows: int | None = None, background: tuple[int, int, int] | None = WHITE
    ) -> Decoded:
        """With ``rows``, the result may be partial and short-lived: see ``jpeg.decode``."""
        pixels = None
        if self._header is not None:
            with suppress(ValueError):  # Pillow reads some files that simplejpeg refuses.
                pixels = jpeg.decode(self._data, self._header, shrink=shrink, rows=rows)
        if pixels is None:
            image = self.pillow("RGB", background)
            pixels = np.array(image.reduce(shrink) if shrink > 1 else image)
        return Decoded(pixels, self.orientation, self.size, shrink)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    if image.mode == "F":
        white = 1.0 if np.nanmax(values) <= 1 else 255.0
    else:
        bits = getattr(image, "tag_v2", {}).get(258, (16,))[0]  # A TIFF may have 12 or 32.
        white = 2.0 ** min(bits, 31) - 1
    grey = Image.fromarray(np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def _from_cmyk(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        with suppress(Exception):  # A broken profile must not cost us the pixels.
            from PIL import ImageCms

            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def convert(image: Image.Image, mode: str, background: tuple[int, int, int] | None = WHITE) -> Image.Image:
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
    if mode == "La":
        return image.convert("LA").convert(mode)
    return image.convert("RGBA" if mode in _ALPHA_MODES else "RGB").convert(mode)


def read_image(
    source: files.PathLike | bytes | bytearray | memoryview | IO[bytes],
    *,
    mode: str = "RGB",
    exif: bool = True,
    background: tuple[int, int, int] | None = WHITE,
    max_pixels: int = MAX_PIXELS,
) -> NDArray[Any]:
    """Read an image, whatever its name says, into an array of height x width x channels.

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
        name, data = os.fspath(source), files.read(files.absolute(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        name, data = "the image", bytes(source)
    elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        name, data = str(getattr(source, "name", "the image")), source.read()
    else:
        raise TypeError(f"read_image takes a path, a URL, bytes or a binary file, not {type(source).__name__}")
    encoded = Encoded(data, name, exif=exif, max_pixels=max_pixels)
    pixels: NDArray[Any]
    if mode in ("RGB", "BGR"):
        pixels = encoded.decode(background=background).pixels[..., :: -1 if mode == "BGR" else 1]
    else:
        image = encoded.pillow(mode, background)
        pixels = np.atleast_3d(np.array(image.convert("L") if mode == "1" else image))
    return np.require(upright(pixels, encoded.orientation), requirements=["C", "W"])
