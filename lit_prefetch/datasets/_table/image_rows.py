"""The file names and label cells of an ``ImageTable``, kept in little memory as its rows are read."""

import re
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.shares import Parts
from lit_prefetch.datasets._images.path_records import Names
from lit_prefetch.datasets._labels.cells import Cells
from lit_prefetch.datasets._table.columns import Part

_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|count|average|mean):?", re.IGNORECASE)


class ImageRows:
    def __init__(self, path: str, suffix: str, labels: Sequence[str]) -> None:
        self._path = path
        self._suffix = suffix
        self.labels = {name: Cells() for name in labels}
        self._data = bytearray()
        self._edges = array("q", [0])
        # For each part, what names its rows in messages.
        self._places: list[tuple[str, Sequence[int]]] = []
        self._last_name: object = None

    def __len__(self) -> int:
        return len(self._edges) - 1

    def where(self, row: int) -> str:
        ((part, row_in_part),) = Parts(len(numbers) for _, numbers in self._places).locate([row])
        place, numbers = self._places[part]
        return f"{place}{numbers[row_in_part]}"

    def add(self, part: Part) -> None:
        first = len(self)
        self._places.append((part.place, part.numbers))
        if not part.numbers:
            return
        cells = part.columns[self._path]
        self._last_name = cells[-1]
        names = Names.of(self._plain_names(cells) or [self._name(cell, row) for row, cell in enumerate(cells, first)])
        self._edges.frombytes((names.edges[1:] + len(self._data)).tobytes())
        self._data += names.data
        for name, column in self.labels.items():
            column.add(part.columns[name])

    def names(self) -> Names:
        """Call once, after the last part."""
        if not len(self):
            raise DataError("the table has no rows")
        if _TOTAL.fullmatch(str(self._last_name).strip()):
            raise DataError(
                f"{self.where(len(self) - 1)}: {self._path!r} is {self._last_name!r}, so this is a total row; "
                "remove it, or write the file's name with its ending"
            )
        return Names(self._data, np.frombuffer(self._edges, np.int64))

    def _name(self, cell: object, row: int) -> str:
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        name = "" if cell is None else str(cell).strip()
        if not name:
            raise DataError(f"{self.where(row)}: {self._path!r} is empty; fill it in, or remove the row")
        if "E+" in name and _ROUNDED_ID.fullmatch(name):
            raise DataError(
                f"{self.where(row)}: {self._path!r} is {name}, an id that a spreadsheet has rounded; save it as text"
            )
        return name if name.lower().endswith(self._suffix.lower()) else name + self._suffix

    def _plain_names(self, cells: list[Any]) -> list[str] | None:
        """Return what ``_name`` would for all the cells at once, or ``None`` if any needs a closer look."""
        if set(map(type, cells)) != {str}:
            return None
        names = list(map(str.strip, cells))
        if not all(names) or "E+" in "".join(names):
            return None
        ending = self._suffix.lower()
        return [name if name.lower().endswith(ending) else name + self._suffix for name in names] if ending else names
