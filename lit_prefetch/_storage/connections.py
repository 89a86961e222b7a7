"""What all the requests of one process share: an event loop, a bound on their number, and open file systems.

Requests are coroutines on fsspec's event loop, which its HTTP and S3 clients need anyway. Its thread is a daemon.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from lit_prefetch._adapters.fsspec import MAX_CONNECTIONS
from lit_prefetch._utils.daemon_threads import DaemonPool

T = TypeVar("T")

# For file systems that block, and for the disk cache.
_MAX_THREADS = 32
_MAX_FILE_SYSTEMS = 16


class FileSystems:
    """Open file systems by key. The oldest is dropped when there are too many, which closes its connections."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    async def get(self, key: Hashable, make: Callable[[], object]) -> Any:
        system = self._open.get(key)
        return await on_thread(lambda: self._make(key, make)) if system is None else system

    def _make(self, key: Hashable, make: Callable[[], object]) -> object:
        with self._lock:
            if key not in self._open:
                self._open[key] = make()
                if len(self._open) > _MAX_FILE_SYSTEMS:
                    del self._open[next(iter(self._open))]
            return self._open[key]


class Connections:
    def __init__(self) -> None:
        from fsspec.asyn import get_loop

        self.loop: asyncio.AbstractEventLoop = get_loop()
        self.permits = asyncio.Semaphore(MAX_CONNECTIONS)
        self.threads = DaemonPool(_MAX_THREADS, "storage read")
        self.file_systems = FileSystems()


# A forked child keeps its parent's alive: closing those connections would close them for the parent too.
_by_process: dict[int, Connections] = {}


def connections() -> Connections:
    process = os.getpid()
    return _by_process.get(process) or _by_process.setdefault(process, Connections())


def start(request: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(request, connections().loop)


def finish(request: Coroutine[Any, Any, T]) -> T:
    """Run a request and wait for it. Ctrl-C cancels it."""
    future = start(request)
    try:
        return future.result()
    finally:
        future.cancel()


async def on_thread(function: Callable[[], T]) -> T:
    """Run blocking code without holding up the other requests."""
    return await asyncio.wrap_future(connections().threads.submit(function))
