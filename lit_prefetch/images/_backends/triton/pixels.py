"""The kernels that turn DCT coefficients into RGB pixels, with libjpeg's rounding."""

import triton
import triton.language as tl

from lit_prefetch.images._backends.triton.tables import (
    BAD_RANGE,
    COMPONENTS,
    FILE_ROW,
    FIRST_BLOCK,
    FIRST_DC,
    FIRST_PIXEL,
    FLAGS,
    HEIGHT,
    LEFT,
    MCU_COLUMNS,
    MCU_LEFT,
    MCU_ROWS,
    MCU_TOP,
    MCUS,
    MCUS_ACROSS,
    PER_MCU,
    QUANT,
    REGION_HEIGHT,
    REGION_WIDTH,
    RESTART,
    TOP,
    WIDTH,
    H,
    V,
    clamp_to_byte,
    is_sound,
)


@triton.jit
def _transform(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor, x5: tl.tensor, x6: tl.tensor,
    x7: tl.tensor, SHIFT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One pass of libjpeg's accurate integer IDCT, with its butterflies multiplied out. Only the last step rounds."""
    plus = ((x0 + x4) << 13) + (1 << (SHIFT - 1))
    minus = ((x0 - x4) << 13) + (1 << (SHIFT - 1))
    outer = x2 * 10703 + x6 * 4433
    inner = x2 * 4433 - x6 * 10704
    even0 = plus + outer
    even1 = minus + inner
    even2 = minus - inner
    even3 = plus - outer
    odd0 = x1 * 11363 + x3 * 9633 + x5 * 6437 + x7 * 2260
    odd1 = x1 * 9633 - x3 * 2259 - x5 * 11362 - x7 * 6436
    odd2 = x1 * 6437 - x3 * 11362 + x5 * 2261 + x7 * 9633
    odd3 = x1 * 2260 - x3 * 6436 + x5 * 9633 - x7 * 11363
    return (
        (even0 + odd0) >> SHIFT, (even1 + odd1) >> SHIFT, (even2 + odd2) >> SHIFT, (even3 + odd3) >> SHIFT,
        (even3 - odd3) >> SHIFT, (even2 - odd2) >> SHIFT, (even1 - odd1) >> SHIFT, (even0 - odd0) >> SHIFT,
    )  # fmt: skip


@triton.jit
def _transpose(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor, x5: tl.tensor, x6: tl.tensor,
    x7: tl.tensor, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Eight neighbouring lanes hold a block's columns, and afterwards its rows."""
    joined = tl.join(tl.join(tl.join(x0, x4), tl.join(x2, x6)), tl.join(tl.join(x1, x5), tl.join(x3, x7)))
    turned = tl.reshape(tl.permute(tl.reshape(joined, [TILE // 8, 8, 8]), (0, 2, 1)), [TILE, 2, 2, 2])
    even, odd = tl.split(turned)
    y04, y26 = tl.split(even)
    y15, y37 = tl.split(odd)
    y0, y4 = tl.split(y04)
    y2, y6 = tl.split(y26)
    y1, y5 = tl.split(y15)
    y3, y7 = tl.split(y37)
    return y0, y1, y2, y3, y4, y5, y6, y7


@triton.jit
def _beyond(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor, x5: tl.tensor, x6: tl.tensor,
    x7: tl.tensor, LIMIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Non-zero where any value is outside [-LIMIT, LIMIT), for a power of two."""
    merged = (x0 + LIMIT) | (x1 + LIMIT) | (x2 + LIMIT) | (x3 + LIMIT)
    return (merged | (x4 + LIMIT) | (x5 + LIMIT) | (x6 + LIMIT) | (x7 + LIMIT)) & (-2 * LIMIT)


@triton.jit
def _zigzag(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Where the file keeps a block's coefficient."""
    diagonal = row + column
    along = tl.where((diagonal & 1) == 1, row, column)
    from_start = diagonal * (diagonal + 1) // 2 + along
    from_end = 56 - (14 - diagonal) * (15 - diagonal) // 2 + along
    return tl.where(diagonal < 8, from_start, from_end)


@triton.jit
def _dequantised(block: tl.tensor, quant: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    at = _zigzag(row, column)
    return tl.load(block + at, mask=mask, other=0).to(tl.int32) * tl.load(quant + at).to(tl.int32)


@triton.jit
def _four_samples(x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor) -> tl.tensor:
    low = clamp_to_byte(x0 + 128) | (clamp_to_byte(x1 + 128) << 8)
    return low | (clamp_to_byte(x2 + 128) << 16) | (clamp_to_byte(x3 + 128) << 24)


@triton.jit
def inverse_dct(
    raw: tl.tensor, files: tl.tensor, coefficients: tl.tensor, dc_sums: tl.tensor, samples: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The blocks that were kept become a plane for each component. ``samples`` is seen as int64, a block's row."""
    file = files + tl.program_id(1) * FILE_ROW
    component = tl.program_id(2)
    if is_sound(file, BAD_RANGE) & (component < tl.load(file + COMPONENTS)):
        luma = tl.load(file + H) * tl.load(file + V)
        # Sampling factors are 1 or 2, so these are both shifts and masks.
        h = tl.where(component == 0, tl.load(file + H) - 1, 0)
        v = tl.where(component == 0, tl.load(file + V) - 1, 0)
        ahead = tl.where(component == 0, 0, luma + component - 1)  # The blocks of earlier components in an MCU.
        columns = tl.load(file + MCU_COLUMNS)
        rows = tl.load(file + MCU_ROWS)
        across = tl.load(file + MCUS_ACROSS)
        per_mcu = tl.load(file + PER_MCU)
        restart = tl.load(file + RESTART)
        left = tl.load(file + MCU_LEFT)
        top = tl.load(file + MCU_TOP)
        first_block = tl.load(file + FIRST_BLOCK)
        width = columns << h
        total = (columns * rows) << (h + v)
        plane = samples + (first_block + ahead * columns * rows) * 8
        sums = dc_sums + (tl.load(file + FIRST_DC) + ahead * tl.load(file + MCUS))
        quant = raw + tl.load(file + QUANT + component)
        lane = tl.arange(0, TILE)
        line = lane & 7
        beyond = tl.zeros([TILE], tl.int32)
        start = tl.program_id(0) * (TILE // 8)
        while start < total:
            number = start + (lane >> 3)
            real = number < total
            y = number // width
            x = number - y * width
            kept_mcu = (y >> v) * columns + (x >> h)
            part = ((y & v) << h) + (x & h)
            block = coefficients + (first_block + kept_mcu * per_mcu + ahead + part) * 64
            mcu = (top + (y >> v)) * across + left + (x >> h)
            corner = real & (line == 0)
            dc = tl.load(sums + (mcu << (h + v)) + part + 1, mask=corner, other=0)
            dc -= tl.load(sums + ((mcu - mcu % restart) << (h + v)), mask=corner, other=0)
            x0 = _dequantised(block, quant, 0, line, real) + dc * tl.load(quant).to(tl.int32)
            x1 = _dequantised(block, quant, 1, line, real)
            x2 = _dequantised(block, quant, 2, line, real)
            x3 = _dequantised(block, quant, 3, line, real)
            x4 = _dequantised(block, quant, 4, line, real)
            x5 = _dequantised(block, quant, 5, line, real)
            x6 = _dequantised(block, quant, 6, line, real)
            x7 = _dequantised(block, quant, 7, line, real)
            # Within these limits libjpeg's C and its 16-bit SIMD neither wrap nor saturate, and so agree.
            beyond |= ((dc + 8192) & -16384) | _beyond(x0, x1, x2, x3, x4, x5, x6, x7, 8192)
            x0, x1, x2, x3, x4, x5, x6, x7 = _transform(x0, x1, x2, x3, x4, x5, x6, x7, 11)
            beyond |= _beyond(x0, x1, x2, x3, x4, x5, x6, x7, 16384)
            x0, x1, x2, x3, x4, x5, x6, x7 = _transpose(x0, x1, x2, x3, x4, x5, x6, x7, TILE)
            x0, x1, x2, x3, x4, x5, x6, x7 = _transform(x0, x1, x2, x3, x4, x5, x6, x7, 18)
            beyond |= _beyond(x0, x1, x2, x3, x4, x5, x6, x7, 512)
            low = _four_samples(x0, x1, x2, x3).to(tl.uint32).to(tl.int64)
            high = _four_samples(x4, x5, x6, x7).to(tl.int64)
            tl.store(plane + ((y * 8 + line) * width + x), low | (high << 32), mask=real)
            start += tl.num_programs(0) * (TILE // 8)
        tl.atomic_or(file + FLAGS + lane * 0, BAD_RANGE, mask=beyond != 0)


@triton.jit
def _blend(
    plane: tl.tensor, near_row: tl.tensor, far_row: tl.tensor, near: tl.tensor, far: tl.tensor, bias: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """libjpeg's fancy upsampling: 3/4 of the nearer sample and 1/4 of the farther, along both axes."""
    a = tl.load(plane + (near_row + near), mask=mask, other=0).to(tl.int32)
    b = tl.load(plane + (near_row + far), mask=mask, other=0).to(tl.int32)
    c = tl.load(plane + (far_row + near), mask=mask, other=0).to(tl.int32)
    d = tl.load(plane + (far_row + far), mask=mask, other=0).to(tl.int32)
    return (9 * a + 3 * (b + c) + d + bias) >> 4


@triton.jit
def to_rgb(files: tl.tensor, samples: tl.tensor, pixels: tl.tensor, TILE: tl.constexpr) -> None:
    """Make the region that a file's views need, as one int32 for each pixel."""
    file = files + tl.program_id(1) * FILE_ROW
    if is_sound(file, BAD_RANGE):
        h = tl.load(file + H) - 1
        v = tl.load(file + V) - 1
        coloured = tl.load(file + COMPONENTS) == 3
        # These count chroma samples.
        stride = tl.load(file + MCU_COLUMNS) * 8
        left = tl.load(file + MCU_LEFT) * 8
        top = tl.load(file + MCU_TOP) * 8
        area = stride * tl.load(file + MCU_ROWS) * 8
        last_x = (tl.load(file + WIDTH) - 1) >> h
        last_y = (tl.load(file + HEIGHT) - 1) >> v
        luma = samples + tl.load(file + FIRST_BLOCK) * 64
        blue = luma + (area << (h + v))
        fancy = ((h == 0) | (last_x > 1)).to(tl.int32)  # Halved rows of one or two samples are only repeated.
        width = tl.load(file + REGION_WIDTH)
        first_x = tl.load(file + LEFT)
        first_y = tl.load(file + TOP)
        total = width * tl.load(file + REGION_HEIGHT)
        target = pixels + tl.load(file + FIRST_PIXEL)
        start = tl.program_id(0) * TILE
        while start < total:
            number = start + tl.arange(0, TILE)
            real = number < total
            row = number // width
            x = first_x + number - row * width
            y = first_y + row
            grey = tl.load(luma + ((y - (top << v)) * (stride << h) + x - (left << h)), mask=real, other=0)
            near_row = ((y >> v) - top) * stride
            near = (x >> h) - left
            if h + v == 0:
                cb = tl.load(blue + (near_row + near), mask=real & coloured, other=128).to(tl.int32)
                cr = tl.load(blue + (area + near_row + near), mask=real & coloured, other=128).to(tl.int32)
            else:
                far = tl.minimum(tl.maximum((x >> h) + (2 * (x & 1) - 1) * (h & fancy), 0), last_x) - left
                far_y = tl.minimum(tl.maximum((y >> v) + (2 * (y & 1) - 1) * (v & fancy), 0), last_y)
                bias = tl.where(h + v == 2, 8 - (x & 1), 4 + 4 * ((x & h) | (y & v)))
                cb = _blend(blue, near_row, (far_y - top) * stride, near, far, bias, real)
                cr = _blend(blue + area, near_row, (far_y - top) * stride, near, far, bias, real)
            level = (grey.to(tl.int32) << 16) + 32768
            cb -= 128
            cr -= 128
            r = clamp_to_byte((level + 91881 * cr) >> 16)
            g = clamp_to_byte((level - 22554 * cb - 46802 * cr) >> 16)
            b = clamp_to_byte((level + 116130 * cb) >> 16)
            tl.store(target + number, r | (g << 8) | (b << 16), mask=real)
            start += tl.num_programs(0) * TILE
