"""Single requests to fsspec's file systems.

fsspec's own ``cat_file`` hides the answer's headers, and may read ahead or ask for the size first.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_prefetch._adapters import features
from lit_prefetch._adapters.fsspec import MAX_CONNECTIONS, file_version

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)")


class Answer(NamedTuple):
    data: bytes
    # The rest is what the answer says, if it does: its own length, and the size and version of its file.
    length: int | None = None
    file_size: int | None = None
    version: str = ""
    is_web_page: bool = False


class IgnoresRange(Exception):
    """The server began to send something other than the range, such as the whole file."""


def options_in_url(kind: Any, url: str) -> object:
    """Return the options that a file system of this class takes from a URL, such as a host or an account."""
    return kind._get_kwargs_from_urls(url)


def path_in(kind: Any, url: str) -> str:
    return str(kind._strip_protocol(url))


def coroutine_method(system: Any, name: str) -> Any:
    return getattr(system, f"_{name}")


def _range_header(start: int, stop: int | None) -> dict[str, str]:
    if not start and stop is None:
        return {}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}


def _length_and_size(content_range: str | None) -> tuple[int | None, int | None]:
    match = _CONTENT_RANGE.match(content_range or "")
    if match is None:
        return None, None
    first, last, size = match.groups()
    return None if first is None else int(last) - int(first) + 1, None if size == "*" else int(size)


def _close_surplus(connector: Any) -> None:
    """aiohttp bounds only the connections in use. A table may name its images on thousands of hosts."""
    idle = getattr(connector, "_conns", {})
    count = sum(map(len, idle.values())) + len(getattr(connector, "_acquired", ()))
    while count >= MAX_CONNECTIONS and len(idle) > 1:
        host, connections = next(iter(idle.items()))
        if connections:
            protocol, _ = connections.pop()
            protocol.close()
            count -= 1
        if not connections:
            del idle[host]


async def _http_request(system: Any, method: str, url: str, headers: Mapping[str, str]) -> Any:
    options = dict(system.kwargs)
    # A range of a compressed answer is no range of the file.
    options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
    session = await system.set_session()
    _close_surplus(session.connector)
    return await session.request(method, system.encode_url(url), **options)


def _is_encoded(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _http_version(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")


async def http_read(system: Any, url: str, start: int, stop: int | None) -> Answer:
    async with await _http_request(system, "GET", url, _range_header(start, stop)) as response:
        if response.status >= 400:
            await response.read()  # The connection can then be used again.
            response.raise_for_status()
        is_web_page = response.content_type == "text/html"
        is_too_long = stop is not None and (response.content_length or 0) > stop
        if response.status != 206 and (start or is_too_long):
            raise IgnoresRange("answers with a web page" if is_web_page else "ignores Range requests")
        if response.status != 206 or not _is_encoded(response) or not _range_header(start, stop):
            length, size = _length_and_size(response.headers.get("Content-Range"))
            return Answer(await response.read(), length, size, _http_version(response), is_web_page)
    # The file is stored compressed, and the range is of that form. It can be read only whole.
    whole = None if start else await http_read(system, url, 0, None)
    if whole is None or len(whole.data) > (stop or 0):
        raise IgnoresRange(f"sends it with Content-Encoding: {response.headers['Content-Encoding']}")
    return whole


async def http_info(system: Any, url: str) -> dict[str, Any]:
    """Return what fsspec's ``info`` would. That one answers any failure with a second request at once."""
    async with await _http_request(system, "HEAD", url, {}) as response:
        # A signed URL is often good for GET alone, and some servers have no HEAD.
        if response.status in (408, 429) or (response.status >= 500 and response.status != 501):
            response.raise_for_status()
        if response.ok and response.content_length is not None:
            return _http_file(response, response.content_length)
    async with await _http_request(system, "GET", url, _range_header(0, 1)) as response:
        if response.status == 416:
            return {**_http_file(response, 0), "type": "file"}  # It is empty.
        response.raise_for_status()
        if response.status != 206:
            return _http_file(response, response.content_length)
        return _http_file(response, _length_and_size(response.headers.get("Content-Range"))[1])


def _http_file(response: Any, size: int | None) -> dict[str, Any]:
    kind = "directory" if response.content_type == "text/html" else "file"
    return {"type": kind, "size": None if _is_encoded(response) else size, "ETag": _http_version(response)}


def has_s3_calls(system: Any) -> bool:
    missing = features.missing_from(system, ["_call_s3", "req_kw"])
    return features.is_on("checking a file's version with each read from S3", "this version of s3fs", missing)


async def s3_read(system: Any, path: str, start: int, stop: int | None) -> Answer:
    bucket, key, version_id = system.split_path(path)
    options = {**system.req_kw, **_range_header(start, stop)}
    if version_id:
        options["VersionId"] = version_id
    response = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
    try:
        data = await response["Body"].read()
    finally:
        response["Body"].close()
    return Answer(data, *_length_and_size(response.get("ContentRange")), file_version(response))


def blocking_read(system: Any, path: str, start: int, stop: int | None) -> Answer:
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    is_whole = not start and stop is None
    if is_whole or type(system).cat_file is not AbstractFileSystem.cat_file:
        return Answer(bytes(system.cat_file(path, start=start or None, end=stop)))
    with system.open(path, "rb") as file:
        if isinstance(file, AbstractBufferedFile):  # Its `read` would fetch a block of several megabytes.
            stop = file.size if stop is None else min(stop, file.size)
            return Answer(bytes(file._fetch_range(start, stop)) if start < stop else b"")
        file.seek(start)
        return Answer(file.read(-1 if stop is None else stop - start))
