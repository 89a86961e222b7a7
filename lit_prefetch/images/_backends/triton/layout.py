"""Work out the kernels' tables for a whole batch at once, and cut the batch into parts that fit a memory budget.

An array of two rows holds x and then y.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch.images._backends.self_check import PassOrder
from lit_prefetch.images._backends.triton import tables as t
from lit_prefetch.images._backends.triton.inputs import Outputs
from lit_prefetch.images._backends.triton.jpeg_header import header_columns
from lit_prefetch.images._plan import columns_of

Numbers = NDArray[np.int64]

# Each view is charged this much, so that a budget of 1 GiB keeps a grid within CUDA's 65,535 rows.
_BYTES_FOR_A_VIEW = 1 << 15
# The kernels compute with a resized side in an int32.
_MAX_SCALED_SIDE = 1 << 29


class Scratch(NamedTuple):
    """The elements that each file, or each view, needs of the scratch arrays."""

    pieces: Numbers
    segments: Numbers
    dc: Numbers
    blocks: Numbers
    pixels: Numbers
    # These two are by view.
    between: Numbers
    weights: Numbers


class FilePart(NamedTuple):
    """Files that are decoded together."""

    files: slice
    file_table: NDArray[np.int32]
    view_table: NDArray[np.int32]
    # For each piece, the number of its file.
    owners: NDArray[np.int32]
    scratch: Scratch
    # The most device memory that it takes at a time.
    bytes_needed: int


def _ceil(dividend: Numbers, divisor: Numbers | int) -> Numbers:
    return -(-dividend // divisor)


def _starts(sizes: Numbers) -> Numbers:
    return np.cumsum(sizes) - sizes


def _rows(first: Any, count: int = 2) -> slice:
    """Select a column of a table and those that follow it. Tables are built with a row for each column."""
    return slice(first.value, first.value + count)


class BatchLayout:
    """``edges`` are those of the files, end to end. Every file must have a view."""

    def __init__(
        self, headers: Numbers, edges: Numbers, outputs: Outputs, piece: int, vertical_first: PassOrder
    ) -> None:
        order = np.argsort(outputs.files, kind="stable")
        outputs = Outputs._make(column[order] for column in outputs)
        self._edges = edges
        self._file_of_view = outputs.files
        # The views of file i lie between these two edges.
        self._view_edges = np.searchsorted(outputs.files, np.arange(len(headers) + 1))
        self._files = np.zeros((t.FILE_ROW.value, len(headers)), np.int64)
        self._views = np.zeros((t.VIEW_ROW.value, len(order)), np.int64)
        self._fill_resizes(outputs, vertical_first)
        self._fill_regions(outputs)
        self._fill_files(headers)
        self._scratch = self._count_scratch(piece)
        self._bytes_needed = self._count_bytes(piece)

    def _fill_resizes(self, outputs: Outputs, vertical_first: PassOrder) -> None:
        views = self._views
        view = columns_of(outputs.views)
        size = np.where(view.swap, [view.height, view.width], [view.width, view.height])
        scaled = np.array([view.scaled_width, view.scaled_height])
        start = np.array([view.column, view.row])
        out = np.array([view.out_width, view.out_height])
        # The pixels that the kept part depends on, in the kernel's own arithmetic.
        step = size / scaled
        reach = view.radius * np.maximum(step, 1.0)
        low = np.maximum(0, ((start + 0.5) * step - reach + 0.5).astype(np.int64))
        high = np.minimum(size, ((start + out - 0.5) * step + reach + 0.5).astype(np.int64))
        views[_rows(t.SIZE)] = size
        views[_rows(t.SCALED)] = scaled
        views[_rows(t.START)] = start
        views[_rows(t.OUT)] = out
        views[_rows(t.LOW)] = low
        views[_rows(t.SPAN)] = high - low
        views[_rows(t.TAPS)] = np.minimum(size, 2 * view.radius * np.maximum(size, scaled) // scaled + 1)
        views[t.RADIUS.value] = view.radius
        views[t.VERTICAL_FIRST.value] = vertical_first(size[1], size[0], scaled[1], scaled[0])
        views[t.MIRROR.value] = view.mirror
        views[t.UPSIDE_DOWN.value] = view.upside_down
        views[t.FIRST_OUT.value] = outputs.first_pixels
        views[t.PLANAR.value] = outputs.is_planar

    def _fill_regions(self, outputs: Outputs) -> None:
        """Find each view's pixels as they are stored. A file's region holds those of all its views."""
        views = self._views
        view = columns_of(outputs.views)
        low = np.where(view.swap, views[_rows(t.LOW)][::-1], views[_rows(t.LOW)])
        span = np.where(view.swap, views[_rows(t.SPAN)][::-1], views[_rows(t.SPAN)])
        is_reversed = np.array([view.columns_back, view.rows_back])
        box_size = np.array([view.width, view.height])
        start = np.array([view.left, view.top]) + np.where(is_reversed, box_size - low - span, low)
        corner = np.minimum.reduceat(start, self._view_edges[:-1], axis=1)
        size = np.maximum.reduceat(start + span, self._view_edges[:-1], axis=1) - corner
        self._files[_rows(t.LEFT)] = corner
        self._files[_rows(t.REGION_WIDTH)] = size

        strides = np.array([np.ones_like(outputs.files), size[0, outputs.files]])
        origin = start + is_reversed * (span - 1) - corner[:, outputs.files]
        hops = np.where(is_reversed, -strides, strides)
        views[t.ORIGIN.value] = (origin * strides).sum(axis=0)
        views[_rows(t.HOP)] = np.where(view.swap, hops[::-1], hops)

    def _fill_files(self, headers: Numbers) -> None:
        files = self._files
        header = header_columns(headers)
        size = np.array([header.width, header.height])
        factor = np.array([header.h, header.v])
        mcus = _ceil(size, 8 * factor)
        all_mcus = mcus[0] * mcus[1]
        restart = np.where(header.restart > 0, header.restart, all_mcus)
        # Halved chroma is blended with its neighbour, which may lie in the next MCU.
        corner = files[_rows(t.LEFT)]
        first_mcu = np.maximum(corner - (factor - 1), 0) // (8 * factor)
        stop_mcu = np.minimum(_ceil(corner + files[_rows(t.REGION_WIDTH)] + (factor - 1), 8 * factor), mcus)
        files[_rows(t.WIDTH)] = size
        files[_rows(t.H)] = factor
        files[_rows(t.MCU_LEFT)] = first_mcu
        files[_rows(t.MCU_COLUMNS)] = stop_mcu - first_mcu
        files[_rows(t.QUANT, 3)] = (header.quant_y, header.quant_cb, header.quant_cr)
        files[_rows(t.HUFFMAN, 6)] = (header.dc_0, header.ac_0, header.dc_1, header.ac_1, header.dc_2, header.ac_2)
        files[t.COMPONENTS.value] = header.components
        files[t.RESTART.value] = restart
        files[t.PERIOD.value] = header.period
        files[t.SELECTORS.value] = header.selectors
        files[t.SCAN.value] = header.scan
        files[t.SCAN_SIZE.value] = np.diff(self._edges) - header.scan
        files[t.PER_MCU.value] = header.h * header.v + header.components - 1
        files[t.MCUS_ACROSS.value] = mcus[0]
        files[t.MCUS.value] = all_mcus
        files[t.SEGMENTS.value] = _ceil(all_mcus, restart)

    def _count_scratch(self, piece: int) -> Scratch:
        files = self._files
        views = self._views
        span = views[_rows(t.SPAN)]
        out = views[_rows(t.OUT)]
        return Scratch(
            pieces=_ceil(files[t.SCAN_SIZE.value], piece),
            segments=files[t.SEGMENTS.value],
            dc=files[t.MCUS.value] * files[t.PER_MCU.value],
            blocks=files[_rows(t.MCU_COLUMNS)].prod(axis=0) * files[t.PER_MCU.value],
            pixels=files[_rows(t.REGION_WIDTH)].prod(axis=0),
            between=np.where(views[t.VERTICAL_FIRST.value], span[0] * out[1], out[0] * span[1]),
            weights=((1 + views[_rows(t.TAPS)]) * out).sum(axis=0),
        )

    def _count_bytes(self, piece: int) -> Numbers:
        """Return each file's largest need in any stage. A stage frees its input once it is queued."""
        scratch = self._scratch
        first_views = self._view_edges[:-1]
        raw = np.diff(self._edges)
        # A block has 64 coefficients of two bytes, or 64 samples of one. Each DC value is kept with its running sum.
        coefficients = 128 * scratch.blocks + 8 * scratch.dc
        # There are six lookup tables of int16. A piece has its bytes, and 40 more for its state and its sums.
        entropy = raw + 12 * t.LOOKUP.value + (piece + 40) * scratch.pieces + 4 * scratch.segments + coefficients
        samples = raw + coefficients + 64 * scratch.blocks
        colour = 64 * scratch.blocks + 4 * scratch.pixels
        resize = 4 * (scratch.pixels + np.add.reduceat(scratch.between + scratch.weights, first_views))
        largest: Numbers = np.max([entropy, samples, colour, resize], axis=0)
        largest += _BYTES_FOR_A_VIEW * np.diff(self._view_edges)
        return largest

    def parts(self, budget: int) -> Iterator[FilePart]:
        """Yield all files that the budget has room for, in their order."""
        longest_side = np.maximum.reduceat(self._views[_rows(t.SCALED)].max(axis=0), self._view_edges[:-1])
        needed = np.where(longest_side < _MAX_SCALED_SIDE, self._bytes_needed, budget + 1)
        totals = np.cumsum(needed)
        start = 0
        while start < len(needed):
            stop = int(np.searchsorted(totals, totals[start] - needed[start] + budget, side="right"))
            if stop > start:
                yield self._part(slice(start, stop))
            start = max(stop, start + 1)

    def _part(self, its_files: slice) -> FilePart:
        its_views = slice(self._view_edges[its_files.start], self._view_edges[its_files.stop])
        *by_file, between, weights = self._scratch
        scratch = Scratch._make([*(counts[its_files] for counts in by_file), between[its_views], weights[its_views]])

        files = self._files[:, its_files].copy()
        file_starts = self._edges[its_files] - self._edges[its_files.start]
        for offsets in (files[_rows(t.SCAN, 1)], files[_rows(t.QUANT, 3)], files[_rows(t.HUFFMAN, 6)]):
            offsets += np.where(offsets > 0, file_starts, 0)
        files[t.FIRST_PIECE.value] = _starts(scratch.pieces)
        files[t.FIRST_SEGMENT.value] = _starts(scratch.segments)
        files[t.FIRST_DC.value] = _starts(scratch.dc)
        files[t.FIRST_BLOCK.value] = _starts(scratch.blocks)
        files[t.FIRST_PIXEL.value] = _starts(scratch.pixels)

        views = self._views[:, its_views].copy()
        file_of_view = self._file_of_view[its_views] - its_files.start
        views[t.FILE.value] = file_of_view
        views[t.ORIGIN.value] += files[t.FIRST_PIXEL.value, file_of_view]
        views[t.FIRST_BETWEEN.value] = _starts(scratch.between)
        views[t.FIRST_WEIGHT.value] = _starts(scratch.weights)
        views[t.FIRST_WEIGHT_Y.value] = views[t.FIRST_WEIGHT.value] + (1 + views[t.TAPS.value]) * views[t.OUT.value]

        owners = np.repeat(np.arange(len(scratch.pieces), dtype=np.int32), scratch.pieces)
        file_table, view_table = (np.ascontiguousarray(table.T, np.int32) for table in (files, views))
        return FilePart(its_files, file_table, view_table, owners, scratch, int(self._bytes_needed[its_files].sum()))
