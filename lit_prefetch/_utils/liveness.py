"""Let the thread that reads from a ``DataLoader`` see its worker processes die.

Torch leaves that to a SIGCHLD handler, which raises on the main thread, and to a poll every five seconds.
The poll is blind after a shutdown and in the middle of a message, where another thread would wait for ever.
"""

import os
import queue
import select
import signal
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from lit_prefetch._adapters.torch_internals import WorkerIterator

_POLL = 0.1
# A dying process closes its sockets a moment before it has an exit code.
_DYING = 1.0
_LACKS: dict[int, str] = {signal.SIGKILL: "memory", signal.SIGBUS: "shared memory"} if os.name == "posix" else {}


def death(iterator: object) -> str | None:
    """Describe how a worker that was still needed has ended. Return ``None`` if all are alive."""
    for worker in WorkerIterator(iterator).needed_workers():
        if (code := worker.exitcode) is not None:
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
        self._results = results
        self._check = check
        pipe = getattr(results, "_reader", None)
        if os.name == "posix" and pipe is not None:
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


def watch(iterator: object, error: type[BaseException] = RuntimeError) -> None:
    """Make a wait for a dead worker end in ``error``. Anything but torch's multi-process iterator is left alone."""
    if not WorkerIterator.is_one(iterator):
        return
    owner = weakref.proxy(iterator)  # It must still shut down as soon as it is dropped.

    def check() -> None:
        if (message := death(owner)) is not None:
            WorkerIterator(owner).abandon_pin_thread()
            raise error(message)

    inside = WorkerIterator(iterator)
    if not isinstance(inside.results, _Results):
        inside.replace_results(_Results(inside.results, check))
