"""Small helpers for datasets that thread workers share."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

__all__ = ["ReadWriteLock", "ThreadSafeIterator", "thread_safe_generator"]

T = TypeVar("T")
P = ParamSpec("P")


class ThreadSafeIterator(Iterator[T]):
    """An iterator that many threads may advance. Each item goes to exactly one of them.

    Args:
        iterable: The source of the items.
    """

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterator = iter(iterable)
        self._lock = threading.Lock()

    def __next__(self) -> T:
        with self._lock:
            return next(self._iterator)


def thread_safe_generator(function: Callable[P, Iterable[T]]) -> Callable[P, ThreadSafeIterator[T]]:
    """Make a generator function return a ``ThreadSafeIterator``.

    Args:
        function: The generator function.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> ThreadSafeIterator[T]:
        return ThreadSafeIterator(function(*args, **kwargs))

    return wrapper


class ReadWriteLock:
    """Many readers or one writer, served in the order in which they came, so that neither starves.

    It is not reentrant: a thread that asks again while it holds the lock gets an error, not a deadlock.
    A pickled copy is a new, free lock.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Each holder and waiter in order of arrival: its thread, and whether it writes.
        self._line: dict[int, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @contextmanager
    def read(self) -> Iterator[None]:
        yield from self._hold(writes=False)

    @contextmanager
    def write(self) -> Iterator[None]:
        yield from self._hold(writes=True)

    def _hold(self, writes: bool) -> Iterator[None]:
        me = threading.get_ident()
        if me in self._line:
            raise RuntimeError("this thread already holds the ReadWriteLock, which is not reentrant")
        try:
            with self._changed:
                self._line[me] = writes
                self._changed.wait_for(lambda: self._may_enter(me))
            yield
        finally:
            with self._changed:
                self._line.pop(me, None)
                self._changed.notify_all()

    def _may_enter(self, me: int) -> bool:
        for thread, writes in self._line.items():
            if thread == me:
                break
            if writes or self._line[me]:
                return False
        return True
