"""The kernels of Pillow's resize: two passes in fixed point, with bytes between them."""

import triton
import triton.language as tl

from lit_prefetch.images._backends.triton.tables import (
    BAD_RANGE,
    FILE,
    FILE_ROW,
    FIRST_BETWEEN,
    FIRST_OUT,
    FIRST_WEIGHT,
    FLAGS,
    HOP,
    HOP_Y,
    LOW,
    MIRROR,
    NEAR_TIE,
    ORIGIN,
    OUT,
    OUT_Y,
    PLANAR,
    RADIUS,
    SCALED,
    SIZE,
    SPAN,
    SPAN_Y,
    START,
    TAPS,
    UPSIDE_DOWN,
    VERTICAL_FIRST,
    VIEW_ROW,
    clamp_to_byte,
    is_sound,
)

# Pillow takes its sines from the C library, and ours may differ in their last bits. That moves a Lanczos weight by
# less than a tenth of this, before it is rounded to a whole number.
_TIE_MARGIN = tl.constexpr(2.0**-24)


@triton.jit
def _sinc(x: tl.tensor) -> tl.tensor:
    """sin(pi x) / (pi x), for x of 0 or more. CUDA's own sine is not what Triton's interpreter would test."""
    whole = (x + 0.5).to(tl.int32)
    rest = x - whole.to(tl.float64)
    # A plain Python number may be rounded to a float32.
    angle = rest * tl.full([], 3.141592653589793, tl.float64)
    series = tl.zeros_like(x) + 1.0
    for n in tl.static_range(11, 0, -1):
        series = 1.0 - series * angle * angle * tl.full([], 1 / (2 * n * (2 * n + 1)), tl.float64)
    ratio = tl.where(whole == 0, 1.0, rest / tl.where(whole == 0, 1.0, x))
    return tl.where((whole & 1) == 1, -series, series) * ratio


@triton.jit
def _filter(tap: tl.tensor, centre: tl.tensor, inverse: tl.tensor, radius: tl.tensor) -> tl.tensor:
    x = tl.abs((tap.to(tl.float64) - centre + 0.5) * inverse)
    if radius == 3.0:
        value = _sinc(x) * _sinc(x / radius)
    else:
        cubic = tl.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5)
        value = tl.where(radius == 1.0, 1.0 - x, cubic)
    return tl.where(x < radius, value, 0.0)


@triton.jit
def write_weights(
    weights: tl.tensor, index: tl.tensor, count: tl.tensor, taps: tl.tensor, size: tl.tensor, scaled: tl.tensor,
    start: tl.tensor, low: tl.tensor, whole_radius: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Make Pillow's 22-bit weights for one axis: a row with each output's first input, and then a row for each tap.

    Outputs count from ``start``, and inputs from ``low``. Return which outputs have a weight that is nearly a tie.
    The doubles must be rounded as Pillow's are, so launch a kernel that uses this with ``enable_fp_fusion=False``.
    """
    radius = whole_radius.to(tl.float64)
    step = size.to(tl.float64) / scaled.to(tl.float64)
    spread = tl.where(step > 1.0, step, 1.0)
    inverse = 1.0 / spread
    reach = radius * spread
    centre = ((start + index).to(tl.float64) + 0.5) * step
    first = tl.maximum((centre - reach + 0.5).to(tl.int32), 0)
    stop = tl.minimum((centre + reach + 0.5).to(tl.int32), size)
    total = tl.zeros(index.shape, tl.float64)
    tap = 0
    while tap < taps:
        total += tl.where(first + tap < stop, _filter(first + tap, centre, inverse, radius), 0.0)
        tap += 1
    total = tl.where(total == 0.0, 1.0, total)
    tl.store(weights + index, first - low, mask=index < count)
    near_tie = index < 0
    tap = 0
    while tap < taps:
        share = tl.where(first + tap < stop, _filter(first + tap, centre, inverse, radius), 0.0) / total
        exact = share * 4194304.0 + tl.where(share < 0.0, -0.5, 0.5)
        near_tie |= (exact - _TIE_MARGIN).to(tl.int32) != (exact + _TIE_MARGIN).to(tl.int32)
        tap += 1
        tl.store(weights + index + tap * count, exact.to(tl.int32), mask=index < count)
    return near_tie & (index < count)


@triton.jit
def plan_weights(files: tl.tensor, views: tl.tensor, weights: tl.tensor, TILE: tl.constexpr) -> None:
    view = views + tl.program_id(1) * VIEW_ROW
    axis = tl.program_id(2)
    file = files + tl.load(view + FILE) * FILE_ROW
    if is_sound(file, BAD_RANGE):
        index = tl.program_id(0) * TILE + tl.arange(0, TILE)
        radius = tl.load(view + RADIUS)
        near_tie = write_weights(
            weights + tl.load(view + FIRST_WEIGHT + axis),
            index,
            tl.load(view + OUT + axis),
            tl.load(view + TAPS + axis),
            tl.load(view + SIZE + axis),
            tl.load(view + SCALED + axis),
            tl.load(view + START + axis),
            tl.load(view + LOW + axis),
            radius,
        )
        tl.atomic_or(file + FLAGS + index * 0, NEAR_TIE, mask=near_tie & (radius == 3))


@triton.jit
def weighted_sums(
    line: tl.tensor, hop: tl.tensor, weights: tl.tensor, index: tl.tensor, count: tl.tensor, taps: tl.tensor,
    real: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the three bytes of each output. Its inputs lie ``hop`` apart, along the ``line`` that begins there."""
    at = line + tl.load(weights + index, mask=real, other=0) * hop
    r = tl.full(index.shape, 1 << 21, tl.int32)
    g = r
    b = r
    tap = 0
    while tap < taps:
        tap += 1
        weight = tl.load(weights + (tap * count + index), mask=real, other=0)
        pixel = tl.load(at, mask=weight != 0, other=0)
        r += (pixel & 255) * weight
        g += ((pixel >> 8) & 255) * weight
        b += (pixel >> 16) * weight
        at += hop
    return clamp_to_byte(r >> 22), clamp_to_byte(g >> 22), clamp_to_byte(b >> 22)


@triton.jit
def resample(
    files: tl.tensor, views: tl.tensor, weights: tl.tensor, source: tl.tensor, target: tl.tensor,
    LAST: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Run one of the two passes. Which axis comes first differs from view to view.

    The first pass also turns the image upright. The last one flips it, and writes a byte for each channel.
    """
    view = views + tl.program_id(1) * VIEW_ROW
    if is_sound(files + tl.load(view + FILE) * FILE_ROW, BAD_RANGE):
        vertical_first = tl.load(view + VERTICAL_FIRST)
        out_width = tl.load(view + OUT)
        out_height = tl.load(view + OUT_Y)
        between_width = tl.where(vertical_first == 1, tl.load(view + SPAN), out_width)
        if LAST:
            axis = 1 - vertical_first
            width = out_width
            height = out_height
            pixels = source + tl.load(view + FIRST_BETWEEN)
            hop_x = 1
            hop_y = between_width
            out = target + tl.load(view + FIRST_OUT).to(tl.int64) * 3
            is_planar = tl.load(view + PLANAR) == 1
            pixel_stride = tl.where(is_planar, 1, 3)
            channel_stride = tl.where(is_planar, width * height, 1)
            mirror = tl.load(view + MIRROR) == 1
            upside_down = tl.load(view + UPSIDE_DOWN) == 1
        else:
            axis = vertical_first
            width = between_width
            height = tl.where(vertical_first == 1, out_height, tl.load(view + SPAN_Y))
            pixels = source + tl.load(view + ORIGIN)
            hop_x = tl.load(view + HOP)
            hop_y = tl.load(view + HOP_Y)
            out = target + tl.load(view + FIRST_BETWEEN)
        count = tl.where(axis == 0, out_width, out_height)
        hop = tl.where(axis == 0, hop_x, hop_y)
        its_weights = weights + tl.load(view + FIRST_WEIGHT + axis)
        taps = tl.load(view + TAPS + axis)
        start = tl.program_id(0) * TILE
        while start < width * height:
            number = start + tl.arange(0, TILE)
            real = number < width * height
            y = number // width
            x = number - y * width
            if LAST:
                x = tl.where(mirror, width - 1 - x, x)
                y = tl.where(upside_down, height - 1 - y, y)
            index = tl.where(axis == 0, x, y)
            line = pixels + tl.where(axis == 0, y * hop_y, x * hop_x)
            r, g, b = weighted_sums(line, hop, its_weights, index, count, taps, real)
            if LAST:
                to = out + number * pixel_stride
                tl.store(to, r.to(tl.uint8), mask=real)
                tl.store(to + channel_stride, g.to(tl.uint8), mask=real)
                tl.store(to + 2 * channel_stride, b.to(tl.uint8), mask=real)
            else:
                tl.store(out + number, r | (g << 8) | (b << 16), mask=real)
            start += tl.num_programs(0) * TILE
