"""What a plan means, in Pillow's calls. It is the path without the kernel, and the others' reference."""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.file_versions import stamp_of
from lit_prefetch.images._augmentations import apply_all
from lit_prefetch.images._backends.c.operations import Operations
from lit_prefetch.images._context import stock_libraries
from lit_prefetch.images._plan import RADII, TURNS, Pixels, Plan, RowPlan, StoredView
from lit_prefetch.images.view import FILTERS, UPRIGHT

# In a JPEG's scan: any marker but a restart marker.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")


def _scan_end(data: bytes, start: int) -> int:
    marker = _MARKER.search(data, start)
    return marker.end() if marker is not None and marker[0] == b"\xff\xd9" else 0


class FileOperations:
    def stamps(self, paths: Sequence[str]) -> list[bytes]:
        return list(map(stamp_of, paths))

    def read(self, paths: Sequence[str], spans: Sequence[tuple[int, int]] | None = None) -> list[bytes | None]:
        """Return whole local files, or the bytes from a start to a stop in each. ``None`` leaves one to the caller."""
        return [None] * len(paths)

    def scan_ends(self, jpegs: Sequence[bytes], starts: Sequence[int]) -> Sequence[int]:
        """Return where the end marker after each scan ends. It is 0 if another marker comes first, or none does."""
        return list(map(_scan_end, jpegs, starts))

    def join(self, files: Sequence[bytes], lengths: Sequence[int], out: NDArray[np.uint8]) -> None:
        """Fill ``out`` with so many of each file's first bytes."""
        parts = [np.frombuffer(data, np.uint8, length) for data, length in zip(files, lengths, strict=True)]
        np.concatenate(parts, out=out)


_TRANSPOSES: dict[tuple[int, int, int], Image.Transpose] = {
    TURNS[orientation]: method for orientation, method in UPRIGHT.items()
}
_FILTERS = {radius: FILTERS[name] for name, radius in RADII.items()}


class Header(NamedTuple):
    height: int
    width: int
    exif: bytes


def _cut(stored: Image.Image, view: StoredView) -> Image.Image:
    image = stored.crop((view.left, view.top, view.left + view.width, view.top + view.height))
    turn = (view.swap, view.rows_back, view.columns_back)
    if any(turn):
        image = image.transpose(_TRANSPOSES[turn])
    image = image.resize((view.scaled_width, view.scaled_height), _FILTERS[view.radius])
    if image.size != (view.out_width, view.out_height):
        image = image.crop((view.column, view.row, view.column + view.out_width, view.row + view.out_height))
    if view.mirror:
        image = ImageOps.mirror(image)
    return ImageOps.flip(image) if view.upside_down else image


def _decoded(plan: Plan) -> Image.Image | None:
    if not isinstance(plan.source, bytes):
        return Image.fromarray(plan.source)
    try:
        image = JpegImageFile(io.BytesIO(plan.source))
        if image.mode not in ("L", "RGB"):
            return None
        if plan.shrink > 1:
            image.draft(None, (image.width // plan.shrink, image.height // plan.shrink))
        image.load()
    except Exception:
        return None
    return image if image.mode == "RGB" else image.convert("RGB")


def finish_rows(rows: Sequence[RowPlan], pixels: NDArray[np.uint8], values: NDArray[Any], out: NDArray[Any]) -> None:
    """Write each row of ``out``, which is N x 3 x H x W."""
    for row, result in zip(rows, out, strict=True):
        height, width = row.size
        if height:
            cut = pixels[3 * row.first_pixel :][: 3 * height * width].reshape(height, width, 3)
            with stock_libraries():
                image = np.asarray(apply_all(Image.fromarray(cut), row.steps)) if row.steps else cut
            for channel, table in enumerate(values[row.first_value :][: 3 * 256].reshape(3, 256)):
                result[channel] = table.take(image[..., channel])
        for box in row.rectangles:
            part = result[:, box.top : box.bottom, box.left : box.right]
            strides = [values.itemsize * step for step in (box.channel_stride, box.row_stride, box.column_stride)]
            part[...] = np.lib.stride_tricks.as_strided(values[box.first_value :], part.shape, strides)


class PillowBackend:
    """Also the base of the C kernel's backend, which overrides what it does faster."""

    # Whether it decodes only the part of a JPEG that a view needs.
    decodes_regions = False
    files = FileOperations()
    # Filters, colour conversions and lookups. Without them, the libraries' own functions run.
    operations: Operations | None = None

    def __init__(self, name: str = "Pillow") -> None:
        # For messages.
        self.name = name

    def run(self, plans: Sequence[Plan], outs: Sequence[Sequence[Pixels]]) -> Sequence[int]:
        """Write each view of each plan into its array. Return, for each plan, whether that was done.

        A backend leaves a file that is damaged, or is no grey or colour JPEG. The caller decodes it, or names it.
        """
        done = []
        with stock_libraries():
            for plan, its_outs in zip(plans, outs, strict=True):
                image = _decoded(plan)
                done.append(image is not None)
                if image is not None:
                    for view, out in zip(plan.views, its_outs, strict=True):
                        out[...] = np.asarray(_cut(image, view))
        return done

    def headers(self, files: Sequence[bytes]) -> list[Header | None]:
        """``None`` leaves a file's header to the caller."""
        return [None] * len(files)

    def cannot_fail(self, data: bytes, size: Size) -> bool:
        """Whether this is known to be a JPEG of one scan and this stored size, which decodes with no error."""
        return False
