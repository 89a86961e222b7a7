"""The floats that the bytes of an RGB image stand for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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
