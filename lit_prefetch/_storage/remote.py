"""Single requests to an fsspec store, each with retries and a time limit."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_prefetch._adapters.fsspec import file_system, file_version
from lit_prefetch._storage.retrying import PastTheEnd, StorageError, with_retries
from lit_prefetch._storage.secrets import Secrets, shown

CONNECTIONS = 64


class Entry(NamedTuple):
    name: str
    is_folder: bool
    # Changes with the content, where the listing shows that.
    version: str = ""


class Remote:
    def __init__(self, options: Mapping[str, Any], retries: int, timeout: float | None) -> None:
        self._options = dict(options)
        self._retries = retries
        self._timeout = timeout
        self.secrets = Secrets()
        self._systems: dict[tuple[int, str], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_systems": {}}

    def full_name(self, url: str) -> str:
        return f"{self.secrets.reveal(url)} {self._options!r}"

    def _locate(self, url: str) -> tuple[Any, str]:
        from fsspec.core import strip_protocol

        url = self.secrets.reveal(url)
        scheme, _, rest = url.rpartition("://")
        # A connection does not survive a fork. A chain such as `zip://a::s3://b` may name a file of its own.
        key = (os.getpid(), f"{scheme}://{rest if '://' in scheme else rest.partition('/')[0]}")
        if key not in self._systems:
            self._systems.setdefault(key, file_system(url, self._options, CONNECTIONS))
        return self._systems[key], strip_protocol(next(part for part in url.split("::") if "://" in part))

    def _call(self, method: str, url: str, *data: bytes, **arguments: object) -> Any:
        def request() -> Any:
            system, path = self._locate(url)
            limit = {"timeout": self._timeout} if system.async_impl and "::" not in url else {}
            return getattr(system, method)(path, *data, **arguments, **limit)

        return with_retries(request, url, self._retries)

    def read(self, url: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        try:
            data = bytes(self._call("cat_file", url, start=start or None, end=stop))
        except PastTheEnd:
            return b""
        if stop is not None and len(data) > stop - start:
            raise StorageError(
                f"the server of {shown(url)} ignores Range requests; use one that has them, or a local copy"
            )
        return data

    def write(self, url: str, data: bytes) -> None:
        self._call("pipe_file", url, data)

    def stamp(self, url: str) -> tuple[int, str] | None:
        """The size and version of a file. ``None`` if the store says that there is none."""
        try:
            info = self._call("info", url)
        except FileNotFoundError:
            return None
        if info["type"] != "file" or (url.startswith("http") and info.get("mimetype") == "text/html"):
            return None
        size = len(self.read(url)) if info.get("size") is None else int(info["size"])
        # Where the store cannot say whether a file has changed, nothing derived from it is used again.
        return size, file_version(info) or os.urandom(8).hex()

    def list(self, url: str) -> list[Entry]:
        own = self._locate(url)[1].rstrip("/")
        found = dict[str, Entry]()
        for info in self._call("ls", url if not url.startswith("http") else url.rstrip("/") + "/", detail=True):
            # Some stores keep an empty object to mark a folder, and list it beside or inside that folder.
            path = info["name"].rstrip("/")
            if path != own and not path.endswith("_$folder$"):
                name = path.rpartition("/")[2]
                is_folder = info["type"] == "directory" or info["name"].endswith("/")
                if is_folder or name not in found:
                    found[name] = Entry(
                        name, is_folder, "" if is_folder else f"{info.get('size')} {file_version(info)}"
                    )
        return sorted(found.values())
