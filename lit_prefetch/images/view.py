"""``View``: what to cut from an image, said without its pixels."""

import math
import operator
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lit_prefetch._utils.batch_reader import Size

_ORIENTATION_TAG = 0x0112
# What turns an image of each EXIF orientation upright.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block: 1 to 8, and 1 where the block is junk.

    ``Image.Exif`` takes 15 times as long, which a worker that only parses headers for the GPU would feel.
    """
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


# Pillow's own limit, about 179 megapixels or 512 MiB of RGB.
MAX_PIXELS = 178_956_970
FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


class View(NamedTuple):
    """Resize a box of the upright image to ``scaled``, keep ``size`` of that, and perhaps flip it.

    Attributes:
        top: With ``left``, ``height`` and ``width``, the box. The filter sees nothing outside it.
        left: See ``top``.
        height: See ``top``.
        width: See ``top``.
        scaled: The (height, width) to resize the box to.
        size: The (height, width) of the result.
        flip: Whether to mirror left and right.
        interpolation: ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``, as in Pillow.
        corner: The (row, column) of the result in the resized box. The default centres it.
        upside_down: Whether to mirror top and bottom.
        flips_first: Whether the box is flipped before it is resized, and not the result afterwards.
    """

    top: int
    left: int
    height: int
    width: int
    scaled: Size
    size: Size
    flip: bool = False
    interpolation: str = "bilinear"
    corner: tuple[int, int] | None = None
    upside_down: bool = False
    flips_first: bool = False

    @property
    def window(self) -> tuple[int, int]:
        """``corner``, or else that of the central ``size``, rounded as torchvision rounds it."""
        return self.corner or (round((self.scaled[0] - self.size[0]) / 2), round((self.scaled[1] - self.size[1]) / 2))


def whole_view(size: Size) -> View:
    return View(0, 0, *size, size, size, corner=(0, 0))


class Boxes(NamedTuple):
    """A box in each of N images. ``corner`` is N x (top, left), and ``size`` is N x (height, width)."""

    corner: NDArray[np.int64]
    size: NDArray[np.int64]
    flip: NDArray[np.bool_]


def _lies_within(start: int, length: int, end: int) -> bool:
    return 0 <= operator.index(start) < start + operator.index(length) <= end


def check_view(view: View, image: Size) -> None:
    image_height, image_width = image
    scaled_height, scaled_width = view.scaled
    kept_height, kept_width = view.size
    row, column = view.window
    if not (
        _lies_within(view.top, view.height, image_height)
        and _lies_within(view.left, view.width, image_width)
        and _lies_within(row, kept_height, scaled_height)
        and _lies_within(column, kept_width, scaled_width)
    ):
        raise ValueError(f"{view} does not lie within an image of {image}, or its size not within its scaled box")
    if kept_height * kept_width > MAX_PIXELS:
        raise ValueError(f"an image of {image} would become {view.size}, past the limit of {MAX_PIXELS:,} pixels")
    filter_name(view.interpolation)


def filter_name(interpolation: object) -> str:
    """Return the name of a filter, given that name or torchvision's ``InterpolationMode``."""
    name = getattr(interpolation, "value", interpolation)
    if not isinstance(name, str) or name not in FILTERS:
        raise ValueError(f"interpolation must be one of {', '.join(FILTERS)}, not {interpolation!r}")
    return name


def _snapped_start(start: int, length: int, full: int, shrink: int, is_reversed: bool) -> int:
    """Move one side of a box onto the grid, which starts at the far end of an axis that is stored reversed."""
    return start + (full - start - length) % shrink if is_reversed else start - start % shrink


def on_grid(view: View, size: Size, shrink: int, orientation: int) -> View:
    """Return the view with its box on the grid of the reduced pixels, which starts at the stored image's corner."""
    if shrink == 1 or (view.height, view.width) == size:
        return view
    full_height, full_width = size
    height = view.height - view.height % shrink
    width = view.width - view.width % shrink
    rows_reversed, columns_reversed = flips(orientation)
    if orientation >= 5:
        rows_reversed, columns_reversed = columns_reversed, rows_reversed
    top = _snapped_start(view.top, height, full_height, shrink, rows_reversed)
    left = _snapped_start(view.left, width, full_width, shrink, columns_reversed)
    return view._replace(top=top, left=left, height=height, width=width)


def stored_box(view: View, size: Size, orientation: int, shrink: int) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the view's box among the decoded pixels."""
    top, left = turned((view.top, view.left), orientation)
    height, width = turned((view.height, view.width), orientation)
    full_height, full_width = turned(size, orientation)
    rows_reversed, columns_reversed = flips(orientation)
    if rows_reversed:
        top = full_height - top - height
    if columns_reversed:
        left = full_width - left - width
    return top // shrink, math.ceil((top + height) / shrink), left // shrink, math.ceil((left + width) / shrink)


def reduced_boxes(boxes: Boxes, sizes: NDArray[np.int64], shrinks: NDArray[np.int64]) -> Boxes:
    """Return the boxes among the decoded pixels of upright images, as ``on_grid`` and then ``stored_box`` do."""
    is_whole = (boxes.size == sizes).all(axis=1, keepdims=True)
    shrinks = shrinks[:, None]
    size = np.where(is_whole, boxes.size + shrinks - 1, boxes.size) // shrinks
    return Boxes(boxes.corner // shrinks, size, boxes.flip)
