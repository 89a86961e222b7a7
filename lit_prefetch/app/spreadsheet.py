"""Write a CSV file whose texts stay text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lit_prefetch._storage import files

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
# Such as 007, 1.10, 1e5, 3-4, 1/2 and 5%.
_NUMBER_OR_DATE = re.compile(r"\s*\.?\d[\d.,:/ -]*(e[+-]?\d+|%)?\s*", re.IGNORECASE | re.ASCII)
# A spreadsheet keeps 15 digits, but shows a number of over 11 in another way.
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9]\d{0,10}", re.ASCII)


def _as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula, or rewrite as a number or a date."""
    if not isinstance(cell, str) or _SHOWN_AS_IT_IS.fullmatch(cell):
        return cell
    return f"'{cell}" if _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    files.write(str(path), text.getvalue().encode("utf-8-sig", "backslashreplace"))
    print(f"Wrote {path}")
