"""Threads that never keep the process alive. Python waits at exit for those of a ``ThreadPoolExecutor``."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from lit_prefetch._utils.progress import with_progress

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 1.0


class DaemonPool:
    """Runs functions on up to ``size`` threads. A thread starts when it is needed, and ends when it is idle."""

    def __init__(self, size: int, name: str) -> None:
        self._size = size
        self._name = name
        self._changed = threading.Condition()
        self._tasks = deque[tuple[Future[Any], Callable[[], object]]]()
        self._threads = 0
        self._idle = 0

    def submit(self, function: Callable[[], R]) -> Future[R]:
        future = Future[R]()
        with self._changed:
            self._tasks.append((future, function))
            self._changed.notify()
            if len(self._tasks) > self._idle and self._threads < self._size:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
        return future

    def close(self) -> None:
        """Cancel the functions that have not started. Each thread ends when its function does."""
        with self._changed:
            self._size = 0
            while self._tasks:
                self._tasks.pop()[0].cancel()
            self._changed.notify_all()

    def _work(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks or not self._size, _IDLE_SECONDS)
            self._idle -= 1
            if not self._tasks:
                self._threads -= 1
                return False
            future, function = self._tasks.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        return True


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Iterator[R]:
    """Like ``map``, on threads. At most ``ahead`` items are taken before their results are asked for."""
    pool = DaemonPool(threads, "lit_prefetch map")
    started = deque[Future[R]]()
    try:
        for item in items:
            started.append(pool.submit(partial(function, item)))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.close()


def in_parallel(function: Callable[[T], R], items: Sequence[T], title: str, threads: int = 16) -> list[R]:
    """Map ``function`` over ``items`` on threads. Progress shows if that takes over two seconds."""
    if len(items) < 2:
        return list(map(function, items))
    results = map_ahead(function, items, threads, 16 * threads) if threads > 1 else map(function, items)
    return list(with_progress(results, title, len(items), delay=2))
