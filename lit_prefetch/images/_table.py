"""The floats that the bytes of an RGB image stand for, and the bytes behind the floats of a batch."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch.images._plan import Pixels

# A formula is eight floats: a factor and a divisor for the byte, then three means and three standard deviations.
_FORMULA_BYTES = 8 * 4
_NO_NORMALIZATION = (0, 0, 0, 1, 1, 1)


def _formula(factor: float, divisor: float, constants: Sequence[float]) -> bytes:
    return np.array([factor, divisor, *constants], np.float32).tobytes()


class Table:
    """256 floats for each of three channels, packed as the kernel takes them.

    A formula is only a faster way to the entries. The kernel ignores one that misses any of them.
    """

    def __init__(self, values: NDArray[np.float32], formula: bytes | None = None) -> None:
        if values.dtype != np.float32 or values.shape != (3, 256):
            raise ValueError(f"the kernel takes a table of 3 x 256 floats, not {values.dtype} of {values.shape}")
        if formula is not None and len(formula) != _FORMULA_BYTES:
            raise ValueError(f"the kernel takes a formula of {_FORMULA_BYTES} bytes, not {len(formula)}")
        self.entries = values.tobytes()
        self.formula = formula

    @classmethod
    def of_scaling(cls, factor: float, divisor: float) -> "Table":
        """Each byte times ``factor``, and then over ``divisor``."""
        values = np.tile(np.arange(256, dtype=np.float32), (3, 1)) * np.float32(factor) / np.float32(divisor)
        return cls(values, _formula(factor, divisor, _NO_NORMALIZATION))

    def values(self) -> NDArray[np.float32]:
        """A new array of 3 x 256."""
        return np.frombuffer(self.entries, np.float32).reshape(3, 256).copy()

    def normalized(self, constants: Sequence[float]) -> "Table":
        """``constants`` is three means to subtract, and then three standard deviations to divide by."""
        means, deviations = np.array(constants, np.float32).reshape(2, 3, 1)
        with np.errstate(all="ignore"):
            values = (self.values() - means) / deviations
        if self.formula is None:
            return Table(values)
        # A formula has room for one normalization. After a second, it misses the entries.
        factor, divisor = np.frombuffer(self.formula, np.float32)[:2]
        return Table(values, _formula(factor, divisor, constants))


# Smaller images cost more to check than to send.
_FEWEST_PIXELS = 64 * 64


class Origin(NamedTuple):
    """How a float tensor was made. Other code may have changed it since."""

    pixels: Pixels
    table: Table
    # The three means and three standard deviations of each normalization after the table.
    normalizations: tuple[tuple[float, ...], ...] = ()

    def final_table(self) -> Table:
        return functools.reduce(Table.normalized, self.normalizations, self.table)


class FloatOrigins:
    """It holds each origin for as long as its tensor lives."""

    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, Origin] = weakref.WeakKeyDictionary()
        # By the address of a numpy array, which `torch.from_numpy` keeps.
        self._array_origins: dict[int, Origin] = {}

    def record_conversion(self, result: torch.Tensor, pixels: Pixels, table: Table) -> None:
        if pixels.size >= 3 * _FEWEST_PIXELS:
            self._origins[result.untyped_storage()] = Origin(pixels, table)

    def record_array(self, result: NDArray[np.float32], pixels: Pixels, table: Table) -> None:
        if pixels.size >= 3 * _FEWEST_PIXELS:
            self._array_origins[result.ctypes.data] = Origin(pixels, table)

    def record_normalization(self, result: torch.Tensor, source: torch.Tensor, constants: tuple[float, ...]) -> None:
        origin = self._origins.get(source.untyped_storage()) if self._origins else None
        if origin is not None:
            longer = Origin(origin.pixels, origin.table, (*origin.normalizations, constants))
            self._origins[result.untyped_storage()] = longer

    def __bool__(self) -> bool:
        return bool(self._origins or self._array_origins)

    def of(self, image: torch.Tensor) -> Origin | None:
        origin = self._origins.get(image.untyped_storage()) or self._array_origins.get(image.data_ptr())
        return origin if origin is not None and origin.pixels.shape[:2] == image.shape[1:] else None
