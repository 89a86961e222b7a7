"""Write a CSV file in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lit_prefetch._utils import files

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def _as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    files.write(str(path), text.getvalue().encode("utf-8-sig", "backslashreplace"))
    print(f"Wrote {path}")
