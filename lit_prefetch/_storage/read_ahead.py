"""Remote reads that start before they are needed. Each lives as long as the batch that asked for it."""

import operator
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from lit_prefetch._storage import connections

# A file, and the bytes from a start to a stop in it, or to its end.
Span = tuple[str, int, int | None]
# Reads neighbouring spans of one file.
Fetch = Callable[[Sequence[Span]], Coroutine[Any, Any, dict[Span, bytes]]]

# Neighbours are read together across a gap of up to so many bytes, and up to so many bytes in all.
_GAP = 4096
LONGEST_REQUEST = 8 << 20
# The bound on reads that no batch holds. A whole file, whose size is not known yet, counts as a large photo.
_MAX_UNHELD_BYTES = 256 << 20
_WHOLE_FILE = 1 << 20

_holder = threading.local()


@contextmanager
def holding_reads() -> Iterator[list[object]]:
    """Collect the reads that this thread starts. They are cancelled and freed when the list is dropped."""
    outer = getattr(_holder, "reads", None)
    reads = list[object]()
    _holder.reads = reads
    try:
        yield reads
    finally:
        _holder.reads = outer


def _can_join(group: list[Span], span: Span) -> bool:
    """Whether one request can read both the group and ``span``, which comes after it."""
    path, start, stop = span
    _, group_start, _ = group[0]
    group_path, _, group_stop = group[-1]
    if path != group_path or stop is None or group_stop is None:
        return False
    return 0 <= start - group_stop <= _GAP and stop - group_start <= LONGEST_REQUEST


def _neighbours(spans: Iterable[Span]) -> list[list[Span]]:
    """Group the spans that one request can read."""
    groups: list[list[Span]] = []
    by_path_and_start = operator.itemgetter(0, 1)
    for span in sorted(set(spans), key=by_path_and_start):
        if groups and _can_join(groups[-1], span):
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


def _size(span: Span) -> int:
    _, start, stop = span
    return _WHOLE_FILE if stop is None else stop - start


class _Request:
    def __init__(self, future: Future[dict[Span, bytes]]) -> None:
        self.future = future
        self._process = os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():  # In a forked child, the future's lock may be held for good.
            self.future.cancel()


class ReadsAhead:
    """The early reads of one store in one process."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._requests = weakref.WeakValueDictionary[Span, _Request]()
        # Those that a program asked for outside a loader, oldest first. Each is kept until it is read.
        self._unheld: dict[Span, _Request] = {}

    def __contains__(self, span: Span) -> bool:
        return span in self._requests

    def start(self, spans: Iterable[Span], fetch: Fetch) -> None:
        wanted = {span: self._requests.get(span) for span in spans}
        for group in _neighbours(span for span, request in wanted.items() if request is None):
            request = _Request(connections.start(fetch(group)))
            for span in group:
                wanted[span] = request
                self._requests[span] = request
        held = getattr(_holder, "reads", None)
        if held is not None:
            held.extend(wanted.values())
            return
        self._unheld.update((span, request) for span, request in wanted.items() if request is not None)
        size = 0
        for span in reversed(list(self._unheld)):
            size += _size(span)
            if size > _MAX_UNHELD_BYTES:
                self._unheld.pop(span, None)

    def read(self, span: Span, fetch: Fetch) -> bytes:
        request = self._unheld.pop(span, None) or self._requests.get(span)
        if request is None:
            request = _Request(connections.start(fetch([span])))
        return request.future.result()[span]
