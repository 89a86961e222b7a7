"""Requests to an fsspec store, each with retries and a time limit."""

import asyncio
import html
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from lit_prefetch._adapters import fsspec
from lit_prefetch._adapters.fsspec_internals import Answer, IgnoresRange, options_in_url, path_in
from lit_prefetch._storage.connections import Client, FileSystems, Info, client_for, connections
from lit_prefetch._storage.retrying import StorageError, file_changed, refusal_of, with_retries
from lit_prefetch._utils import urls
from lit_prefetch._utils.file_versions import FileVersion
from lit_prefetch._utils.urls import Secrets, cache_name, shown

T = TypeVar("T")


class Entry(NamedTuple):
    """One name in a folder. Its ``repr`` is part of the disk cache's keys."""

    name: str
    is_folder: bool
    # A remote file's size and its tag, if the listing has one.
    version: str = ""

    @property
    def has_tag(self) -> bool:
        return bool(self.version.partition(" ")[2])


class Remote:
    def __init__(self, options: Mapping[str, Any], retries: int, timeout: float | None) -> None:
        self._options = dict(options)
        self._retries = retries
        self._timeout = timeout
        self.secrets = Secrets()
        # Datasets with the same settings share their connections.
        self._settings = ""
        # By process. A file system that blocks may remember listings, so it is not shared with other datasets.
        self._own_systems: dict[int, FileSystems] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_own_systems": {}, "_settings": ""}

    def name(self, url: str) -> str:
        return cache_name(self.secrets.reveal(url))

    def full_name(self, url: str) -> str:
        return f"{self.name(url)} {self._options!r}"

    async def _client(self, hidden: str) -> Client:
        revealed = self.secrets.reveal(hidden)
        url = urls.split(revealed)
        kind = fsspec.file_system_class(url.protocol.removesuffix("://"))
        link = f"{url.protocol}{url.path}{url.after if url.is_web else ''}"
        if kind.async_impl and not url.is_chain:
            systems = connections().file_systems
        else:
            systems = self._own_systems.setdefault(os.getpid(), FileSystems())
        self._settings = self._settings or repr((self._options, self._timeout, fsspec.settings_in_environment()))
        archive = "" if url.is_web else url.after
        key = (kind, url.before, archive, repr(options_in_url(kind, link)), self._settings)
        system = await systems.get(key, lambda: fsspec.file_system(revealed, self._options, self._timeout))
        return client_for(system, path_in(kind, link), url.is_chain)

    async def _request(self, url: str, request: Callable[[Client], Awaitable[T]], has_pages: bool = False) -> T:
        """With ``has_pages`` it is many requests, and the file system limits the time of each."""

        async def attempt() -> T:
            async with connections().permits:
                client = await self._client(url)
                timeout = self._timeout if client.can_time_out and not has_pages else None
                return await asyncio.wait_for(request(client), timeout)

        return await with_retries(attempt, url, self._retries)

    async def read(self, url: str, start: int, stop: int | None, version: FileVersion | None = None) -> Answer:
        """Read a range. Raise ``FileChanged`` if the answer shows that the file no longer has this version."""
        if stop is not None and stop <= start:
            return Answer(b"")
        return await self._request(url, lambda client: _checked_read(client, url, start, stop, version))

    async def read_with_version(self, url: str, start: int, stop: int | None) -> tuple[Answer, FileVersion | None]:
        """The version is never newer than the bytes."""

        async def request(client: Client) -> tuple[Answer, FileVersion | None]:
            if not client.answers_have_versions:
                version = await _version(client, fresh=False)
                return await _checked_read(client, url, start, stop, None), version
            answer = await _checked_read(client, url, start, stop, None)
            return answer, FileVersion.of(answer.file_size or len(answer.data), answer.version)

        return await self._request(url, request)

    async def version(self, url: str, fresh: bool = False) -> FileVersion | None:
        """Return ``None`` if the store says that there is no such file."""
        try:
            return await self._request(url, lambda client: _version(client, fresh))
        except FileNotFoundError:
            return None

    async def write(self, url: str, data: bytes) -> None:
        await self._request(url, lambda client: client.write(data))

    async def list(self, folder: str) -> list[Entry]:
        url = urls.split(folder)

        async def request(client: Client) -> list[Entry]:
            return _entries(await client.list(), client.path.rstrip("/"), url.is_web)

        if url.is_web:
            return await self._request(url.with_path(url.path.rstrip("/") + "/"), request)
        return await self._request(folder, request, has_pages=True)


async def _version(client: Client, fresh: bool) -> FileVersion | None:
    info = await client.info(fresh)
    if info["type"] != "file" or info.get("mimetype") == "text/html":
        return None
    size = len((await client.read(0, None)).data) if info.get("size") is None else int(info["size"])
    return FileVersion.of(size, fsspec.file_version(info))


async def _answer(client: Client, url: str, start: int, stop: int | None) -> Answer:
    try:
        answer = await client.read(start, stop)
        if stop is not None and len(answer.data) > stop - start:
            raise IgnoresRange("ignores Range requests")
    except IgnoresRange as error:
        raise StorageError(f"the server of {shown(url)} {error}; use one that serves ranges, or a local copy") from None
    except Exception as error:
        refusal = refusal_of(error)
        if refusal is None or refusal.status != 416:
            raise
        return Answer(b"")  # The range starts at or after the end of the file.
    return answer


async def _checked_read(client: Client, url: str, start: int, stop: int | None, version: FileVersion | None) -> Answer:
    answer = await _answer(client, url, start, stop)
    length = answer.length or 0
    if version is not None:
        length = min(version.size, version.size if stop is None else stop) - start
        looks_changed = answer.version not in ("", version.tag) or answer.file_size not in (None, version.size)
        # Ask again to be sure: a server may spell the version differently for a range.
        if (looks_changed or len(answer.data) < length) and version.differs_from(await _version(client, fresh=True)):
            raise file_changed(url)
    if len(answer.data) < length:
        raise ConnectionError(f"the answer ended after {len(answer.data):,} of {length:,} bytes")
    return answer


def _entries(infos: Iterable[Info], folder: str, is_web: bool) -> list[Entry]:
    found = dict[str, Entry]()
    for info in infos:
        path = info["name"].rstrip("/")
        # Some stores keep an empty object that stands for a folder, and list it beside or inside that folder.
        if path == folder or path.endswith("_$folder$"):
            continue
        name = path.rpartition("/")[2]
        if is_web:
            name = unquote(html.unescape(name))
        if info["type"] == "directory" or info["name"].endswith("/"):
            found[name] = Entry(name, True)
        elif name not in found:
            found[name] = Entry(name, False, f"{info.get('size')} {fsspec.file_version(info)}")
    return sorted(found.values())
