"""Remember the bytes behind the float images of one batch, so that the bytes can travel in their place."""

import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch.images._plan import Pixels
from lit_prefetch.images._table import Table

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
