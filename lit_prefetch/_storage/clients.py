"""One attempt at each kind of request, for each kind of file system."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_prefetch._adapters import fsspec_internals
from lit_prefetch._adapters.fsspec import fresh_info, has_protocol
from lit_prefetch._adapters.fsspec_internals import Answer, coroutine_method
from lit_prefetch._storage.connections import on_thread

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
