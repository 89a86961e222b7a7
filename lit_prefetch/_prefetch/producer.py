"""``Producer``: the one thread of a pass, and the bounded queue between it and the consumer."""

import atexit
import contextvars
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._utils.errors import explain_thread_error, warn

T = TypeVar("T")

# Seconds that closing waits for the item in flight before it leaves the thread behind.
GRACE = 2.0


class Producer(Generic[T]):
    """Calls ``read`` on a thread, as far as ``allow`` lets it, and gives the items in order.

    It holds at most ``depth`` items, counting the one being read. It reads none after one for which ``stops_at`` holds.
    ``send`` is called once for each item, in order. Up to ``send_depth`` items that have been sent wait beside the
    others.

    The thread refers to this object alone: an owner that is dropped can close it from a finalizer.
    """

    def __init__(
        self,
        read: Callable[[], T],
        name: str,
        *,
        depth: float,
        stops_at: Callable[[T], bool],
        send: Callable[[T], None] | None = None,
        send_depth: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self.name = name
        # Whether `read` has run out or failed. Items may still be waiting.
        self.has_ended = False
        self._read: Callable[[], T] | None = read
        self._depth = depth
        self._stops_at = stops_at
        self._send = send
        self._send_depth = send_depth
        self._settings = ThreadSettings(device)
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

        # It guards all that follows.
        self._changed = threading.Condition()
        self._unsent: deque[T] = deque()
        self._sent: deque[T] = deque()
        self._error: BaseException | None = None
        self._reads_left: float = 0
        self._has_stopped = False
        # Whether the consumer waits for an item that the thread would otherwise not read.
        self._is_wanted = False
        self._is_reading = False
        self._is_sending = False
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._unsent) + len(self._sent)

    @property
    def fill(self) -> float:
        """How full the queue is, from 0 to 1. Without a bound, one item counts as full."""
        room = self._depth + self._send_depth
        return min(1.0, len(self) / (room if 0 < room < math.inf else 1))

    def allow(self, count: float) -> None:
        """Let the thread go ``count`` items past those that were taken."""
        with self._changed:
            self._reads_left = count - len(self) - self._is_reading - self._is_sending
            self._changed.notify_all()
        if count > 0:
            self._start()

    def take(self, timeout: float | None = None) -> T | None:
        """Return the next item, or raise the error of ``read`` in its place, and ``StopIteration`` ever after.

        ``None`` says that the thread will not read it, so the caller must.
        With a ``timeout`` every read is on the thread, where it can be given up.
        """
        item = self._pop()
        while item is None and self._wait(timeout):
            item = self._pop()
        return item

    def stop(self) -> None:
        """Ask the thread to end, without waiting for it."""
        if self._pid == os.getpid():  # A forked child has a copy of the lock, but not the thread.
            with self._changed:
                self._is_closed = True
                self._unsent.clear()
                self._sent.clear()
                self._error = None
                self._changed.notify_all()

    def join(self, timeout: float | None) -> bool:
        """Wait for the thread to end, and say whether it did."""
        thread = self._thread
        if thread is None or thread is threading.current_thread() or self._pid != os.getpid():
            return True
        with fork_barrier.waiting():
            thread.join(timeout)
        return not thread.is_alive()

    def close(self, timeout: float | None = None) -> None:
        self.stop()
        if self._read is None:  # It was closed before, and may have been abandoned then.
            self.join(0 if self._is_reading else GRACE)
        elif not self.join(min(GRACE, timeout or GRACE)):
            warn(f"{self.name} is stuck in a read; its thread is abandoned and ends when the read returns")
        self._read = None

    def _start(self) -> None:
        if self._thread is None and not self._is_closed:
            run = contextvars.copy_context().run
            name = f"lit_prefetch: {self.name}"
            self._thread = threading.Thread(target=run, args=(self._run,), name=name, daemon=True)
            _running.add(self)
            self._thread.start()

    def _pop(self) -> T | None:
        """Return the next item, if it is there."""
        with self._changed:
            if self._sent:
                self._changed.notify_all()
                return self._sent.popleft()
            if self._is_sending or not self._unsent:
                return None
            self._changed.notify_all()
            item = self._unsent.popleft()
            if self._send is None:
                return item
            self._is_sending = True
        try:
            self._send(item)  # The thread has not got to it, as it is busy with a read.
        finally:
            self._end_send(None)
        return item

    def _wait(self, timeout: float | None) -> bool:
        """Wait for the next item, and return whether there is one."""
        if timeout is not None:
            self._start()
        with fork_barrier.waiting(), self._changed:
            if timeout is not None and not (len(self) or self._is_reading or self._is_sending):
                self._is_wanted = True
                self._changed.notify_all()
            if not self._changed.wait_for(self._is_done_reading, timeout):
                raise TimeoutError(f"{self.name} gave no batch for {timeout:g} s; check the source, or raise `timeout`")
            self._changed.wait_for(lambda: self._sent or not self._is_sending or self._is_closed)
            if len(self):
                return True
            if not self.has_ended and not self._is_closed:
                return False
            error = self._error
            self._error = None
        try:
            raise error or StopIteration
        finally:
            del error  # Otherwise the traceback and this frame keep each other, and the source, alive.

    def _is_done_reading(self) -> bool:
        is_coming = self._is_reading or self._may_read()
        return bool(len(self)) or self._is_sending or self._is_closed or not is_coming

    def _may_read(self) -> bool:
        is_allowed = self._reads_left > 0 and not self._has_stopped and len(self._unsent) < self._depth
        return not self.has_ended and (is_allowed or self._is_wanted)

    # The rest runs on the thread.

    def _run(self) -> None:
        try:
            with self._settings.applied():
                while (job := self._next_job()) is not None:
                    with fork_barrier.working:
                        job()
                    del job
        except BaseException as error:  # From setting the thread up, or from `send`. The consumer must not wait on.
            with self._changed:
                self._unsent.clear()
                self._is_sending = False
                self._end(error)

    def _next_job(self) -> Callable[[], None] | None:
        """Sending comes first, as the consumer needs those items soonest."""
        with self._changed:
            while not self._is_closed:
                if self._unsent and not self._is_sending and len(self._sent) < self._send_depth:
                    self._is_sending = True
                    return partial(self._send_one, self._unsent.popleft())
                if self._may_read():
                    self._reads_left -= 1
                    self._is_wanted = False
                    self._is_reading = True
                    return self._read_one
                has_more_to_send = bool(self._unsent) and self._send_depth > 0
                if self.has_ended and not has_more_to_send:
                    break
                self._changed.wait()
        return None

    def _read_one(self) -> None:
        try:
            read = self._read
            if read is None or self._is_closed:
                raise StopIteration
            item = read()
        except BaseException as error:
            with self._changed:
                self._end(None if isinstance(error, StopIteration) else error)
            return
        with self._changed:
            self._is_reading = False
            self._has_stopped = self._has_stopped or self._stops_at(item)
            if not self._is_closed:
                self._unsent.append(item)
            self._changed.notify_all()

    def _send_one(self, item: T) -> None:
        if self._send is not None and not self._is_closed:
            self._send(item)
        self._end_send(item)

    def _end_send(self, sent: T | None) -> None:
        with self._changed:
            self._is_sending = False
            if sent is not None and not self._is_closed:
                self._sent.append(sent)
            self._changed.notify_all()

    def _end(self, error: BaseException | None) -> None:
        self._is_reading = False
        self.has_ended = True
        self._error = None if self._is_closed else error
        self._changed.notify_all()


class ThreadSettings:
    """Grad mode, inference mode, autocast, the default device and the current CUDA device, as they are now."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        }
        self._cuda: int | None = None
        if device is not None and device.type == "cuda":
            self._cuda = torch.cuda.current_device() if device.index is None else device.index
        elif torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
            # A new thread is on device 0 anyway. Setting it would make a CUDA context, even in a run on the CPU.
            self._cuda = torch.cuda.current_device()
        self._default_device = torch.get_default_device()

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._cuda is not None:
            torch.cuda.set_device(self._cuda)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            if self._default_device.type != "cpu":
                stack.enter_context(self._default_device)
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


def explain_if_read_ahead(error: Exception) -> Exception:
    """If this is one of our threads, and it may be the cause of ``error``, add how to read without it."""
    is_our_thread = threading.current_thread().name.startswith("lit_prefetch")
    return explain_thread_error(error, "depth=0") if is_our_thread else error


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
