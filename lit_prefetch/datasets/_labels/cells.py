"""A column of labels, held as its different cells and a number for each row."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Several:
    """Stands for every cell that holds a list or an object."""


def column_names(given: str | Sequence[str] | None) -> list[str]:
    """Return an argument that names no column, one or several as a list."""
    if given is None:
        return []
    return [given] if isinstance(given, str) else list(given)


class Cells:
    def __init__(self) -> None:
        # In the order of their first rows.
        self._codes_by_cell: dict[Any, int] = {}
        self._parts = [np.zeros(0, np.int32)]

    @property
    def distinct(self) -> list[Any]:
        return list(self._codes_by_cell)

    def add(self, column: list[Any]) -> None:
        self._parts.append(self._codes(column))

    def _codes(self, cells: list[Any]) -> NDArray[np.int32]:
        known = self._codes_by_cell
        try:
            new = dict.fromkeys(cells)
        except TypeError:
            cells = [cell if isinstance(cell, Hashable) and not isinstance(cell, tuple) else Several for cell in cells]
            new = dict.fromkeys(cells)
        if not new.keys() <= known.keys():
            for cell in new:
                known.setdefault(cell, len(known))
        return np.fromiter(map(known.__getitem__, cells), np.int32, len(cells))

    def first_row(self, code: int) -> int:
        """Return the first row whose cell is ``distinct[code]``."""
        return int(np.argmax(np.concatenate(self._parts) == code))

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(np.concatenate(self._parts), minlength=len(self._codes_by_cell))

    def for_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a value for each distinct cell to one for each row."""
        rows = np.empty(sum(map(len, self._parts)), values.dtype)
        first = 0
        for codes in self._parts:
            rows[first : first + len(codes)] = values[codes]
            first += len(codes)
        return rows
