"""The two tables of int32 that describe a batch to the kernels. Each name is the number of a column.

A kernel can read only globals that are ``constexpr``. Where a column has a ``_Y`` twin, the twin comes next.
"""

import triton
import triton.language as tl

# A row for each file.
FILE_ROW = tl.constexpr(37)
(
    FLAGS,
    # From `JpegHeader`. Offsets count from the first file's start. Three QUANT and six HUFFMAN columns follow in turn.
    WIDTH, HEIGHT, COMPONENTS, H, V, RESTART, PERIOD, SELECTORS, SCAN, SCAN_SIZE,
    QUANT, QUANT_CB, QUANT_CR, HUFFMAN, AC_0, DC_1, AC_1, DC_2, AC_2,
    # The blocks of an MCU, the MCUs of a row and of the image, and the segments between restart markers.
    PER_MCU, MCUS_ACROSS, MCUS, SEGMENTS,
    # The pixels that its views need, and the MCUs that those need.
    LEFT, TOP, REGION_WIDTH, REGION_HEIGHT, MCU_LEFT, MCU_TOP, MCU_COLUMNS, MCU_ROWS,
    # Where its share of each scratch array begins.
    FIRST_PIECE, FIRST_SEGMENT, FIRST_DC, FIRST_BLOCK, FIRST_PIXEL,
) = map(tl.constexpr, range(FILE_ROW.value))  # fmt: skip

# A row for each view. Its x and y are those of the upright image.
VIEW_ROW = tl.constexpr(27)
(
    FILE,
    # The decoded pixels that it reads: the first one, the distance to the next along each axis, and their number.
    ORIGIN, HOP, HOP_Y, SPAN, SPAN_Y,
    # The box's size before and after the resize, and where in the box those pixels begin.
    SIZE, SIZE_Y, SCALED, SCALED_Y, LOW, LOW_Y,
    # The part of the resized box that is kept.
    START, START_Y, OUT, OUT_Y,
    RADIUS, TAPS, TAPS_Y, VERTICAL_FIRST, MIRROR, UPSIDE_DOWN,
    # Where its share of each scratch array begins.
    FIRST_WEIGHT, FIRST_WEIGHT_Y, FIRST_BETWEEN,
    # Its place in the result, in pixels, and whether the channels lie apart there.
    FIRST_OUT, PLANAR,
) = map(tl.constexpr, range(VIEW_ROW.value))  # fmt: skip

# The bits of FLAGS, in the order of the kernels that set them. The CPU redoes a file that has any.
BAD_MARKER, UNSETTLED, BAD_STREAM, BAD_RANGE, NEAR_TIE = map(tl.constexpr, (1, 2, 4, 8, 16))

# The entries of a Huffman lookup table.
LOOKUP = tl.constexpr(17 * 128)


@triton.jit
def is_sound(file: tl.tensor, BEFORE: tl.constexpr) -> tl.tensor:
    """Whether the file has no flag below ``BEFORE``.

    A bit that the running kernel may set must not steer it. Its warps could then disagree, and wait at different
    barriers.
    """
    return (tl.load(file + FLAGS) & (BEFORE - 1)) == 0


@triton.jit
def clamp_to_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), 255)
