"""Turn the plans of a batch's rows into a table for the augmentation kernels. Workers do this, without Triton.

A job is one pass over one image. Round r runs the r-th job of every row that has one, so the number of launches
depends only on the longest chain. Each row has two buffers of scratch memory, and its jobs write to them in turn.
"""

import functools
import math
import pickle
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._augmentations import (
    Affine,
    Blend,
    Blur,
    Hue,
    LookUp,
    ResizePass,
    Step,
    Stretch,
    size_after,
    sizes_along,
)
from lit_prefetch.images._plan import RADII, Rectangle, RowPlan

# The most pixels of an image before or after a step, and its longest side.
MAX_PIXELS = 1 << 24
MAX_SIDE = 1 << 14
# Pillow's nearest transform computes in 16.16 fixed point below this, and in doubles above.
_FIXED_POINT_LIMIT = 32767
# CUDA's limit on the second side of a grid.
_MAX_ROWS = 65535
# The most pixels in the buffers of one part. Each takes four bytes.
SCRATCH_PIXELS = 1 << 27


class Opcode(IntEnum):
    # These four first need a table: the weights of a resize, or one that follows from the whole image.
    RESIZE = 0
    AUTOCONTRAST = 1
    EQUALIZE = 2
    CONTRAST = 3
    # These, and the three before them, start from the pixel in the same place.
    TABLE = 4
    BRIGHTNESS = 5
    COLOUR = 6
    FILTER = 7
    HUE = 8
    # These read other pixels.
    BOX = 9
    FIXED = 10
    PICK = 11
    BILINEAR = 12
    BICUBIC = 13


# A job's words: its opcode, where its source and its target begin, the source's height and width, and the target's.
# Its parameters follow. One that is a double has an even place.
JOB_HEAD = 7
JOB_WORDS = 20
# A row's words: its first pixel among the views, their number, where its first buffer and its result begin,
# where its table begins, and the words at which its rectangles begin and end.
ROW_WORDS = 7
RECTANGLE_WORDS = len(Rectangle._fields)
_ROW = struct.Struct(f"<{ROW_WORDS}i")
_RECTANGLE = struct.Struct(f"<{RECTANGLE_WORDS}i")


def _job_format(parameters: str) -> struct.Struct:
    fields = f"<{JOB_HEAD}i{parameters}"
    return struct.Struct(f"{fields}{4 * JOB_WORDS - struct.calcsize(fields)}x")


_FORMATS = {
    # Whether it runs down, its filter's radius, the inputs of an output, and where its weights go among the buffers.
    Opcode.RESIZE: _job_format("4i"),
    # Whether it works in integers.
    Opcode.AUTOCONTRAST: _job_format("i"),
    Opcode.EQUALIZE: _job_format(""),
    # The factor, and what is added before the result is truncated to a byte.
    Opcode.CONTRAST: _job_format("2f"),
    Opcode.BRIGHTNESS: _job_format("2f"),
    Opcode.COLOUR: _job_format("2f"),
    # The word at which the table begins.
    Opcode.TABLE: _job_format("i"),
    # A blend's factor and rounding, then the offset and nine weights.
    Opcode.FILTER: _job_format("12f"),
    # The shift.
    Opcode.HUE: _job_format("i"),
    # Whether it runs down, how far the box reaches, the weight of a pixel inside it, and of one just outside.
    Opcode.BOX: _job_format("4i"),
    # The fill and the matrix.
    Opcode.FIXED: _job_format("7i"),
    Opcode.BILINEAR: _job_format("i6d"),
    Opcode.BICUBIC: _job_format("i6d"),
    # The fill, and the word at which the source of each column, and then of each row, begins.
    Opcode.PICK: _job_format("2i"),
}
_OPCODES = {
    "autocontrast": Opcode.AUTOCONTRAST,
    "equalize": Opcode.EQUALIZE,
    "contrast": Opcode.CONTRAST,
    "brightness": Opcode.BRIGHTNESS,
    "colour": Opcode.COLOUR,
}
# An opcode and its parameters.
_Job = tuple[Opcode, Sequence[float]]


class Round(NamedTuple):
    first_word: int
    jobs: int
    # So many of its first jobs need a table.
    jobs_with_tables: int
    largest_area: int


class RowPart(NamedTuple):
    """Rows that are made together. Their words come first, in order."""

    rows: range
    words: bytes
    rounds: list[Round]
    largest_area: int
    scratch_pixels: int


class Program(NamedTuple):
    parts: list[RowPart]
    # The kinds of all its steps.
    kinds: frozenset[str]
    # The plans, which only the CPU would read.
    pickled_rows: bytes

    def rows(self) -> list[RowPlan]:
        rows: list[RowPlan] = pickle.loads(self.pickled_rows)
        return rows


def fits_fixed_point(step: Affine) -> bool:
    a, b, c, d, e, f = step.matrix
    height, width = step.size
    across = abs(a) * width + abs(b) * height + abs(c)
    down = abs(d) * width + abs(e) * height + abs(f)
    return max(across, down) < _FIXED_POINT_LIMIT


@functools.cache
def _blend_rounding() -> float:
    """Return what to add to a blend before it is truncated. Pillow 13.1 rounds, and earlier versions truncate."""
    three_quarters = Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.75)
    return 0.5 if three_quarters.getpixel((0, 0)) == 1 else 0.0


@functools.cache
def _stretches_in_integers() -> bool:
    """Before Pillow 13.1, autocontrast works in doubles, which take the top of this range to 254."""
    stretched = ImageOps.autocontrast(Image.frombytes("L", (2, 1), bytes([0, 25])))
    return stretched.getpixel((1, 0)) == 255


def _box(deviation: float) -> tuple[int, int, int]:
    """Return the box, of which three passes stand for a Gaussian. Pillow works it out in float32."""
    single = np.float32
    variance = single(deviation) * single(deviation) / single(3)
    whole = single(math.floor((float(single(math.sqrt(12.0 * float(variance) + 1.0))) - 1.0) / 2.0))
    one = single(1)
    above = (whole + whole + one) * (whole * (whole + one) - single(3) * variance)
    below = single(6) * (variance - (whole + one) * (whole + one))
    radius = whole + above / below
    reach = int(radius)
    inner = int(single(1 << 24) / (radius + radius + one))
    return reach, inner, ((1 << 24) - (2 * reach + 1) * inner) // 2


def _picks(start: float, step: float, count: int, limit: int) -> bytes:
    """Return the source of each column, or -1. Pillow adds the step again and again, and so must we."""
    terms = np.full(count, float(step))
    terms[0] = start + step * 0.5
    places = np.add.accumulate(terms)
    return np.where((places < 0) | (places >= limit), -1, places).astype("<i4").tobytes()


class _Compiler:
    def __init__(self, rows: range) -> None:
        self._rows = rows
        self._words = bytearray(_ROW.size * len(rows))
        self._places: dict[bytes, int] = {}
        # For each round: its jobs that need a table, the others, and the area of each.
        self._rounds: list[tuple[list[bytes], list[bytes], list[int]]] = []
        self._largest_area = 1
        self._scratch_pixels = 0

    def _put(self, data: bytes) -> int:
        """Return the word at which ``data`` begins. Equal data is kept once."""
        if data not in self._places:
            self._places[data] = len(self._words) // 4
            self._words += data
        return self._places[data]

    def _affine(self, step: Affine, source: Size) -> _Job:
        fill = int.from_bytes(step.fill, "little")
        if step.resample:
            return Opcode.BICUBIC if step.resample == 3 else Opcode.BILINEAR, (fill, *step.matrix)
        a, b, c, d, e, f = step.matrix
        # With no shear Pillow adds doubles. Fixed point gives the same only if neither way rounds.
        if b == d == 0 and any(value * 32768 % 1 for value in step.matrix):
            picks = _picks(c, a, step.size[1], source[1]) + _picks(f, e, step.size[0], source[0])
            return Opcode.PICK, (fill, self._put(picks))
        centred = (a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5)
        return Opcode.FIXED, (fill, *[math.floor(value * 65536.0 + 0.5) for value in centred])

    def _resize(self, step: ResizePass, source: Size) -> _Job:
        is_down = step.size[0] != source[0]
        axis = 0 if is_down else 1
        size = source[axis]
        count = step.size[axis]
        radius = RADII[step.interpolation]
        taps = min(size, 2 * radius * max(size, count) // count + 1)
        first_weight = self._scratch_pixels
        self._scratch_pixels += (1 + taps) * count
        return Opcode.RESIZE, (is_down, radius, taps, first_weight)

    def _jobs(self, step: Step, source: Size) -> Sequence[_Job]:
        if isinstance(step, Affine):
            return [self._affine(step, source)]
        if isinstance(step, ResizePass):
            return [self._resize(step, source)]
        if isinstance(step, LookUp):
            return [(Opcode.TABLE, [self._put(step.table)])]
        if isinstance(step, Stretch):
            if step.kind == "autocontrast":
                return [(Opcode.AUTOCONTRAST, [_stretches_in_integers()])]
            return [(_OPCODES[step.kind], ())]
        if isinstance(step, Hue):
            return [(Opcode.HUE, [step.shift])]
        if isinstance(step, Blur):
            across = _box(step.across)
            down = across if step.down == step.across else _box(step.down)
            return [(Opcode.BOX, (0, *across))] * 3 + [(Opcode.BOX, (1, *down))] * 3
        assert isinstance(step, Blend)
        if step.kernel is None:
            return [(_OPCODES[step.kind], [step.factor, _blend_rounding()])]
        weights: Any = np.array(step.kernel.weights, np.float32) / np.float32(step.kernel.divisor)
        offset = float(np.float32(step.kernel.offset)) + 0.5
        return [(Opcode.FILTER, (step.factor, _blend_rounding(), offset, *weights.tolist()))]

    def add(self, number: int, row: RowPlan, capacity: int) -> None:
        first_buffer = source = self._scratch_pixels
        target = source + capacity
        self._scratch_pixels += 2 * capacity if row.steps else capacity
        size = row.size
        jobs_done = 0
        for step in row.steps:
            new_size = size_after(size, step)
            for opcode, parameters in self._jobs(step, size):
                if jobs_done == len(self._rounds):
                    self._rounds.append(([], [], []))
                with_tables, others, areas = self._rounds[jobs_done]
                job = _FORMATS[opcode].pack(opcode, source, target, *size, *new_size, *parameters)
                (with_tables if opcode <= Opcode.CONTRAST else others).append(job)
                areas.append(new_size[0] * new_size[1])
                source, target = target, source
                jobs_done += 1
            size = new_size
        first_word = len(self._words) // 4
        for rectangle in row.rectangles:
            self._words += _RECTANGLE.pack(*rectangle)
        area = row.size[0] * row.size[1]
        self._largest_area = max(self._largest_area, area)
        words = (row.first_pixel, area, first_buffer, source, row.first_value, first_word, len(self._words) // 4)
        _ROW.pack_into(self._words, _ROW.size * (number - self._rows.start), *words)

    def part(self) -> RowPart:
        words = self._words
        words += bytes(-len(words) % 8)  # Jobs hold doubles.
        rounds = []
        for with_tables, others, areas in self._rounds:
            rounds.append(Round(len(words) // 4, len(areas), len(with_tables), max(areas)))
            words += b"".join(with_tables + others)
        return RowPart(self._rows, bytes(words), rounds, self._largest_area, self._scratch_pixels)


def _capacity(row: RowPlan) -> int:
    if not row.steps:
        return row.size[0] * row.size[1]
    return max(height * width for height, width in sizes_along(row.size, row.steps))


def compile_rows(rows: Sequence[RowPlan]) -> Program:
    capacities = list(map(_capacity, rows))
    totals = 2 * np.cumsum([0, *capacities])
    parts = []
    start = 0
    while start < len(rows):
        stop = int(np.searchsorted(totals, totals[start] + SCRATCH_PIXELS, side="right")) - 1
        numbers = range(start, min(max(stop, start + 1), start + _MAX_ROWS))
        compiler = _Compiler(numbers)
        for number in numbers:
            compiler.add(number, rows[number], capacities[number])
        parts.append(compiler.part())
        start = numbers.stop
    return Program(parts, frozenset(step.kind for row in rows for step in row.steps), pickle.dumps(rows))
