"""From a table's label columns to numbers."""

import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_TRUTHS = {"true": 1.0, "false": 0.0}
# Larger whole numbers are taken for ids, and are numbered in sorted order as names are.
_LARGEST_LABEL = 1 << 20


def _value(cell: object) -> int | float | str | None:
    """Return a cell's label, which is the same for 3, 3.0 and "3.0". An empty cell gives ``None``."""
    if isinstance(cell, str):
        cell = cell.strip()
        if not _NUMBER.fullmatch(cell):
            return cell or None
        cell = int(cell) if cell.lstrip("+-").isdigit() else float(cell)
    if isinstance(cell, float):
        if math.isnan(cell):
            return None
        return int(cell) if cell.is_integer() else cell
    if isinstance(cell, int | np.integer):
        return int(cell)
    return None if cell is None else str(cell)


def column_names(given: str | Sequence[str] | None) -> list[str]:
    """Return an argument that names no column, one or several as a list."""
    if given is None:
        return []
    return [given] if isinstance(given, str) else list(given)


def _distinct(cells: list[Any], name: str, where: Callable[[int], str]) -> dict[Any, Any]:
    try:
        values = {cell: _value(cell) for cell in set(cells)}
    except TypeError:
        raise DataError(f"the column {name!r} holds lists or objects; give a column for each label") from None
    if None in values.values():
        row = next(row for row, cell in enumerate(cells) if _value(cell) is None)
        raise DataError(f"{where(row)}: {name!r} is empty; fill it in, remove the row, or pass label=None")
    return values


def _warn_of_lookalikes(classes: Sequence[Any], column: str) -> None:
    seen: dict[str, str] = {}
    for name in (name for name in classes if isinstance(name, str)):
        if (other := seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            warnings.warn(
                f"the column {column!r} has both {other!a} and {name!a}, which count as two classes; "
                "spell them alike, or confirm them with classes=",
                stacklevel=4,
            )
            return


def numbered(
    columns: Mapping[str, list[Any]],
    label: str | Sequence[str] | None,
    classes: Sequence[Any] | None,
    count: int,
    where: Callable[[int], str],
) -> tuple[NDArray[Any], list[Any]]:
    """``targets`` and ``classes``."""
    if label is None:
        return np.full(count, -1, np.int64), []
    if not isinstance(label, str):
        return np.stack([_vector_part(columns[name], name, where) for name in label], 1), list(label)
    cells = columns[label]
    values = _distinct(cells, label, where)
    kinds = set(map(type, values.values()))
    if classes is None:
        if kinds <= {int, float} and float in kinds:
            raise DataError(
                f"the column {label!r} holds fractions, which are no classes; pass label=[{label!r}] for floats"
            )
        small = kinds == {int} and 0 <= min(values.values()) <= max(values.values()) <= _LARGEST_LABEL
        classes = (
            range(max(values.values()) + 1)
            if small
            else sorted(set(values.values()), key=None if kinds == {int} else str)
        )
        _warn_of_lookalikes(classes, label)
    known = {_value(name): number for number, name in enumerate(classes)}
    if unknown := {cell for cell, value in values.items() if value not in known}:
        row = next(row for row, cell in enumerate(cells) if cell in unknown)
        raise DataError(f"{where(row)}: {cells[row]!r} is not among the classes")
    numbers = {cell: known[value] for cell, value in values.items()}
    return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells)), list(classes)


def _vector_part(cells: list[Any], name: str, where: Callable[[int], str]) -> NDArray[np.float32]:
    numbers = {
        cell: _TRUTHS.get(v.lower(), v) if isinstance(v, str) else v
        for cell, v in _distinct(cells, name, where).items()
    }
    texts = {cell for cell, value in numbers.items() if isinstance(value, str)}
    if texts:
        row = next(row for row, cell in enumerate(cells) if cell in texts)
        raise DataError(f"{where(row)}: {name!r} is {cells[row]!r}, not a plain number with a decimal point")
    return np.fromiter(map(numbers.__getitem__, cells), np.float32, len(cells))
