"""``BackgroundGenerator``: any iterable, read ahead on a thread."""

import math
import weakref
from collections.abc import Iterable, Iterator
from typing import TypeVar

from lit_prefetch._core.errors import check_int, check_timeout, describe
from lit_prefetch._core.producer import Producer

T = TypeVar("T")


class BackgroundGenerator(Iterator[T]):
    """Reads ``iterable`` ahead on a thread and yields its items in order, once.

    An error in the source is raised where its item would have come. ``close()``, leaving a ``with``
    block, dropping the last reference and interpreter exit all end the thread.

    Args:
        iterable: Any iterable or iterator.
        depth: The most items held, counting the one being read. ``None`` sets no bound.
        timeout: Seconds to wait for an item before raising ``TimeoutError``.
    """

    reads_ahead = True

    def __init__(self, iterable: Iterable[T], depth: int | None = 4, *, timeout: float | None = None) -> None:
        bound = math.inf if depth is None else check_int("depth", depth)
        timeout = check_timeout("timeout", timeout)
        self._producer = Producer(iter(iterable), describe(iterable), depth=bound, timeout=timeout)
        weakref.finalize(self, self._producer.close).atexit = False
        self._producer.start()

    def __next__(self) -> T:
        try:
            return next(self._producer)
        except KeyboardInterrupt:
            self._producer.stop()
            raise

    def close(self) -> None:
        """End the thread and discard what it read ahead. A stuck source is abandoned with a warning."""
        self._producer.close()

    def __enter__(self) -> "BackgroundGenerator[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
