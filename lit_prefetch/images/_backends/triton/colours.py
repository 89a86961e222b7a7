"""Pillow's arithmetic on one pixel. A pixel is an int32 with red in its low byte, so that reading one is one load.

Each float is rounded where Pillow rounds it, so launch a kernel that uses these with ``enable_fp_fusion=False``.
"""

import triton
import triton.language as tl

from lit_prefetch.images._backends.triton.tables import clamp_to_byte


@triton.jit
def channel(pixel: tl.tensor, number: tl.tensor) -> tl.tensor:
    return (pixel >> (8 * number)) & 255


@triton.jit
def to_byte(value: tl.tensor) -> tl.tensor:
    """Cut a float towards zero, and clip it."""
    return clamp_to_byte(value.to(tl.int32))


@triton.jit
def grey(pixel: tl.tensor) -> tl.tensor:
    return (channel(pixel, 0) * 19595 + channel(pixel, 1) * 38470 + channel(pixel, 2) * 7471 + 0x8000) >> 16


@triton.jit
def mix(other: tl.tensor, level: tl.tensor, factor: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    return to_byte(other.to(tl.float32) + factor * (level - other).to(tl.float32) + rounding)


@triton.jit
def blend(other: tl.tensor, pixel: tl.tensor, factor: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    result = tl.zeros_like(pixel)
    for c in tl.static_range(3):
        result |= mix(channel(other, c), channel(pixel, c), factor, rounding) << (8 * c)
    return result


@triton.jit
def look_up(pixel: tl.tensor, table: tl.tensor) -> tl.tensor:
    result = tl.zeros_like(pixel)
    for c in tl.static_range(3):
        result |= tl.load(table + 256 * c + channel(pixel, c)).to(tl.int32) << (8 * c)
    return result


@triton.jit
def _ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's ``/`` on float32 is approximate."""
    return tl.div_rn(a.to(tl.float32), tl.maximum(b, 1).to(tl.float32))


@triton.jit
def _times_255(share: tl.tensor) -> tl.tensor:
    """floor(share * 255) with no rounding, for a float32 from 0 to 1. Bits below 2^-31 cannot reach the result."""
    return ((share * 2147483648.0).to(tl.int64) * 255 >> 31).to(tl.int32)


@triton.jit
def _to_hsv(pixel: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pillow mixes floats and doubles here, and each rounding to float32 shows in some colours."""
    red = channel(pixel, 0)
    green = channel(pixel, 1)
    blue = channel(pixel, 2)
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    is_red = red == value
    is_green = green == value
    start = tl.where(is_red, 0, tl.where(is_green, 2, 4))
    before = _ratio(value - tl.where(is_red, blue, tl.where(is_green, red, green)), chroma)
    after = _ratio(value - tl.where(is_red, green, tl.where(is_green, blue, red)), chroma)
    sixths = (start.to(tl.float64) + before.to(tl.float64) - after.to(tl.float64)).to(tl.float32)
    # Pillow divides by 6. Multiplying gives the same byte for every colour, and dividing doubles is slow.
    turns = sixths.to(tl.float64) * tl.full([], 1 / 6, tl.float64)
    hue = tl.where(sixths < 0, turns + 1, turns).to(tl.float32)
    return _times_255(hue), _times_255(_ratio(chroma, value)), value


@triton.jit
def _from_hsv(hue: tl.tensor, saturation: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Pillow uses floats. These integers give the same bytes for every input."""
    sector = hue * 6 // 255 % 6
    within = hue * 6 % 255
    bottom = (value * (255 - saturation) + 127) // 255
    slope = (value * (65025 - saturation * tl.where(sector % 2 == 0, 255 - within, within)) + 32512) // 65025
    red = tl.where((sector == 0) | (sector == 5), value, tl.where((sector == 1) | (sector == 4), slope, bottom))
    green = tl.where((sector == 1) | (sector == 2), value, tl.where((sector == 0) | (sector == 3), slope, bottom))
    blue = tl.where((sector == 3) | (sector == 4), value, tl.where((sector == 2) | (sector == 5), slope, bottom))
    return red | (green << 8) | (blue << 16)


@triton.jit
def turn_hue(pixel: tl.tensor, shift: tl.tensor) -> tl.tensor:
    hue, saturation, value = _to_hsv(pixel)
    return _from_hsv((hue + shift) & 255, saturation, value)
