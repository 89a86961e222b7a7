"""Show that long work goes on: as a bar in a terminal, and as a line in the log now and then."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

progress_log = logging.getLogger("lit_prefetch.progress")
SECONDS_BETWEEN_LINES = 30.0


class ProgressLines:
    def __init__(self) -> None:
        self._last_line_at = time.monotonic()

    def update(self, title: str, done: int, total: float | None) -> None:
        now = time.monotonic()
        if now - self._last_line_at >= SECONDS_BETWEEN_LINES:
            self._last_line_at = now
            of_total = "" if total in (None, float("inf")) else f" of {total:,}"
            progress_log.info("%s: %s%s", title, f"{done:,}", of_total)


def with_progress(items: Iterable[T], title: str, total: int | None, delay: float = 0) -> Iterator[T]:
    """Only a node's first rank shows anything. The bar appears after ``delay`` seconds."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        yield from items
        return
    # With `None` there is a bar only in a terminal.
    disable = None if progress_log.isEnabledFor(logging.INFO) else False
    if not delay:
        progress_log.info("%s", title)
    lines = ProgressLines()
    for done, item in enumerate(tqdm(items, title, total, leave=False, delay=delay, disable=disable), 1):
        lines.update(title, done, total)
        yield item
