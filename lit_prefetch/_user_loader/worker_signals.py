"""Keep DataLoader workers alive through a signal that is sent to the whole job, as the step may still need them."""

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_prefetch._adapters import torch_internals
from lit_prefetch._user_loader.workers import WorkerLoop, blocking_at_start, wrapping_workers

_POLL_SECONDS = 0.05
_STOPS = (signal.SIGTERM, signal.SIGINT)


@functools.cache
def _shared_flag(pid: int) -> Any:
    """There is one for each process. Persistent workers keep it from run to run."""
    return multiprocessing.RawValue("b", 0)


@contextmanager
def workers_holding_signals() -> Iterator[None]:
    """The workers that this thread starts inside ignore Ctrl-C, and put off SIGTERM, until the end."""
    if os.name != "posix" or not torch_internals.has(torch_internals.WORKER_SIGNALS):
        yield
        return
    is_holding = _shared_flag(os.getpid())
    is_holding.value = True
    try:
        with wrapping_workers(lambda loop: functools.partial(_run_worker, loop, is_holding)), blocking_at_start(_STOPS):
            yield
    finally:
        is_holding.value = False


def _run_worker(loop: WorkerLoop, is_holding: Any, *args: object, **kwargs: object) -> None:
    torch_internals.after_worker_sets_handlers(functools.partial(_set_handlers, is_holding))
    loop(*args, **kwargs)


def _set_handlers(is_holding: Any) -> None:
    def on_ctrl_c(*_: object) -> None:
        if not is_holding.value:
            raise KeyboardInterrupt

    # A thread acts on SIGTERM, because Python runs no handler while the worker is stuck in native code.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda number, _: os.write(writer, bytes([number])))
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, on_ctrl_c)
    threading.Thread(target=_exit_after_sigterm, args=(reader, is_holding), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)


def _exit_after_sigterm(signals: int, is_holding: Any) -> None:
    while os.read(signals, 1)[0] != signal.SIGTERM:
        pass
    while is_holding.value:
        time.sleep(_POLL_SECONDS)
    os._exit(0)  # As torch's own handler does when the parent ends a worker.
