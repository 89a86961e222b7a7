"""Hold every loading thread between two items, for a fork or a CUDA graph capture.

A child forked while another thread holds a lock (torch's generator, a logger, a decoder) inherits
that lock closed and hangs. So loading threads work inside ``with working``, and every fork waits for them.
"""

import atexit
import gc
import logging  # noqa: F401  Fork hooks run newest first, and ours must run before logging takes its lock.
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.ranks import has_process_group

# An item that has run for this long is taken to be blocked on I/O, and is not waited for.
_PATIENCE = 5.0
_POLL_SECONDS = 0.001


class _Barrier:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._working: dict[int, float] = {}
        self._pausing: list[int] = []

    def after_fork(self) -> None:
        if self._pausing.count(threading.get_ident()) > 1:  # Forked inside forking(), as loaders' workers are.
            # Collecting the parent's garbage would run destructors that wait for the parent's threads.
            gc.freeze()
        self.reset()

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            while self._pausing and me not in self._pausing:
                self._changed.wait()
            self._working[me] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._working.pop(threading.get_ident(), None)
            if self._pausing:
                self._changed.notify_all()

    def pause(self) -> bool:
        """Return whether every other loading thread has finished its item."""
        me = threading.get_ident()
        with self._changed:
            self._pausing.append(me)
            self._changed.notify_all()
            while True:
                starts = [since for thread, since in self._working.items() if thread not in self._pausing]
                if not starts:
                    return True
                left = max(starts) + _PATIENCE - time.monotonic()
                if left <= 0:
                    return False
                self._changed.wait(left)

    def resume(self) -> None:
        me = threading.get_ident()
        with self._changed:
            if me in self._pausing:
                self._pausing.remove(me)
            self._changed.notify_all()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count as idle while waiting for another loading thread. Otherwise that one could be paused for ever."""
        me = threading.get_ident()
        was_working = me in self._working
        pauses = self._pausing.count(me)
        if was_working:
            self.__exit__()
        for _ in range(pauses):
            self.resume()
        try:
            yield
        finally:
            for _ in range(pauses):
                self.pause()
            if was_working:
                self.__enter__()


working = _Barrier()
waiting = working.waiting


def _wait_for_gloo() -> None:
    """Let gloo's threads finish with the last collective, whoever made it.

    They enter Python to free its tensors, and take a lock of the interpreter as they do.
    Before Python 3.12, a child that is forked at that moment waits for the lock for ever.
    A process that is exiting at that moment aborts.
    """
    if not has_process_group():
        return
    deadline = time.monotonic() + _PATIENCE
    while _is_gloo_awake() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_gloo_awake() -> bool:
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has ended.
            _, is_gloo, fields = path.read_bytes().partition(b"(pt_gloo_runloop) ")
            if is_gloo and not fields.startswith(b"S"):
                return True
    return False


atexit.register(_wait_for_gloo)
if hasattr(os, "register_at_fork"):
    if sys.version_info < (3, 12):
        os.register_at_fork(before=_wait_for_gloo)
    os.register_at_fork(before=working.pause, after_in_parent=working.resume, after_in_child=working.after_fork)


@contextmanager
def paused() -> Iterator[None]:
    """Let every loading thread finish its item, and hold them all until the block ends.

    An item that takes over five seconds may never come. The block then begins without it, with a warning.
    """
    try:
        if not working.pause():
            warn(
                f"lit_prefetch could not pause a loading thread: its batch has taken over {_PATIENCE:g} s, and goes "
                "on loading during the pause. With depth=0 no thread loads."
            )
        yield
    finally:
        working.resume()


@contextmanager
def forking() -> Iterator[None]:
    """As ``paused``, without its warning: a thread that is blocked on I/O holds no lock that a worker needs."""
    try:
        working.pause()
        yield
    finally:
        working.resume()
