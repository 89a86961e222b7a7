"""Write a CSV file whose texts stay text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lit_prefetch._utils import files

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
# Such as true and #N/A.
_CONSTANT = re.compile(r"\s*(true|false|#\S+)\s*", re.IGNORECASE)
_MONTHS = "january february march april may june july august september october november december".split()
_DAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
# The words in numbers, dates and times such as 1e5, SEPT2, 3 PM and 2024-05-01T10:00Z.
_WORDS_OF_VALUES = {
    *"e t z a p am pm st nd rd th".split(),
    *(name[:length] for name in (*_MONTHS, *_DAYS) for length in (3, 4, len(name))),
}
# A spreadsheet keeps 15 digits, but shows a number of over 11 in another way.
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9]\d{0,10}", re.ASCII)


def _may_be_number_or_date(text: str) -> bool:
    """Spreadsheets differ in the signs that they accept around digits, so only a word or a `_` rules it out."""
    words = re.findall(r"[^\W\d]+", text.lower())
    return re.search(r"\d", text) is not None and _WORDS_OF_VALUES.issuperset(words)


def _as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula, or rewrite as a value."""
    if not isinstance(cell, str) or _SHOWN_AS_IT_IS.fullmatch(cell):
        return cell
    if _FORMULA.match(cell) or _CONSTANT.fullmatch(cell) or _may_be_number_or_date(cell):
        return f"'{cell}"
    return cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    files.write(str(path), text.getvalue().encode("utf-8-sig", "backslashreplace"))
    print(f"Wrote {path}")
