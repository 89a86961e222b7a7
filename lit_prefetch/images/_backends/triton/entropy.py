"""The kernels that turn a scan's bits into DCT coefficients.

A Huffman code has no marks between its symbols. So a scan is cut into *pieces* of a fixed number of bytes, and one
lane decodes each from a guessed *state*: the bits to skip, the place in the block, and the place in the MCU. A wrong
guess soon falls into step. A *segment* is the bits between two restart markers, or the whole scan.

Loops of a length that is known only at run time use ``while``, as Triton 3.6's interpreter cannot give a tensor to
``range``.
"""

import triton
import triton.language as tl

from lit_prefetch.images._backends.triton.tables import (
    BAD_MARKER,
    BAD_STREAM,
    FILE_ROW,
    FIRST_BLOCK,
    FIRST_DC,
    FIRST_PIECE,
    FIRST_SEGMENT,
    FLAGS,
    HUFFMAN,
    LOOKUP,
    MCU_COLUMNS,
    MCU_LEFT,
    MCU_ROWS,
    MCU_TOP,
    MCUS,
    MCUS_ACROSS,
    PER_MCU,
    PERIOD,
    RESTART,
    SCAN,
    SCAN_SIZE,
    SEGMENTS,
    SELECTORS,
    UNSETTLED,
    H,
    V,
    is_sound,
)


@triton.jit
def build_lookups(raw: tl.tensor, files: tl.tensor, lookups: tl.tensor, TILE: tl.constexpr) -> None:
    """Make tables in which one load decodes any code.

    Long codes start with many ones. So the next 16 bits are inverted and turned into a float, whose exponent and top
    7 mantissa bits are the index. That tells apart all the codes of a table that has no unused room.

    An entry holds the bits to consume (5 bits), how many of them are the value (4), and the step along the block (7).
    A step of 64 ends the block, and 0 means that there is no such code.
    """
    table = tl.program_id(1)
    place = tl.load(files + tl.program_id(0) * FILE_ROW + HUFFMAN + table)
    if place > 0:
        index = tl.program_id(2) * TILE + tl.arange(0, TILE)
        exponent = tl.minimum(index >> 7, 16)
        bits = 65535 - (((128 + (index & 127)) << exponent) >> 8)
        length = tl.zeros([TILE], tl.int32)
        rank = tl.zeros([TILE], tl.int32)
        floor = 0
        symbols = 0
        for n in tl.static_range(1, 17):  # Codes of n bits cover [floor, ceiling) of all 16-bit values.
            count = tl.load(raw + place + (n - 1)).to(tl.int32)
            ceiling = floor + (count << (16 - n))
            here = (bits >= floor) & (bits < ceiling)
            length = tl.where(here, n, length)
            rank = tl.where(here, symbols + ((bits - floor) >> (16 - n)), rank)
            floor = ceiling
            symbols = symbols + count
        known = (length > 0) & (length <= 24 - exponent)  # The index must hold every bit of the code.
        symbol = tl.load(raw + place + 16 + rank, mask=length > 0, other=0).to(tl.int32)
        size = symbol & 15
        run = symbol >> 4
        is_dc = (table & 1) == 0
        step = tl.where(is_dc, 1, tl.where((size == 0) & (run < 15), 64, run + 1))
        entry = tl.where(known, (length + size) | (size << 5) | (step << 9), 16)
        tl.store(lookups + (tl.program_id(0) * 6 + table) * LOOKUP + index, entry.to(tl.int16), mask=index < LOOKUP)


@triton.jit(do_not_specialize=["pieces"])
def unstuff(
    raw: tl.tensor, files: tl.tensor, owners: tl.tensor, sums: tl.tensor, clean: tl.tensor, ends: tl.tensor,
    pieces: tl.tensor, WRITE: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Remove the markers from the scans, and the zero that follows each data byte of 255.

    The first launch counts each piece's data bytes and markers, into the low and high halves of ``sums[1:]``. Given
    their running sums, the second writes the data bytes to ``clean``, and each segment's end, in bits, to ``ends``.
    """
    piece = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = piece < pieces
    file = files + tl.load(owners + piece, mask=real, other=0) * FILE_ROW
    first = tl.load(file + FIRST_PIECE)
    size = tl.load(file + SCAN_SIZE)
    at = ((piece - first) * PIECE)[:, None] + tl.arange(0, PIECE)[None, :]
    inside = real[:, None] & (at < size[:, None])
    source = raw + (tl.load(file + SCAN)[:, None] + at)
    byte = tl.load(source, mask=inside, other=0).to(tl.int32)
    following = tl.load(source + 1, mask=byte == 255, other=0).to(tl.int32)
    marker = following != 0
    data = inside & (following == 0) & (tl.load(source - 1, mask=inside, other=0).to(tl.int32) != 255)
    both = data.to(tl.int32) + (marker.to(tl.int32) << 16)
    if not WRITE:
        total = tl.sum(both, 1).to(tl.int64)
        tl.store(sums + 1 + piece, (total & 65535) + ((total >> 16) << 32), mask=real)
    else:
        earlier = tl.load(sums + piece, mask=real, other=0) - tl.load(sums + first)
        within = tl.cumsum(both, 1) - both
        to = earlier.to(tl.int32)[:, None] + (within & 65535)
        segment = (earlier >> 32).to(tl.int32)[:, None] + (within >> 16)
        # The bytes of each word are reversed, so that a 32-bit load has the first bit on top.
        tl.store(clean + ((first * PIECE)[:, None] + (to ^ 3)), byte.to(tl.uint8), mask=data)
        if tl.max(both) > 65535:
            last = (tl.load(file + SEGMENTS) - 1)[:, None]
            in_turn = (following == 0xD0 + (segment & 7)) & (segment < last)
            right = tl.where(at == size[:, None] - 2, segment == last, in_turn)
            tl.store(ends + (tl.load(file + FIRST_SEGMENT)[:, None] + segment), to * 8, mask=marker & right)
            wrong = tl.max((marker & ~right).to(tl.int32), 1)
            tl.atomic_or(file + FLAGS, BAD_MARKER, mask=wrong > 0)


@triton.jit
def _walk(
    files: tl.tensor, number: tl.tensor, piece: tl.tensor, state: tl.tensor, live: tl.tensor, sums: tl.tensor,
    words: tl.tensor, ends: tl.tensor, lookups: tl.tensor, block: tl.tensor, coefficients: tl.tensor, dc: tl.tensor,
    WRITE: tl.constexpr, PIECE: tl.constexpr, UNROLL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each live lane decodes the symbols that start in its piece. Any bits and any state are safe.

    Return the next piece's state, ``block`` plus the blocks that ended, and with ``WRITE`` whether anything was amiss.
    """
    file = files + number * FILE_ROW
    first = tl.load(file + FIRST_PIECE)
    origin = tl.load(sums + first)
    before = tl.load(sums + piece, mask=live, other=0) - origin
    # Positions are in bits.
    stop = tl.where(live, (tl.load(sums + piece + 1, mask=live, other=0) - origin).to(tl.int32) * 8, 0)
    position = tl.where(live, before.to(tl.int32) * 8 + (state & 31), 0)
    # The coefficient within the block, and the block within the MCU.
    k = (state >> 5) & 63
    phase = state >> 11
    selectors = tl.load(file + SELECTORS)
    period = tl.load(file + PERIOD)
    first_segment = tl.load(file + FIRST_SEGMENT)
    segment = first_segment + (before >> 32).to(tl.int32)
    end = tl.load(ends + segment, mask=live, other=0)
    tables = number * (6 * LOOKUP) - 127 * 128  # 127 is the bias of a float's exponent.
    # Two words hold any symbol. A third is fetched early, so that its load is not waited for at once.
    stream = words + first * (PIECE // 4)
    word0 = tl.load(stream + (position >> 5), mask=live, other=0)
    word1 = tl.load(stream + (position >> 5) + 1, mask=live, other=0)
    word2 = tl.load(stream + (position >> 5) + 2, mask=live, other=0)
    amiss = live & (position < 0)
    if WRITE:
        period = tl.load(file + PER_MCU)
        mcus = tl.load(file + MCUS)
        restart = tl.load(file + RESTART)
        mcu = block // period
        phase = block % period
        luma = tl.load(file + H) * tl.load(file + V)
        first_dc = tl.load(file + FIRST_DC)
        # Only the MCUs that the views need are kept. x and y count from the first of them.
        across = tl.load(file + MCUS_ACROSS)
        left = tl.load(file + MCU_LEFT)
        columns = tl.load(file + MCU_COLUMNS)
        rows = tl.load(file + MCU_ROWS)
        x = mcu % across - left
        y = mcu // across - tl.load(file + MCU_TOP)
        quads = coefficients + tl.load(file + FIRST_BLOCK) * 16
        held = tl.zeros_like(block).to(tl.int64)
        held_at = tl.zeros_like(block)
        due = (segment - first_segment + 1) * restart  # The MCUs that must be complete when this segment ends.
        amiss = live & (position < stop) & (mcu < due - restart)

    while tl.max(stop - position) > 0:
        for _ in tl.static_range(UNROLL):
            going = position < stop
            shift = (position & 31).to(tl.uint32)
            window = (word0 << shift) | ((word1 >> 1) >> (shift ^ 31))
            key = (((window >> 15) ^ 0x1FFFF) | 1).to(tl.int32).to(tl.float32).to(tl.int32, bitcast=True) >> 16
            table = (((selectors >> (phase << 1)) & 3) << 1) | tl.minimum(k, 1)
            entry = tl.load(lookups + (tables + table * LOOKUP + key), mask=going, other=0).to(tl.int32)
            # Padding is ones, and no code is all ones. So it reads as a symbol that overruns the segment's end.
            used = entry & 31
            room = end - position
            whole = used <= room
            closes = going & (used >= room)
            step = tl.where(whole, (entry >> 9) & 127, 0)
            after = k + step
            if WRITE:
                size = (entry >> 5) & 15
                ones = (1 << size) - 1
                value = (window >> ((32 - used) & 31).to(tl.uint32)).to(tl.int32) & ones
                value = tl.where(value > (ones >> 1), value, value - ones)
                # DC differences go component by component, so that one running sum over the batch undoes them.
                slot = tl.where(phase < luma, mcu * luma + phase, phase * mcus + mcu)
                tl.store(dc + (first_dc + slot), value, mask=(step > 0) & (k == 0) & (mcu < mcus))
                kept = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
                wanted = kept & whole & (size > 0) & (k > 0) & (after <= 64)
                at = ((y * columns + x) * period + phase) * 64 + after - 1
                # Scattered stores are what costs here, so four neighbouring coefficients go as one int64.
                # It is or-ed into zeros, because the next lane may own the rest of it.
                fresh = wanted & (at >> 2 != held_at)
                tl.atomic_or(quads + held_at, held, mask=fresh & (held != 0), sem="relaxed")
                part = tl.where(wanted, value & 65535, 0).to(tl.int64) << ((at & 3) << 4).to(tl.int64)
                held = tl.where(fresh, 0, held) | part
                held_at = tl.where(fresh, at >> 2, held_at)
                amiss |= going & tl.where(whole, (step == 0) | ((after > 64) & (step < 64)), room > 7)
            done = after >= 64
            k = tl.where(done, 0, after)
            block += done.to(tl.int32)
            phase += done.to(tl.int32)
            wraps = phase == period
            if WRITE:
                mcu += wraps.to(tl.int32)
                x += wraps.to(tl.int32)
                ends_row = x + left == across
                x = tl.where(ends_row, -left, x)
                y += ends_row.to(tl.int32)
                amiss |= closes & ((mcu != tl.minimum(due, mcus)) | (k != 0) | ((phase != 0) & (phase != period)))
                due += tl.where(closes, restart, 0)
            k = tl.where(closes, 0, k)
            phase = tl.where(closes | wraps, 0, phase)
            segment += closes.to(tl.int32)
            end = tl.load(ends + segment, mask=closes, other=end)
            moved = position + tl.where(closes, room, used)
            refill = (moved ^ position) > 31
            word0 = tl.where(refill, word1, word0)
            word1 = tl.where(refill, word2, word1)
            word2 = tl.load(stream + (moved >> 5) + 2, mask=refill, other=word2)
            position = moved
    if WRITE:
        tl.atomic_or(quads + held_at, held, mask=held != 0, sem="relaxed")
    return (position - stop) | (k << 5) | (phase << 11), block, amiss


@triton.jit(do_not_specialize=["pieces", "turn"])
def settle(
    files: tl.tensor, owners: tl.tensor, sums: tl.tensor, words: tl.tensor, ends: tl.tensor, lookups: tl.tensor,
    entries: tl.tensor, exits: tl.tensor, counts: tl.tensor, borders: tl.tensor, pieces: tl.tensor, turn: tl.tensor,
    PIECE: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Find each piece's state, and count the blocks that end in it.

    In turn 0 every lane guesses. In later turns a lane decodes again for as long as its neighbour's exit is not the
    entry that it used. Lanes exchange states only across a barrier, and programs only between turns, through
    ``borders``. So nothing races, and the result is the same every time.
    """
    group = tl.program_id(0)
    groups = tl.num_programs(0)
    lane = tl.arange(0, LANES)
    piece = group * LANES + lane
    real = piece < pieces
    number = tl.load(owners + piece, mask=real, other=0)
    live = real & is_sound(files + number * FILE_ROW, UNSETTLED)
    follows = live & (piece > tl.load(files + number * FILE_ROW + FIRST_PIECE)) & (turn > 0)
    border = tl.load(borders + (turn - 1) * groups + group - 1, mask=(turn > 0) & (group > 0), other=0)
    leaves = tl.load(exits + piece, mask=live & (turn > 0), other=0)
    entry = tl.where(lane > 0, tl.load(exits + piece - 1, mask=follows & (lane > 0), other=0), border)
    entry = tl.where(follows, entry, 0)
    stale = live & (entry != tl.load(entries + piece, mask=live & (turn > 0), other=-1))
    while tl.max(stale.to(tl.int32)) > 0:
        state, count, _ = _walk(
            files, number, piece, entry, stale, sums, words, ends, lookups, tl.zeros([LANES], tl.int32), None, None,
            False, PIECE, UNROLL,
        )  # fmt: skip
        leaves = tl.where(stale, state, leaves)
        tl.debug_barrier()
        tl.store(entries + piece, entry, mask=stale)
        tl.store(exits + piece, state, mask=stale)
        tl.store(counts + 1 + piece, count, mask=stale)
        tl.debug_barrier()
        offered = tl.load(exits + piece - 1, mask=follows & (lane > 0), other=entry)
        stale = offered != entry
        entry = offered
    tl.store(borders + turn * groups + group + lane * 0, leaves, mask=lane == LANES - 1)


@triton.jit(do_not_specialize=["pieces"])
def write_coefficients(
    files: tl.tensor, owners: tl.tensor, sums: tl.tensor, words: tl.tensor, ends: tl.tensor, lookups: tl.tensor,
    entries: tl.tensor, exits: tl.tensor, counts: tl.tensor, coefficients: tl.tensor, dc: tl.tensor, pieces: tl.tensor,
    PIECE: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Decode each piece from its settled state. ``counts`` is now a running sum.

    If every entry is the exit before it, the lanes together do what one decoder would do from the start. That is
    checked here, so a guess can cost time but never a wrong pixel.
    """
    piece = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real = piece < pieces
    number = tl.load(owners + piece, mask=real, other=0)
    file = files + number * FILE_ROW
    live = real & is_sound(file, UNSETTLED)
    first = tl.load(file + FIRST_PIECE)
    entry = tl.load(entries + piece, mask=live, other=0)
    broken = entry != tl.load(exits + piece - 1, mask=live & (piece > first), other=0)
    block = tl.where(live, tl.load(counts + piece, mask=live, other=0) - tl.load(counts + first), 0)
    _, _, amiss = _walk(
        files, number, piece, entry, live, sums, words, ends, lookups, block, coefficients, dc, True, PIECE, UNROLL
    )
    tl.atomic_or(file + FLAGS, tl.where(broken, UNSETTLED, BAD_STREAM), mask=broken | amiss)
