"""The kernels that run a ``Program``: Pillow's augmentations, and then each row's table and rectangles.

``jobs.py`` describes the words that they read. All lanes of a program take the same branch, and no program reads what
another one of its launch writes.
"""

import triton
import triton.language as tl

from lit_prefetch.images._backends.triton import jobs
from lit_prefetch.images._backends.triton.colours import blend, channel, grey, look_up, mix, to_byte, turn_hue
from lit_prefetch.images._backends.triton.resize import weighted_sums, write_weights

(
    RESIZE,
    AUTOCONTRAST,
    EQUALIZE,
    CONTRAST,
    TABLE,
    BRIGHTNESS,
    COLOUR,
    FILTER,
    HUE,
    BOX,
    FIXED,
    PICK,
    BILINEAR,
    BICUBIC,
) = (tl.constexpr(int(opcode)) for opcode in jobs.Opcode)
JOB_WORDS = tl.constexpr(jobs.JOB_WORDS)
OPCODE, SOURCE, TARGET, HEIGHT, WIDTH, NEW_HEIGHT, NEW_WIDTH, PARAMETERS = map(tl.constexpr, range(jobs.JOB_HEAD + 1))
ROW_WORDS = tl.constexpr(jobs.ROW_WORDS)
FIRST_PIXEL, AREA, FIRST_BUFFER, RESULT, FIRST_VALUE, FIRST_RECTANGLE, END = map(tl.constexpr, range(jobs.ROW_WORDS))
RECTANGLE_WORDS = tl.constexpr(jobs.RECTANGLE_WORDS)
TOP, BOTTOM, LEFT, RIGHT, VALUES, CHANNEL_STRIDE, ROW_STRIDE, COLUMN_STRIDE = map(
    tl.constexpr, range(jobs.RECTANGLE_WORDS)
)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _tap(image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor) -> tl.tensor:
    """Read a pixel, or the nearest one inside the image."""
    return tl.load(image + tl.minimum(tl.maximum(y, 0), height - 1) * width + tl.minimum(tl.maximum(x, 0), width - 1))


@triton.jit
def _filter(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor, numbers: tl.tensor
) -> tl.tensor:
    """``numbers`` has the offset and nine weights. Pillow adds three sums of three, from the bottom row up."""
    result = tl.zeros_like(x)
    for c in tl.static_range(3):
        total = tl.zeros(x.shape, tl.float32) + _float(numbers)
        for j in tl.static_range(3):
            weights = numbers + 3 * j + 1
            left = channel(_tap(image, x - 1, y + 1 - j, width, height), c).to(tl.float32) * _float(weights)
            middle = channel(_tap(image, x, y + 1 - j, width, height), c).to(tl.float32) * _float(weights + 1)
            right = channel(_tap(image, x + 1, y + 1 - j, width, height), c).to(tl.float32) * _float(weights + 2)
            total += left + middle + right
        result |= to_byte(total) << (8 * c)
    is_inside = (x > 0) & (x < width - 1) & (y > 0) & (y < height - 1)
    return tl.where(is_inside, result, _tap(image, x, y, width, height))


@triton.jit
def _box(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor, numbers: tl.tensor
) -> tl.tensor:
    """One pass of a blur, with weights of 24 bits."""
    down = tl.load(numbers)
    reach = tl.load(numbers + 1)
    inner = tl.load(numbers + 2).to(tl.uint32)
    outer = tl.load(numbers + 3).to(tl.uint32)
    red = tl.full(x.shape, 1 << 23, tl.uint32)
    green = red
    blue = red
    offset = -reach - 1
    while offset <= reach + 1:
        pixel = _tap(image, x + offset * (1 - down), y + offset * down, width, height)
        weight = tl.where(tl.abs(offset) <= reach, inner, outer)
        red += channel(pixel, 0).to(tl.uint32) * weight
        green += channel(pixel, 1).to(tl.uint32) * weight
        blue += channel(pixel, 2).to(tl.uint32) * weight
        offset += 1
    return ((red >> 24) | (green >> 24 << 8) | (blue >> 24 << 16)).to(tl.int32)


@triton.jit
def _resize(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, new_height: tl.tensor, new_width: tl.tensor,
    buffers: tl.tensor, numbers: tl.tensor,
) -> tl.tensor:  # fmt: skip
    is_down = tl.load(numbers) == 1
    line = image + tl.where(is_down, x, y * width)
    hop = tl.where(is_down, width, 1)
    index = tl.where(is_down, y, x)
    count = tl.where(is_down, new_height, new_width)
    weights = buffers + tl.load(numbers + 3)
    red, green, blue = weighted_sums(line, hop, weights, index, count, tl.load(numbers + 2), index < count)
    return red | (green << 8) | (blue << 16)


@triton.jit
def _nearest(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor, fill: tl.tensor
) -> tl.tensor:
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return tl.where(is_inside, tl.load(image + y * width + x, mask=is_inside, other=0), fill)


@triton.jit
def _cubic(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, t: tl.tensor) -> tl.tensor:
    """The coefficients are made in the taps' own type: integers across, and doubles down."""
    first = (c - a).to(tl.float64)
    second = (2 * (a - b) + c - d).to(tl.float64)
    third = (b - a - c + d).to(tl.float64)
    return b.to(tl.float64) + t * (first + t * (second + t * third))


@triton.jit
def _linear(a: tl.tensor, b: tl.tensor, t: tl.tensor) -> tl.tensor:
    return a.to(tl.float64) + (b - a).to(tl.float64) * t


@triton.jit
def _across(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, t: tl.tensor, width: tl.tensor, height: tl.tensor,
    c: tl.constexpr, CUBIC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    here = channel(_tap(image, x, y, width, height), c)
    right = channel(_tap(image, x + 1, y, width, height), c)
    if CUBIC:
        left = channel(_tap(image, x - 1, y, width, height), c)
        beyond = channel(_tap(image, x + 2, y, width, height), c)
        value = _cubic(left, here, right, beyond, t)
    else:
        value = _linear(here, right, t)
    return value


@triton.jit
def _interpolate(
    image: tl.tensor, x: tl.tensor, y: tl.tensor, width: tl.tensor, height: tl.tensor, numbers: tl.tensor,
    CUBIC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A bilinear or bicubic affine transform. It is in doubles, as float32 gets some bytes wrong."""
    matrix = (numbers + 1).to(tl.pointer_type(tl.float64))
    across = x.to(tl.float64) + 0.5
    down = y.to(tl.float64) + 0.5
    u = tl.load(matrix) * across + tl.load(matrix + 1) * down + tl.load(matrix + 2)
    v = tl.load(matrix + 3) * across + tl.load(matrix + 4) * down + tl.load(matrix + 5)
    is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    left = tl.floor(u - 0.5)
    top = tl.floor(v - 0.5)
    du = u - 0.5 - left
    dv = v - 0.5 - top
    i = left.to(tl.int32)
    j = top.to(tl.int32)
    result = tl.zeros_like(x)
    for c in tl.static_range(3):  # The compiler loads each tap once for the three channels.
        here = _across(image, i, j, du, width, height, c, CUBIC)
        below = _across(image, i, j + 1, du, width, height, c, CUBIC)
        if CUBIC:
            above = _across(image, i, j - 1, du, width, height, c, CUBIC)
            beyond = _across(image, i, j + 2, du, width, height, c, CUBIC)
            value = _cubic(above, here, below, beyond, dv)
        else:
            value = _linear(here, below, dv)
        result |= to_byte(value) << (8 * c)
    return tl.where(is_inside, result, tl.load(numbers))


@triton.jit(do_not_specialize_on_alignment=["pixels"])
def widen(words: tl.tensor, pixels: tl.tensor, buffers: tl.tensor, TILE: tl.constexpr) -> None:
    """Copy each row's view into its first buffer, where the three bytes of a pixel become one word."""
    row = words + tl.program_id(1) * ROW_WORDS
    area = tl.load(row + AREA)
    if tl.program_id(0) * TILE < area:
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        source = pixels + 3 * tl.load(row + FIRST_PIXEL).to(tl.int64)
        pixel = tl.zeros_like(at)
        for c in tl.static_range(3):
            pixel |= tl.load(source + 3 * at + c, mask=at < area, other=0).to(tl.int32) << (8 * c)
        tl.store(buffers + tl.load(row + FIRST_BUFFER) + at, pixel, mask=at < area)


@triton.jit
def _table_of_statistics(job: tl.tensor, buffers: tl.tensor, c: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """One program reads a whole image, and makes one channel's lookup table. So nothing is atomic, or cleared."""
    opcode = tl.load(job + OPCODE)
    image = buffers + tl.load(job + SOURCE)
    area = tl.load(job + HEIGHT) * tl.load(job + WIDTH)
    lanes = tl.arange(0, TILE)
    levels = tl.arange(0, 256)
    start = tl.zeros_like(area)
    if opcode == CONTRAST:
        sums = tl.zeros_like(lanes)
        while start < area:
            sums += grey(tl.load(image + start + lanes, mask=start + lanes < area, other=0))
            start += TILE
        mean = (2 * tl.sum(sums.to(tl.int64)) + area) // (2 * area)
        table = mix(mean.to(tl.int32), levels, _float(job + PARAMETERS), _float(job + PARAMETERS + 1))
    elif opcode == AUTOCONTRAST:
        lows = tl.full([TILE], 255, tl.int32)
        highs = tl.zeros_like(lanes)
        while start < area:
            level = channel(tl.load(image + tl.minimum(start + lanes, area - 1)), c)
            lows = tl.minimum(lows, level)
            highs = tl.maximum(highs, level)
            start += TILE
        low = tl.min(lows)
        high = tl.max(highs)
        span = tl.maximum(high - low, 1)
        scale = 255.0 / span.to(tl.float64)
        in_doubles = to_byte(levels.to(tl.float64) * scale - low.to(tl.float64) * scale)
        in_integers = tl.minimum(tl.maximum(levels - low, 0) * 255 // span, 255)
        stretched = tl.where(tl.load(job + PARAMETERS) != 0, in_integers, in_doubles)
        table = tl.where(high > low, stretched, levels)
    else:
        counts = tl.zeros_like(levels)
        while start < area:
            pixel = tl.load(image + start + lanes, mask=start + lanes < area, other=0)
            counts += tl.histogram(channel(pixel, c), 256).to(tl.int32)
            start += TILE
        counts -= tl.where(levels == 0, start - area, 0)  # Lanes past the end were counted as black.
        brightest = tl.max(tl.where(counts > 0, levels, 0))
        step = tl.sum(tl.where(levels == brightest, 0, counts)) // 255
        darker = tl.cumsum(counts, 0) - counts
        table = tl.where(step > 0, tl.minimum((step // 2 + darker) // tl.maximum(step, 1), 255), levels)
    return table


@triton.jit(do_not_specialize=["first_word"])
def make_tables(
    words: tl.tensor, first_word: tl.tensor, buffers: tl.tensor, tables: tl.tensor, TILE: tl.constexpr
) -> None:
    """Three programs make what a job needs before it can run: its lookup table, or the weights of its resize."""
    job = words + first_word + tl.program_id(1) * JOB_WORDS
    lanes = tl.program_id(0) * 256 + tl.arange(0, 256)
    if tl.load(job + OPCODE) == RESIZE:
        numbers = job + PARAMETERS
        down = tl.load(numbers)
        size = tl.load(job + WIDTH - down)
        count = tl.load(job + NEW_WIDTH - down)
        weights = buffers + tl.load(numbers + 3)
        start = tl.zeros_like(count)
        while start < count:
            write_weights(weights, start + lanes, count, tl.load(numbers + 2), size, count, 0, 0, tl.load(numbers + 1))
            start += 768
    else:
        table = _table_of_statistics(job, buffers, tl.program_id(0), TILE)
        tl.store(tables + 768 * tl.program_id(1) + lanes, table.to(tl.uint8))


@triton.jit(do_not_specialize=["first_word"])
def run_jobs(
    words: tl.tensor, first_word: tl.tensor, buffers: tl.tensor, tables: tl.tensor, TILE: tl.constexpr
) -> None:
    """One program makes a tile of one job."""
    job = words + first_word + tl.program_id(1) * JOB_WORDS
    new_height = tl.load(job + NEW_HEIGHT)
    new_width = tl.load(job + NEW_WIDTH)
    area = new_height * new_width
    if tl.program_id(0) * TILE < area:
        opcode = tl.load(job + OPCODE)
        image = buffers + tl.load(job + SOURCE)
        height = tl.load(job + HEIGHT)
        width = tl.load(job + WIDTH)
        numbers = job + PARAMETERS
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        if (opcode != RESIZE) & (opcode <= HUE):
            pixel = tl.load(image + at, mask=at < area, other=0)
            if opcode <= CONTRAST:
                result = look_up(pixel, tables + 768 * tl.program_id(1))
            elif opcode == TABLE:
                result = look_up(pixel, (words + tl.load(numbers)).to(tl.pointer_type(tl.uint8)))
            elif opcode == BRIGHTNESS:
                result = blend(tl.zeros_like(pixel), pixel, _float(numbers), _float(numbers + 1))
            elif opcode == COLOUR:
                result = blend(grey(pixel) * 0x010101, pixel, _float(numbers), _float(numbers + 1))
            elif opcode == FILTER:
                filtered = _filter(image, at % width, at // width, width, height, numbers + 2)
                result = blend(filtered, pixel, _float(numbers), _float(numbers + 1))
            else:
                result = turn_hue(pixel, tl.load(numbers))
        else:
            x = at % new_width
            y = tl.minimum(at // new_width, new_height - 1)
            if opcode == RESIZE:
                result = _resize(image, x, y, width, new_height, new_width, buffers, numbers)
            elif opcode == BOX:
                result = _box(image, x, y, width, height, numbers)
            elif opcode == FIXED:
                u = (tl.load(numbers + 1) * x + tl.load(numbers + 2) * y + tl.load(numbers + 3)) >> 16
                v = (tl.load(numbers + 4) * x + tl.load(numbers + 5) * y + tl.load(numbers + 6)) >> 16
                result = _nearest(image, u, v, width, height, tl.load(numbers))
            elif opcode == PICK:
                picks = words + tl.load(numbers + 1)
                u = tl.load(picks + x)
                v = tl.load(picks + new_width + y)
                result = _nearest(image, u, v, width, height, tl.load(numbers))
            elif opcode == BILINEAR:
                result = _interpolate(image, x, y, width, height, numbers, False)
            else:
                result = _interpolate(image, x, y, width, height, numbers, True)
        tl.store(buffers + tl.load(job + TARGET) + at, result, mask=at < area)


@triton.jit(
    do_not_specialize=["width", "area", "channel_stride", "pixel_stride"],
    do_not_specialize_on_alignment=["values", "out"],
)
def write_rows(
    words: tl.tensor, buffers: tl.tensor, values: tl.tensor, out: tl.tensor,
    width: tl.tensor, area: tl.tensor, channel_stride: tl.tensor, pixel_stride: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Look each byte up in its row's table, and paste the rectangles. It only moves values, so any dtype is exact."""
    row = words + tl.program_id(1) * ROW_WORDS
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    has_pixel = (at < area) & (tl.load(row + AREA) > 0)
    pixel = tl.load(buffers + tl.load(row + RESULT) + at, mask=has_pixel, other=0)
    table = values + tl.load(row + FIRST_VALUE)
    red = tl.load(table + channel(pixel, 0))
    green = tl.load(table + 256 + channel(pixel, 1))
    blue = tl.load(table + 512 + channel(pixel, 2))
    word = tl.load(row + FIRST_RECTANGLE)
    while word < tl.load(row + END):
        box = words + word
        y = at // width - tl.load(box + TOP)
        x = at % width - tl.load(box + LEFT)
        is_inside = (y >= 0) & (at // width < tl.load(box + BOTTOM)) & (x >= 0) & (at % width < tl.load(box + RIGHT))
        value = values + tl.load(box + VALUES) + y * tl.load(box + ROW_STRIDE) + x * tl.load(box + COLUMN_STRIDE)
        plane = tl.load(box + CHANNEL_STRIDE)
        red = tl.load(value, mask=is_inside, other=red)
        green = tl.load(value + plane, mask=is_inside, other=green)
        blue = tl.load(value + 2 * plane, mask=is_inside, other=blue)
        word += RECTANGLE_WORDS
    place = out + tl.program_id(1).to(tl.int64) * 3 * area + at * pixel_stride
    tl.store(place, red, mask=at < area)
    tl.store(place + channel_stride, green, mask=at < area)
    tl.store(place + 2 * channel_stride, blue, mask=at < area)
