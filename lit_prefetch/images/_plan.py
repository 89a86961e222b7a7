"""``Plan``: what to make of one image, as plain data. Every backend runs the same plans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._augmentations import Step
from lit_prefetch.images.view import Boxes, View, flips, on_grid, stored_box, turned

# H x W x 3.
Pixels = NDArray[np.uint8]
# A row for each `StoredView`.
ViewRows = NDArray[np.int64]

RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
# For each EXIF orientation, the `swap`, `rows_back` and `columns_back` that turn the stored pixels upright.
TURNS = {orientation: (orientation >= 5, *flips(orientation)) for orientation in range(1, 9)}


class StoredView(NamedTuple):
    """A ``View`` of the pixels as the file stores them. Its steps run in the order of its fields."""

    # Cut this box.
    top: int
    left: int
    height: int
    width: int
    # Reverse its rows or columns, and then swap its axes.
    swap: int
    rows_back: int
    columns_back: int
    # Resize it.
    scaled_height: int
    scaled_width: int
    # Keep this part.
    row: int
    column: int
    out_height: int
    out_width: int
    # Flip the result.
    upside_down: int
    mirror: int
    # The filter of the resize: see `RADII`.
    radius: int


class Plan(NamedTuple):
    # A file, to be decoded at 1/`shrink` of its size, or contiguous pixels that already are.
    source: bytes | Pixels
    # The full size, as it is stored.
    size: Size
    shrink: int
    views: Sequence[StoredView]


class Rectangle(NamedTuple):
    """A part of an image that is overwritten, as random erasing does."""

    top: int
    bottom: int
    left: int
    right: int
    # Where its values begin, and their strides. A stride of 0 repeats a value.
    first_value: int
    channel_stride: int
    row_stride: int
    column_stride: int


class RowPlan(NamedTuple):
    """The rest of a plan: how a view that has been cut becomes one row of a batch.

    It refers to two flat arrays of the batch: its pixels, and its values, which have the batch's dtype.
    """

    first_pixel: int
    # It is (0, 0) for a row that one rectangle covers.
    size: Size
    steps: tuple[Step, ...]
    # Where its table begins among the values: 256 for each channel, which replace the bytes.
    first_value: int
    rectangles: tuple[Rectangle, ...]


def stored_view(view: View, size: Size, orientation: int = 1, shrink: int = 1) -> StoredView:
    """``size`` is that of the whole image, upright."""
    if orientation == 1 and shrink == 1:
        box = (view.top, view.left, view.height, view.width)
    else:
        top, bottom, left, right = stored_box(on_grid(view, size, shrink, orientation), size, orientation, shrink)
        box = (top, left, bottom - top, right - left)
    swap, rows_back, columns_back = TURNS[orientation]
    upside_down = bool(view.upside_down)
    mirror = bool(view.flip)
    if view.flips_first:
        rows_back ^= mirror if swap else upside_down
        columns_back ^= upside_down if swap else mirror
        upside_down = False
        mirror = False
    window = (0, 0) if view.scaled == view.size else view.window
    resize = (*view.scaled, *window, *view.size)
    return StoredView._make(
        (*box, swap, rows_back, columns_back, *resize, upside_down, mirror, RADII[view.interpolation])
    )


def plan_of_views(source: bytes | Pixels, size: Size, orientation: int, shrink: int, views: Sequence[View]) -> Plan:
    """``size`` is upright, as the views are."""
    stored = [stored_view(view, size, orientation, shrink) for view in views]
    return Plan(source, turned(size, orientation), shrink, stored)


def views_of_boxes(boxes: Boxes, size: Size, interpolation: str) -> ViewRows:
    """Return the views that resize these boxes to ``size``, in images that are stored upright."""
    rows = np.zeros((len(boxes.flip), len(StoredView._fields)), np.int64)
    views = columns_of(rows)
    views.top[:], views.left[:] = boxes.corner.T
    views.height[:], views.width[:] = boxes.size.T
    views.scaled_height[:], views.scaled_width[:] = size
    views.out_height[:], views.out_width[:] = size
    views.mirror[:] = boxes.flip
    views.radius[:] = RADII[interpolation]
    return rows


def columns_of(rows: ViewRows) -> Any:
    """Return a ``StoredView`` whose fields are the columns of ``rows``."""
    return StoredView._make(rows.T)


def empty_outputs(plan: Plan) -> list[Pixels]:
    return [np.empty((view.out_height, view.out_width, 3), np.uint8) for view in plan.views]
