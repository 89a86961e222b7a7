"""Signs that labels, folders or shards are not what the user takes them for."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence

_MISSING_OR_TOTAL = re.compile(
    r"#?n/?a|<na>|nan|nat|null|none|nil|missing|unknown|unlabell?ed|\\n|[?.\-\u2013\u2014]+|#\w+[!?]|#div/0!"
    r"|((grand|sub) ?)?(totals?|sum):?",
    re.IGNORECASE,
)
# As pandas, numpy and JSON write a list, a tuple or a set into a cell.
_PRINTED_LIST = re.compile(r"""[\[({]\s*(['"].*['"],?|[-\d.]+([\s,]+[-\d.]+)+,?|np\.\w+\(.*\),?)\s*[\])}]|\[\d*\]""")
_JOINERS = (" ", ",", ";", "|", "/", "+")
_MOST_NAMES_COMPARED = 5000
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id|idation)?|dev|test(?:ing)?)(?![a-z])")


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


def warn_of_text_among_numbers(where: str, column: str, text: str) -> None:
    warnings.warn(
        f"{where}: {column!r} is {text!r} among numbers, so all its labels are sorted as text and numbered anew; "
        "fix such rows, or confirm the classes with classes=",
        stacklevel=6,
    )


def warn_of_negative_classes(classes: Sequence[int], column: str) -> None:
    if classes and classes[0] < 0 and list(classes) != [-1, 1]:
        warnings.warn(
            f"the column {column!r} has the label {classes[0]}, which counts as a class: only -1 beside labels that "
            "start at 0 means unlabelled. List the classes in classes= to say which you mean",
            stacklevel=5,
        )


def warn_of_lookalikes(classes: Sequence[str], column: str) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            warnings.warn(
                f"the column {column!r} has both {other!a} and {name!a}, which count as two classes; "
                "spell them alike, or confirm them with classes=",
                stacklevel=5,
            )
            return


def _joined_example(classes: Sequence[str], joiner: str) -> str | None:
    """Return a name that seems to be several labels. The words of ``golden retriever`` are no labels of their own."""
    parts = {name: [part.strip() for part in name.split(joiner) if part.strip()] for name in classes}
    joined = [name for name in classes if len(parts[name]) > 1]
    alone = set(classes)
    of_labels = [
        name
        for name in joined
        if alone.issuperset(parts[name]) or (joiner != "/" and all(map(str.isdigit, parts[name])))
    ]
    if of_labels and 4 * len(of_labels) >= len(joined):
        return of_labels[0]
    # Tags come in any position, and make more combinations than there are tags.
    first_words = {parts[name][0] for name in joined}
    later_words = {word for name in joined for word in parts[name][1:]}
    words = {word for name in classes for word in parts[name]}
    if joiner in "|;" and len(words) < sum(map(len, parts.values())):
        return joined[0] if joined else None
    return joined[0] if first_words & later_words and len(words) < len(classes) else None


def warn_of_joined_labels(classes: Sequence[str], column: str) -> None:
    classes = classes[:_MOST_NAMES_COMPARED]
    for joiner in _JOINERS:
        example = _joined_example(classes, joiner) if joiner in "".join(classes) else None
        if example is not None:
            warnings.warn(
                f"the column {column!r} seems to hold several labels in a cell, as in {example!r}, and each "
                "combination counts as one class; give a column for each label, or confirm the classes with classes=",
                stacklevel=5,
            )
            return


def splits_among(names: Iterable[str]) -> list[str]:
    """Return the splits, such as ``train`` and ``test``, that these names are of, if they are of several."""
    found = {frozenset(_SPLIT.findall(name.lower())) for name in names} - {frozenset()}
    if len(found) < 2:
        return []
    return sorted(frozenset.union(*found) - frozenset.intersection(*found))
