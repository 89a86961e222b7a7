"""The one read-ahead loop: a bounded queue between an iterator and its consumer."""

import atexit
import contextvars
import math
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from lit_prefetch._core import gate
from lit_prefetch._core.errors import explain_thread_error
from lit_prefetch._core.thread_settings import ThreadSettings

T = TypeVar("T")

# Seconds that closing waits for the item in flight before it leaves the thread behind.
GRACE = 2.0


def explain_if_read_ahead(error: Exception) -> Exception:
    """If this is one of our threads, and it may be the cause of ``error``, add how to read without it."""
    is_our_thread = threading.current_thread().name.startswith("lit_prefetch")
    return explain_thread_error(error, "depth=0") if is_our_thread else error


class Producer(Iterator[T]):
    """Reads ``source`` in order, on a thread or on the consumer's own, never on both at once.

    The thread holds at most ``depth`` items, counting the one in flight, and stops after ``budget``
    items in all. An item that the thread may not read is read by the consumer when it asks, so a depth
    of 0 means loading inline. So is every item after one for which ``stops_at`` holds.
    With a ``timeout`` every read is on the thread, where it can be given up.

    The thread refers to this object alone: an owner that is dropped can close it from a finalizer.
    """

    def __init__(
        self,
        source: Iterator[T],
        name: str,
        *,
        depth: float,
        budget: float = math.inf,
        timeout: float | None = None,
        device: torch.device | None = None,
        stops_at: Callable[[T], bool] = lambda _: False,
    ) -> None:
        self.name = name
        self.produced = 0
        self._source: Iterator[T] | None = source
        self._depth = depth
        self._budget = budget
        self._timeout = timeout
        self._stops_at = stops_at
        self._has_stopped = False
        self._settings = ThreadSettings(device)
        self._ready: deque[T] = deque()
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        # Whether some thread is inside the source.
        self._busy = False
        self._ended = False
        self._closed = False
        # Whether the consumer waits for an item that the thread would otherwise not read.
        self._wanted = False
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def __len__(self) -> int:
        return len(self._ready)

    @property
    def ended(self) -> bool:
        """Whether the source has run out or failed. Items may still be waiting."""
        return self._ended

    def start(self) -> None:
        if self._thread is None and not self._ended and not self._closed and (self._depth or self._timeout):
            run = contextvars.copy_context().run
            self._thread = threading.Thread(
                target=run, args=(self._run,), name=f"lit_prefetch: {self.name}", daemon=True
            )
            _running.add(self)
            self._thread.start()

    def set_depth(self, depth: float) -> None:
        with self._changed:
            self._depth = depth
            self._changed.notify_all()

    def set_budget(self, budget: float) -> None:
        with self._changed:
            self._budget = budget
            self._changed.notify_all()

    def __next__(self) -> T:
        """Return the next item. The source's error is raised in its place, and ``StopIteration`` ever after."""
        while True:
            with self._changed:
                if self._ready:
                    self._changed.notify_all()
                    return self._ready.popleft()
                if self._ended or self._closed:
                    break
                thread_may_read = self._thread is not None and self._may_read()
                inline = not self._busy and not thread_may_read and self._timeout is None
                if inline:
                    self._busy = True
            if inline:
                self._read()
            else:
                self._wait()
        error = self._error
        self._error = None
        try:
            raise error or StopIteration
        finally:
            del error  # Otherwise the traceback and this frame keep each other, and the source, alive.

    def stop(self) -> None:
        """Ask the thread to end, without waiting for it."""
        if self._pid == os.getpid():  # A forked child has a copy of the lock, but not the thread.
            with self._changed:
                self._closed = True
                self._ready.clear()
                self._error = None
                self._changed.notify_all()

    def join(self, timeout: float | None) -> bool:
        """Wait for the thread to end, and say whether it did."""
        thread = self._thread
        if thread is None or thread is threading.current_thread() or self._pid != os.getpid():
            return True
        with gate.waiting():
            thread.join(timeout)
        return not thread.is_alive()

    def close(self) -> None:
        self.stop()
        if self._source is None or self._pid != os.getpid():
            self.join(0 if self._busy else GRACE)
            return
        if not self.join(min(GRACE, self._timeout or GRACE)):
            warnings.warn(
                f"{self.name} is stuck in a read; its thread is abandoned and ends when the read returns",
                RuntimeWarning,
                stacklevel=2,
            )
        self._source = None

    def _may_read(self) -> bool:
        return len(self._ready) < self._depth and self.produced < self._budget and not self._has_stopped

    def _is_done_waiting(self) -> bool:
        thread_will_read = self._busy or self._wanted or self._may_read()
        return bool(self._ready) or self._ended or self._closed or not thread_will_read

    def _wait(self) -> None:
        self.start()
        with gate.waiting(), self._changed:
            if self._timeout is not None and not self._ready and not self._busy:
                self._wanted = True
                self._changed.notify_all()
            arrived = self._changed.wait_for(self._is_done_waiting, self._timeout)
        if not arrived:
            raise TimeoutError(
                f"{self.name} gave no batch for {self._timeout:g} s; check the source, or raise `timeout`"
            )

    def _run(self) -> None:
        try:
            with self._settings.applied():
                while self._take_turn():
                    self._read(on_thread=True)
        except BaseException as error:  # From setting the thread up: the consumer must not wait for ever.
            self._finish(error)

    def _take_turn(self) -> bool:
        with self._changed:
            while not (self._closed or self._ended):
                if not self._busy and (self._wanted or self._may_read()):
                    self._busy = True
                    self._wanted = False
                    return True
                self._changed.wait()
            return False

    def _read(self, on_thread: bool = False) -> None:
        try:
            with gate.working if on_thread else nullcontext():
                source = self._source
                if source is None or self._closed:
                    raise StopIteration
                item = next(source)
        except StopIteration:
            self._finish(None)
        except BaseException as error:
            self._finish(error)
        else:
            with self._changed:
                self._busy = False
                self.produced += 1
                self._has_stopped = self._has_stopped or self._stops_at(item)
                if not self._closed:
                    self._ready.append(item)
                self._changed.notify_all()

    def _finish(self, error: BaseException | None) -> None:
        with self._changed:
            self._busy = False
            self._ended = True
            self._error = None if self._closed else error
            self._changed.notify_all()


_running: "weakref.WeakSet[Producer[Any]]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter finalises can abort the process.
    producers = list(_running)
    for producer in producers:
        producer.stop()
    deadline = time.monotonic() + GRACE
    for producer in producers:
        producer.join(max(0.0, deadline - time.monotonic()))
