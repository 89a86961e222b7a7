"""``BackgroundGenerator``: any iterable, read ahead on a thread."""

import math
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar, cast

from lit_prefetch._prefetch.copying import CannotCopy, makes_new_batches, own_copy
from lit_prefetch._prefetch.producer import Producer
from lit_prefetch._utils.errors import check_int, check_timeout, describe, log

T = TypeVar("T")


class _Held(NamedTuple):
    item: object
    # Whether the source may still write to it.
    is_borrowed: bool = False


class _Copier:
    def __init__(self, name: str) -> None:
        self._name = name
        self._has_failed = False

    def __call__(self, item: object) -> _Held:
        if not self._has_failed:
            try:
                return _Held(own_copy(item))
            except CannotCopy as error:
                self._has_failed = True
                log.warning("lit_prefetch: %s is not read ahead, as its items hold %s.", self._name, error)
        return _Held(item, is_borrowed=True)


class BackgroundGenerator(Iterator[T]):
    """Reads ``iterable`` ahead on a thread and yields its items in order, once.

    Tensors, arrays and their containers are copied, as the source may write its next item over them. An item that
    holds any other object cannot be copied, and ends the reading ahead. A list needs no copies, and neither does a
    ``DataLoader`` with workers or the default collation.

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
        name = describe(iterable)
        self._items: Iterator[_Held] = map(_Held if makes_new_batches(iterable) else _Copier(name), iter(iterable))
        self._timeout = timeout
        self._producer = Producer(self._items.__next__, name, depth=bound, stops_at=lambda held: held.is_borrowed)
        weakref.finalize(self, self._producer.close, timeout).atexit = False
        self._producer.allow(math.inf)

    def __next__(self) -> T:
        try:
            held = self._producer.take(self._timeout) or next(self._items)
        except KeyboardInterrupt:
            self._producer.stop()
            raise
        return cast(T, held.item)

    def close(self) -> None:
        """End the thread and discard what it read ahead. A stuck source is abandoned with a warning."""
        self._producer.close(self._timeout)
        self._items = iter(())

    def __enter__(self) -> "BackgroundGenerator[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
