"""Let the thread that reads from a ``DataLoader`` see its worker processes die.

Torch leaves that to a SIGCHLD handler, which raises on the main thread, and to a poll every five seconds.
The poll is blind after a shutdown and in the middle of a message, where another thread would wait for ever.
"""

import os
import queue
import select
import signal
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data._utils import signal_handling

_POLL = 0.1
# A dying process closes its sockets a moment before it has an exit code.
_DYING = 1.0
_LACKS = {signal.SIGKILL: "memory", signal.SIGBUS: "shared memory"} if os.name == "posix" else {}


def death(iterator: Any) -> str | None:
    """How a worker that was still needed has ended, if one has."""
    for worker, needed in zip(iterator._workers, iterator._workers_status, strict=True):
        if (needed or iterator._persistent_workers) and (code := worker.exitcode) is not None:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            hint = f"; it may have run out of {_LACKS[-code]}" if -code in _LACKS else ""
            return f"a loader's worker process (pid {worker.pid}) {how}{hint}"
    return None


def _read(check: Callable[[], None], handle: int, size: int) -> bytes:
    while True:
        try:
            return os.read(handle, size)
        except BlockingIOError:
            waiting = select.poll()
            waiting.register(handle, select.POLLIN)
            if not waiting.poll(1000 * _POLL):
                check()


class _Results:
    """Takes the place of the queue that the iterator waits on."""

    def __init__(self, results: Any, check: Callable[[], None]) -> None:
        self._results, self._check = results, check
        if os.name == "posix" and (pipe := getattr(results, "_reader", None)) is not None:
            os.set_blocking(pipe.fileno(), False)
            pipe._recv = partial(type(pipe)._recv, weakref.proxy(pipe), read=partial(_read, check))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._results.get(timeout=max(0.0, min(_POLL, deadline - time.monotonic())))
            except queue.Empty:
                self._check()
                if time.monotonic() >= deadline:
                    raise
            except Exception:  # Tensors are fetched from the worker that made them.
                for _ in range(round(_DYING / _POLL)):
                    self._check()
                    time.sleep(_POLL)
                raise


def watch(iterator: Any, error: type[BaseException] = RuntimeError) -> None:
    """Make a wait for a dead worker end in ``error``. Anything but torch's multi-process iterator is left alone."""
    parts = getattr(iterator, "__dict__", {})
    if not parts.keys() >= {"_data_queue", "_workers", "_workers_status", "_persistent_workers"}:
        return
    owner = weakref.proxy(iterator)  # It must still shut down as soon as it is dropped.

    def check() -> None:
        if (message := death(owner)) is not None:
            raise error(message)

    if not is_watched(iterator):
        iterator._data_queue = _Results(iterator._data_queue, check)


def is_watched(iterator: Any) -> bool:
    return isinstance(getattr(iterator, "_data_queue", None), _Results)


def silence_sigchld(iterator: Any) -> None:
    """The handler raises once for each set of workers, so a second error could break off the first one's clean-up."""
    if iterator._worker_pids_set:
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False


def shut_down(iterator: Any) -> None:
    if any(worker.exitcode for worker in iterator._workers):
        # One may have died holding the lock of the result queue, or that of the event which ends the others.
        for worker in iterator._workers:
            worker.kill()
        iterator._workers_done_event = threading.Event()
    iterator._shutdown_workers()
