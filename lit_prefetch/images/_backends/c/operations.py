"""The kernel's operations on one whole image. Pixels are contiguous H x W x 3 bytes, and are never changed."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images._table import Table

_ARGUMENTS = {
    "lp_blur": (c_int64, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "lp_filter3": (c_int64, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "lp_to_hsv": (c_int64, c_void_p, c_int64, c_void_p),
    "lp_from_hsv": (c_int64, c_void_p, c_int64, c_void_p),
    "lp_affine": (c_int64, c_void_p, c_int64, c_int64, c_void_p, c_int64, c_void_p, c_int64, c_int64, c_void_p),
    "lp_look_up": (c_int64, c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p, c_void_p),
    "lp_matches": (c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p, c_void_p),
    "lp_normalize": (c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p),
}


def _address(pixels: Pixels) -> int:
    if not pixels.flags.c_contiguous or pixels.dtype != np.uint8 or pixels.shape[-1] != 3:
        raise ValueError(f"the kernel takes contiguous RGB bytes, not {pixels.dtype} of {pixels.shape}")
    return pixels.ctypes.data


def _packed(kind: str, numbers: Sequence[float], count: int) -> bytes:
    if len(numbers) != count:
        raise ValueError(f"the kernel takes {count} numbers here, not {len(numbers)}")
    return array(kind, numbers).tobytes()


class Operations:
    """A method that makes an image gives ``None`` if the kernel declines. No image may be empty.

    Floats are passed by address, and the caller must have 3 x H x W of them there for each image.
    They are three planes if ``planar``, and else interleaved.
    """

    def __init__(self, functions: ctypes.CDLL, portable: bool) -> None:
        self._c = functions
        self._portable = portable
        for name, arguments in _ARGUMENTS.items():
            getattr(functions, name).argtypes = arguments

    def blur(self, pixels: Pixels, deviations: Sequence[float]) -> Pixels | None:
        """A Gaussian blur, with standard deviations across and down."""
        out = np.empty_like(pixels)
        numbers = _packed("f", deviations, 2)
        done = self._c.lp_blur(self._portable, _address(pixels), *pixels.shape[:2], numbers, _address(out))
        return out if done else None

    def filter3(self, pixels: Pixels, weights: Sequence[float], divisor: float, offset: float) -> Pixels:
        out = np.empty_like(pixels)
        numbers = _packed("f", [*weights, divisor, offset], 11)
        self._c.lp_filter3(self._portable, _address(pixels), *pixels.shape[:2], numbers, _address(out))
        return out

    def to_hsv(self, pixels: Pixels) -> Pixels:
        out = np.empty_like(pixels)
        self._c.lp_to_hsv(self._portable, _address(pixels), pixels.size // 3, _address(out))
        return out

    def from_hsv(self, pixels: Pixels) -> Pixels:
        out = np.empty_like(pixels)
        self._c.lp_from_hsv(self._portable, _address(pixels), pixels.size // 3, _address(out))
        return out

    def affine(self, pixels: Pixels, size: Size, matrix: Sequence[float], cubic: bool, fill: bytes) -> Pixels | None:
        """``matrix`` takes a point of the result to one of the source. ``fill`` is the pixel for those outside it."""
        out = np.empty((*size, 3), np.uint8)
        source = (_address(pixels), *pixels.shape[:2])
        sampling = (_packed("d", matrix, 6), cubic, _packed("B", fill, 3))
        return out if self._c.lp_affine(self._portable, *source, *sampling, *size, _address(out)) else None

    def look_up(self, pixels: Pixels, table: Table, out: int, planar: bool) -> None:
        """Write each byte's entry in the table. ``pixels`` may also be a batch, N x H x W x 3."""
        area = pixels.shape[-3] * pixels.shape[-2]
        count = len(pixels) if pixels.ndim == 4 else 1
        self._c.lp_look_up(self._portable, count, area, planar, _address(pixels), table.entries, table.formula, out)

    def matches(self, pixels: Pixels, table: Table, values: int, planar: bool) -> bool:
        """Whether the floats have the very bits that ``look_up`` would write."""
        area = pixels.size // 3
        source = (_address(pixels), table.entries, table.formula)
        return bool(self._c.lp_matches(self._portable, area, planar, *source, values))

    def normalize(self, values: int, area: int, constants: Sequence[float], out: int, planar: bool) -> None:
        """``constants`` is the three means and then the three standard deviations."""
        self._c.lp_normalize(self._portable, area, planar, values, _packed("f", constants, 6), out)
