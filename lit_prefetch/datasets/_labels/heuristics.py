"""Signs that labels, folders or shards are not what the user takes them for."""

import re
from collections.abc import Mapping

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
