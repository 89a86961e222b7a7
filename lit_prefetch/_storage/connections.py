"""What all the requests of one process share: an event loop, a bound on their number, and open file systems.

Requests are coroutines on fsspec's event loop, which its HTTP and S3 clients need anyway. Its thread is a daemon.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from lit_prefetch._adapters import fsspec_internals
from lit_prefetch._adapters.fsspec import MAX_CONNECTIONS, fresh_info, has_protocol
from lit_prefetch._adapters.fsspec_internals import Answer, coroutine_method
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


Info = Mapping[str, Any]


@dataclass
class Client:
    """For one file of a file system that blocks, such as ``hf`` or ``zip``. Its requests run on threads."""

    system: Any
    path: str
    # A thread cannot be stopped, so only a coroutine has a time limit.
    can_time_out = False
    answers_have_versions = False

    async def read(self, start: int, stop: int | None) -> Answer:
        return await on_thread(lambda: fsspec_internals.blocking_read(self.system, self.path, start, stop))

    async def info(self, fresh: bool) -> Info:
        info = partial(fresh_info, self.system) if fresh else self.system.info
        return dict(await on_thread(lambda: info(self.path)))

    async def list(self) -> Sequence[Info]:
        return tuple(await on_thread(lambda: self.system.ls(self.path, detail=True)))

    async def write(self, data: bytes) -> None:
        await on_thread(lambda: self.system.pipe_file(self.path, data))


class _AsyncClient(Client):
    can_time_out = True

    async def read(self, start: int, stop: int | None) -> Answer:
        return Answer(bytes(await coroutine_method(self.system, "cat_file")(self.path, start=start or None, end=stop)))

    async def info(self, fresh: bool) -> Info:
        return dict(await coroutine_method(self.system, "info")(self.path))

    async def list(self) -> Sequence[Info]:
        return tuple(await coroutine_method(self.system, "ls")(self.path, detail=True))

    async def write(self, data: bytes) -> None:
        await coroutine_method(self.system, "pipe_file")(self.path, data)


class _S3Client(_AsyncClient):
    answers_have_versions = True

    async def read(self, start: int, stop: int | None) -> Answer:
        return await fsspec_internals.s3_read(self.system, self.path, start, stop)


class _HttpClient(_AsyncClient):
    answers_have_versions = True

    async def read(self, start: int, stop: int | None) -> Answer:
        return await fsspec_internals.http_read(self.system, self.path, start, stop)

    async def info(self, fresh: bool) -> Info:
        return await fsspec_internals.http_info(self.system, self.path)


def client_for(system: Any, path: str, is_chain: bool) -> Client:
    if is_chain or not system.async_impl:
        return Client(system, path)
    if has_protocol(system, "http"):
        return _HttpClient(system, path)
    if has_protocol(system, "s3") and fsspec_internals.has_s3_calls(system):
        return _S3Client(system, path)
    return _AsyncClient(system, path)
