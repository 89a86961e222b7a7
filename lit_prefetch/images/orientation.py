"""EXIF orientations: reading one, and what each means."""

import struct
from typing import Any

from numpy.typing import NDArray

_ORIENTATION_TAG = 0x0112


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block: 1 to 8, and 1 where the block is junk."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (first,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, first)
        for entry in range(first + 2, first + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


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
