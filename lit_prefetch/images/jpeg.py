"""The JPEG fast path: read the header, then decode no more than a crop needs."""

import struct
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

_BASELINE, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_START_OF_SCAN, _EXIF = 0xDA, 0xE1
_ORIENTATION_TAG = 0x0112
_LARGEST_SCRATCH = 48 << 20
_UNWRITTEN = np.frombuffer(b"not decoded", np.uint8)


class Header(NamedTuple):
    height: int
    width: int
    orientation: int
    # Where the height is stored, if rows are coded top to bottom in a single scan.
    height_offset: int | None
    # False if no end-of-image marker follows the pixels.
    whole: bool


def exif_orientation(exif: bytes) -> int:
    """The orientation in an EXIF block: 1 to 8, and 1 where the block is junk."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (first,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, first)
        for entry in range(first + 2, first + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def read_header(data: bytes) -> Header | None:
    """``None`` for anything but an ordinary 8-bit grey or colour JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, orientation = 2, 0, 0
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _BASELINE or marker == _PROGRESSIVE:
            frame = at
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0\0", at + 4):
            orientation = exif_orientation(data[at + 4 : end])
        elif marker == _START_OF_SCAN and frame:
            depth, height, width, components = struct.unpack_from(">BHHB", data, frame + 4)
            if depth != 8 or components not in (1, 3) or not height or not width:
                return None
            one_scan = data[frame + 1] in _BASELINE and data[at + 4] == components
            whole = data.rfind(b"\xff\xd9", end) >= 0
            return Header(height, width, orientation or 1, frame + 5 if one_scan else None, whole)
        at = end
    return None


class _Scratch(threading.local):
    buffer: Pixels = np.empty(0, np.uint8)


_scratch = _Scratch()


def decode(data: bytes, header: Header, *, shrink: int = 1, rows: int | None = None) -> Pixels:
    """RGB pixels as stored, at 1/``shrink`` of the size. Raises ``ValueError`` if the decoder refuses.

    With ``rows``, only that many rows are sure to be there, and only until this thread's next decode.
    """
    import simplejpeg

    height, source, buffer = header.height, data, None
    width = -(-header.width // shrink)
    if rows is not None:
        # Chroma is interpolated from the row below, so two more rows keep the last one exact.
        needed = (rows + 2) * shrink
        if header.height_offset is not None and needed < height:
            # The decoder stops at the height in the header, and skips the data that is left.
            height = max(needed, min(height, 16 * shrink))
            view, at = memoryview(data), header.height_offset
            source = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
        size = -(-height // shrink) * width * 3
        if size <= _LARGEST_SCRATCH:
            if len(_scratch.buffer) < size:
                _scratch.buffer = np.empty(size, np.uint8)
            buffer = _scratch.buffer
    smaller = {"min_height": -(-height // shrink), "min_width": width} if shrink > 1 else {}
    # Only a shortened file is decoded leniently, as its skipped data draws a warning. A lenient decode also
    # hides a later failure, and then leaves the buffer as it was: a mark in the last pixels shows that.
    lenient = source is not data
    if lenient:
        buffer = np.empty(size, np.uint8) if buffer is None else buffer
        mark = _UNWRITTEN[:size]
        buffer[size - len(mark) : size] = mark
    pixels: Pixels = simplejpeg.decode_jpeg(source, buffer=buffer, strict=not lenient, **smaller)
    if pixels.shape[1] != width or (lenient and pixels.reshape(-1)[-len(mark) :].tobytes() == mark.tobytes()):
        raise ValueError("the decoder chose another scale, or stopped early")
    return pixels
