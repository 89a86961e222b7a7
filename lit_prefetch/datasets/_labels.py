"""A column of labels: its cells, and the class of each."""

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError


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


_MISSING_OR_TOTAL = re.compile(
    r"#?n/?a|<na>|nan|nat|null|none|nil|missing|unknown|unlabell?ed|\\n|[?.\-\u2013\u2014]+|#\w+[!?]|#div/0!"
    r"|((grand|sub) ?)?(totals?|sum):?",
    re.IGNORECASE,
)
# As pandas, numpy and JSON write a list, a tuple or a set into a cell.
_PRINTED_LIST = re.compile(r"""[\[({]\s*(['"].*['"],?|[-\d.]+([\s,]+[-\d.]+)+,?|np\.\w+\(.*\),?)\s*[\])}]|\[\d*\]""")


def is_printed_list(text: str) -> bool:
    return _PRINTED_LIST.fullmatch(text) is not None


def is_code(text: str) -> bool:
    return any(map(str.isdigit, text)) and not _MISSING_OR_TOTAL.fullmatch(text)


def stray_text(texts: Mapping[int, tuple[str, int]], number_rows: int) -> int | None:
    """Return the key of a text that seems to have strayed among numbers. Each text comes with its count of rows."""
    if not texts or not number_rows:
        return None
    text_rows = sum(rows for _, rows in texts.values())
    are_all_known = all(_MISSING_OR_TOTAL.fullmatch(text) for text, _ in texts.values())
    are_rare = (text_rows == 1 and number_rows > 1) or 20 * text_rows < number_rows
    return next(iter(texts)) if are_all_known or are_rare else None


_NUMBER = re.compile(r"[+-]?(\d{1,40}\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
# The ways in which programs write a number: 7, 7.0, and numpy's 7.000000e+00. Any other spelling, as 007, is a name.
_AS_WRITTEN_BY_PROGRAMS = re.compile(r"[+-]?((0|[1-9]\d*)(\.0+)?|\d\.\d+e[+-]\d\d)", re.ASCII)
_TRUTHS = {"true": 1.0, "false": 0.0}
# Larger whole numbers are taken for ids, and are numbered in sorted order as names are.
_LARGEST_LABEL = 1 << 20

# A cell as it is stored: text without its outer spaces, or a number. `None` is a null.
Value = int | float | str | None


class Labels(NamedTuple):
    targets: NDArray[Any]
    classes: list[Any]


def _value(cell: object) -> Value:
    if isinstance(cell, float | np.floating):
        if math.isnan(cell):
            return None
        return int(cell) if float(cell).is_integer() else float(cell)
    if isinstance(cell, int | np.integer):
        return int(cell)
    return None if cell is None else str(cell).strip()


def _number(value: Value) -> int | float | None:
    """Return the number that a value is or spells, in any spelling."""
    if not isinstance(value, str):
        return value
    if not _NUMBER.fullmatch(value):
        return None
    number = int(value) if value.lstrip("+-").isdigit() else float(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _whole(value: Value) -> int | None:
    """Return the whole number that a value is, or spells as programs do."""
    if isinstance(value, str) and not _AS_WRITTEN_BY_PROGRAMS.fullmatch(value):
        return None
    number = _number(value)
    return number if isinstance(number, int) else None


class _Column:
    def __init__(self, name: str, cells: Cells, where: Callable[[int], str]) -> None:
        self.name = name
        self.cells = cells
        self._where = where
        distinct = cells.distinct
        self.values = list(map(_value, distinct))
        for code, cell in enumerate(distinct):
            if cell is Several or isinstance(cell, tuple | frozenset):
                raise self.several(code)
            if self.values[code] == "":
                raise self.empty(code)

    def place(self, code: int) -> str:
        return self._where(self.cells.first_row(code))

    def several(self, code: int) -> DataError:
        return DataError(
            f"{self.place(code)}: the column {self.name!r} holds lists or objects, and so several labels in a cell; "
            "give a column for each label"
        )

    def empty(self, code: int) -> DataError:
        return DataError(
            f"{self.place(code)}: {self.name!r} is empty; fill it in, write -1 for an unlabelled row, "
            "or pass label=None"
        )

    def with_numbers(self, numbers: Sequence[int], classes: Sequence[Any]) -> Labels:
        return Labels(self.cells.for_rows(np.array(numbers, np.int64)), list(classes))


def numbered(
    columns: Mapping[str, Cells],
    label: str | Sequence[str] | None,
    classes: Sequence[Any] | None,
    count: int,
    where: Callable[[int], str],
) -> Labels:
    if label is None:
        return Labels(np.full(count, UNLABELLED, np.int64), [])
    if not isinstance(label, str):
        return Labels(np.stack([_floats(_Column(name, columns[name], where)) for name in label], 1), list(label))
    column = _Column(label, columns[label], where)
    if classes is not None:
        return _by_classes(column, classes)
    if all(value is None or _whole(value) is not None for value in column.values):
        return _by_number(column)
    return _by_name(column)


def numbered_by_file(
    cells: Cells, label: str, names: Sequence[str], classes: Sequence[Any] | None, where: Callable[[int], str]
) -> Labels:
    """For a column of positions in ``names``, the classes that the file itself states."""
    column = _Column(label, cells, where)
    named: list[Value] = []
    for code, value in enumerate(column.values):
        if value is None or value == UNLABELLED:
            named.append(None)
        elif isinstance(value, int) and 0 <= value < len(names):
            named.append(names[value].strip())
        else:
            raise DataError(f"{column.place(code)}: {label!r} is {value!r}, but the file names {len(names)} classes")
    if classes is None or list(classes) == list(names):
        return column.with_numbers([UNLABELLED if value is None else int(value) for value in column.values], names)
    column.values = named
    return _by_classes(column, classes)


def _has_unlabelled(labels: set[int]) -> bool:
    """Whether -1 stands for "no label" among these different labels: it is alone, or the others start at 0."""
    others = [label for label in labels if label != UNLABELLED]
    return UNLABELLED in labels and min(others, default=0) == 0


def _by_number(column: _Column) -> Labels:
    numbers = list(map(_whole, column.values))
    present = {number for number in numbers if number is not None}
    if _has_unlabelled(present):
        present.remove(UNLABELLED)
    if present and min(present) >= 0 and max(present) <= _LARGEST_LABEL:
        classes: Sequence[int] = range(max(present) + 1)
    else:
        classes = sorted(present)
    labels = {number: label for label, number in enumerate(classes)}
    return column.with_numbers([UNLABELLED if n is None else labels.get(n, UNLABELLED) for n in numbers], classes)


def _by_name(column: _Column) -> Labels:
    _check_names(column)
    names = [None if value is None or _whole(value) == UNLABELLED else str(value) for value in column.values]
    classes: list[Any] = sorted({name for name in names if name is not None})
    labels = {name: label for label, name in enumerate(classes)}
    if all(_number(name) is None or str(_whole(name)) == name for name in classes):
        # Beside names, as in the digits and letters of EMNIST, a whole number stays one.
        classes = [name if _whole(name) is None else int(name) for name in classes]
    return column.with_numbers([UNLABELLED if name is None else labels[name] for name in names], classes)


def _check_names(column: _Column) -> None:
    """Refuse a column that was not meant as names. Numbering it as text would give every row a wrong label."""
    numbers = {code: _number(value) for code, value in enumerate(column.values) if value is not None}
    texts = {code: str(column.values[code]) for code, number in numbers.items() if number is None}
    fractions = [code for code, number in numbers.items() if isinstance(number, float)]
    for code, text in texts.items():
        if is_printed_list(text):
            raise column.several(code)
    if len(texts) == len(numbers):
        return
    if fractions and not texts:
        # The longest spellings first, so that a name such as 1.10 is shown.
        longest = sorted((column.values[code] for code in fractions), key=lambda value: len(str(value)), reverse=True)
        examples = ", ".join(map(repr, longest[:3]))
        raise DataError(
            f"{column.place(fractions[0])}: the column {column.name!r} holds fractions such as {examples}; "
            f"pass label=[{column.name!r}] for floats, or list them in classes= if they are names"
        )
    counts = column.cells.counts()
    number_rows = sum(int(counts[code]) for code in numbers if code not in texts and numbers[code] != UNLABELLED)
    # Beside 1.10, or beside both 7 and 007, a text with a digit is one more code: 1.2.1, or A7.
    spellings = [number for number in numbers.values() if number is not None]
    are_codes = bool(fractions) or len(set(spellings)) < len(spellings)
    stray = stray_text({code: (text, int(counts[code])) for code, text in texts.items()}, number_rows)
    if are_codes and all(map(is_code, texts.values())):
        return
    if stray is not None:
        raise DataError(
            f"{column.place(stray)}: {column.name!r} is {texts[stray]!r} in a column of numbers; fix or remove the "
            "row, write -1 for an unlabelled one, or list every class in classes="
        )


def _by_classes(column: _Column, classes: Sequence[Any]) -> Labels:
    names = list(map(_value, classes))
    by_spelling = {str(name): label for label, name in enumerate(names)}
    by_number: dict[float, list[int]] = {}
    for label, name in enumerate(names):
        number = _number(name)
        if number is not None:
            by_number.setdefault(number, []).append(label)

    def label_of(code: int, value: Value) -> int:
        if value is None:
            return UNLABELLED
        if str(value) in by_spelling:
            return by_spelling[str(value)]
        number = _number(value)
        equal = [] if number is None else by_number.get(number, [])
        if len(equal) == 1 and _may_be_equal(value, names[equal[0]]):
            return equal[0]
        if _whole(value) == UNLABELLED:
            return UNLABELLED
        raise DataError(f"{column.place(code)}: {value!r} is not among the classes")

    return column.with_numbers([label_of(*pair) for pair in enumerate(column.values)], classes)


def _may_be_equal(value: Value, name: Value) -> bool:
    """For two that are the same number. A number has no spelling, but the text 007 is not the text 7."""
    are_texts = isinstance(value, str) and isinstance(name, str)
    return not are_texts or (_whole(value) is not None and _whole(name) is not None)


def _floats(column: _Column) -> NDArray[np.float32]:
    numbers = []
    for code, value in enumerate(column.values):
        if value is None:
            raise DataError(f"{column.place(code)}: {column.name!r} is empty; fill it in, or remove the row")
        number = _TRUTHS.get(str(value).lower(), _number(value))
        if number is None:
            raise DataError(
                f"{column.place(code)}: {column.name!r} is {value!r}, not a plain number with a decimal point"
            )
        numbers.append(number)
    return column.cells.for_rows(np.array(numbers, np.float32))
