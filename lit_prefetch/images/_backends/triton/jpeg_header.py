"""Find a baseline JPEG's size, layout and tables, for the kernels.

The parser accepts only a header that libjpeg and Pillow accept. If the scan then ends in the end marker, the file is
sure to decode without an error. So every error is still raised where the file is read.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch.images.view import exif_orientation

# Why a file is not for the GPU, as the report puts it.
NOT_JPEG = "not JPEG"
PROGRESSIVE = "progressive JPEG"
NOT_YCBCR = "CMYK or RGB-coded JPEG"
UNUSUAL = "unusual or damaged JPEG"
TOO_LARGE = "too large"

# A header alone must not be able to ask for much memory.
MAX_PIXELS = 1 << 26
# The kernels count a scan's bits in an int32.
MAX_FILE_BYTES = 1 << 27
_MAX_SIDE = 65500

_BASELINE, _EXTENDED, _PROGRESSIVE, _HUFFMAN = 0xFFC0, 0xFFC1, 0xFFC2, 0xFFC4
_SCAN, _QUANT, _RESTART, _COMMENT = 0xFFDA, 0xFFDB, 0xFFDD, 0xFFFE
_JFIF, _EXIF, _PHOTOSHOP, _ADOBE, _LAST_APP = 0xFFE0, 0xFFE1, 0xFFED, 0xFFEE, 0xFFEF
_segment_at = struct.Struct(">HH").unpack_from
_frame_at = struct.Struct(">BHH").unpack_from
# The numbers of the DC tables in a file start at 0.
_FIRST_AC = 16
# A file has up to four tables of each kind.
_TABLE_NUMBERS = {first + number for first in (0, _FIRST_AC) for number in range(4)}
# How many of all 16-bit values begin with one code of each length.
_CODE_SPACE = [1 << (16 - length) for length in range(1, 17)]
# By the sampling factors of all components: `h` and `v`. A lone component is never interleaved, whatever its factors.
_SAMPLINGS = {bytes([16 * h + v, 0x11, 0x11]): (h, v) for h in (1, 2) for v in (1, 2)}
_SAMPLINGS |= {factors[:1]: (1, 1) for factors in _SAMPLINGS}


class JpegHeader(NamedTuple):
    height: int
    width: int
    orientation: int
    components: int
    # The luma blocks of an MCU, across and down.
    h: int
    v: int
    # The MCUs between two restart markers, or 0.
    restart: int
    # After how many blocks the choice of Huffman tables repeats, and two bits for each block that name its pair.
    period: int
    selectors: int
    # Offsets in the file. Unused Huffman tables have 0.
    scan: int
    quant_y: int
    quant_cb: int
    quant_cr: int
    dc_0: int
    ac_0: int
    dc_1: int = 0
    ac_1: int = 0
    dc_2: int = 0
    ac_2: int = 0


def header_columns(headers: NDArray[np.int64]) -> Any:
    """Return a ``JpegHeader`` whose fields are the columns of ``headers``."""
    return JpegHeader._make(headers.T)


class _Refused(Exception):
    pass


class _Components(NamedTuple):
    """What the frame and the scan say of the components."""

    # `components`, `h` and `v` of the header.
    sampling: tuple[int, int, int]
    are_named_rgb: bool
    # These take the tables' offsets by their numbers in the file, and give them in the header's order.
    quant_of: Callable[[dict[int, int]], tuple[int, ...]]
    huffman_of: Callable[[dict[int, int]], tuple[int, ...]]
    period: int
    selectors: int


@lru_cache(maxsize=64)
def _read_components(frame: bytes, scan: bytes) -> _Components:
    """``frame`` begins at the number of components. Nearly all files have one of a few such parts."""
    count = frame[0]
    if count == 4:
        raise _Refused(NOT_YCBCR)
    names = frame[1::3]
    # One scan must hold all components in their order, and all coefficients.
    is_whole = len(scan) == 4 + 2 * count and scan[0] == count and scan[1:-3:2] == names and scan[-3:] == b"\0\x3f\0"
    if not is_whole or len(frame) != 1 + 3 * count or len(set(names)) != count:
        raise _Refused(UNUSUAL)
    h, v = _SAMPLINGS[frame[2::3]]
    choices = scan[2:-3:2]
    pairs = list(dict.fromkeys(choices))
    tables = [number for choice in pairs for number in (choice >> 4, _FIRST_AC + (choice & 15))]
    choices_of_blocks = choices[:1] * (h * v) + choices[1:]
    selectors = sum(pairs.index(choice) << 2 * block for block, choice in enumerate(choices_of_blocks))
    quant_numbers = frame[3::3]
    if count == 1:
        quant_numbers *= 3  # The header has a field for each of three components.
    quant_of = itemgetter(*quant_numbers)
    return _Components((count, h, v), names == b"RGB", quant_of, itemgetter(*tables), len(choices_of_blocks), selectors)


def _has_room(counts: bytes) -> bool:
    """Whether so many codes of each length exist. No code may be all ones."""
    return bool(sum(map(mul, counts, _CODE_SPACE)) < 1 << 16)


@lru_cache(maxsize=256)
def _is_dc_table(table: bytes) -> bool:
    """Its symbols are numbers of bits. There are so few that many files have the same table."""
    return _has_room(table[:16]) and max(table[16:]) <= 15


def _read_huffman(data: bytes, at: int, end: int, offsets: dict[int, int]) -> None:
    while at < end:
        number = data[at]
        offsets[number] = start = at + 1
        counts = data[start : start + 16]
        symbols = sum(counts)
        at = start + 16 + symbols
        is_sound = _is_dc_table(data[start:at]) if number < _FIRST_AC else _has_room(counts)
        if not is_sound or number not in _TABLE_NUMBERS or symbols > 256:
            raise _Refused(UNUSUAL)
    if at != end:
        raise _Refused(UNUSUAL)


def _has_equal_pairs(data: bytes, offsets: Sequence[int]) -> bool:
    """Whether each pair of Huffman tables is the same as the pair before it."""
    for first, second in zip(offsets, offsets[2:], strict=False):
        counts = data[first : first + 16]
        if not data.startswith(counts, second) or not data.startswith(data[first : first + 16 + sum(counts)], second):
            return False
    return True


def _read_quant(data: bytes, at: int, end: int, offsets: dict[int, int]) -> None:
    while at < end and data[at] <= 3:  # A larger number stands for a table of 16-bit values.
        offsets[data[at]] = at + 1
        at += 65
    if at != end:
        raise _Refused(UNUSUAL)


def _pillow_may_overrun(data: bytes, marker: int, at: int, end: int) -> bool:
    """Whether Pillow may read past the end of this metadata, which libjpeg skips."""
    if marker == _PHOTOSHOP and data[end - 6 : end - 2] == b"8BIM":
        return True
    return end - at < (12 if marker == _ADOBE else 14)


def _read_header(data: bytes) -> JpegHeader:
    # By its number: where each table lies.
    huffman: dict[int, int] = {}
    quant: dict[int, int] = {}
    frame = b""
    restart = orientation = 0
    has_jfif = False
    adobe_transform = None
    end = 2
    while True:
        marker, length = _segment_at(data, end)
        at = end + 4
        end += 2 + length
        if marker == _HUFFMAN:
            _read_huffman(data, at, end, huffman)
        elif marker == _QUANT:
            _read_quant(data, at, end, quant)
        elif marker == _SCAN:
            break
        elif _BASELINE <= marker <= _EXTENDED and not frame and length > 2:
            frame = data[at:end]
        elif _JFIF <= marker <= _LAST_APP and not _pillow_may_overrun(data, marker, at, end):
            if marker == _JFIF:
                has_jfif = has_jfif or data.startswith(b"JFIF\0", at)
            elif marker == _EXIF and not orientation and data.startswith(b"Exif\0\0", at):
                orientation = exif_orientation(data[at:end])
            elif marker == _ADOBE and data.startswith(b"Adobe", at):
                adobe_transform = data[at + 11]
        elif marker == _RESTART and length == 4:
            restart = data[at] << 8 | data[at + 1]
        elif marker != _COMMENT or length < 2:
            raise _Refused(PROGRESSIVE if marker == _PROGRESSIVE else UNUSUAL)

    sampling, are_named_rgb, quant_of, huffman_of, period, selectors = _read_components(frame[5:], data[at:end])
    if has_jfif:
        is_ycbcr = True
    elif adobe_transform is not None:
        is_ycbcr = adobe_transform == 1
    else:
        is_ycbcr = not are_named_rgb
    if not is_ycbcr and sampling[0] == 3:
        raise _Refused(NOT_YCBCR)
    precision, height, width = _frame_at(frame)
    if precision != 8 or not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
        raise _Refused(UNUSUAL)
    if height * width > MAX_PIXELS or len(data) >= MAX_FILE_BYTES:
        raise _Refused(TOO_LARGE)
    # With equal tables the bits never show which block of the MCU a lane is in, so that is left out of its state.
    huffman_offsets = huffman_of(huffman)
    if _has_equal_pairs(data, huffman_offsets):
        period = 1
    facts = (height, width, orientation or 1, *sampling, restart, period, selectors, end)
    return JpegHeader(*facts, *quant_of(quant), *huffman_offsets)


def read_header(data: bytes) -> JpegHeader | str:
    """Return the header, or why the file is not for the GPU."""
    if not data.startswith(b"\xff\xd8"):
        return NOT_JPEG
    try:
        return _read_header(data)
    except _Refused as refusal:
        return str(refusal)
    except (struct.error, LookupError, ValueError):
        return UNUSUAL
