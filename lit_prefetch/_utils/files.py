"""Paths and URLs as text, and reading and writing a local file."""

import os
import posixpath
import re
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from lit_prefetch._utils import urls

PathLike = str | os.PathLike[str]


# What `os.fsencode` and `os.fsdecode` use. `str.encode` and `bytes.decode` take a third of their time.
FILE_NAME_CODEC = (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: PathLike) -> str:
    """A path that still holds after the working directory changes."""
    text = os.fspath(path)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def own_path(path: str) -> str:
    """Return the part that names the file: without a protocol, a query or an archive's location."""
    return urls.split(path).path if is_url(path) else path


def ending(path: str) -> str:
    """Return the last suffix in lower case, such as ``.csv``."""
    return os.path.splitext(own_path(path))[1].lower()


def without_final_slash(folder: str) -> str:
    if not is_url(folder):
        return folder.rstrip("/") or "/"
    url = urls.split(folder)
    return url.with_path(url.path.rstrip("/"))


def join(folder: str, name: str) -> str:
    """``name`` is a URL, or a path as it is spelled on disk."""
    if is_url(name):
        return name
    if not is_url(folder):
        return os.path.join(folder, name)
    if name.startswith("/"):
        return name
    url = urls.split(folder)
    return url.with_path(posixpath.join(url.path, url.escaped(name)))


def parent(path: str) -> str:
    """Return the folder of a file. A web address loses its query, which is the file's own."""
    if not is_url(path):
        return os.path.dirname(path)
    url = urls.split(path)
    if url.is_web:
        url = url._replace(after="")
    return url.with_path(posixpath.dirname(url.path))


def beside(file: str, name: str) -> str:
    """Where ``name`` points when ``file`` names it."""
    if is_url(name) or not is_url(file):
        return join(os.path.dirname(file), name)
    url = urls.split(parent(file))
    return url.with_path(posixpath.normpath(posixpath.join(url.path, url.escaped(name))))


def companion(path: str, suffix: str, *, replace: bool = False) -> str | None:
    """Return the file's name with ``suffix`` added, or in place of its own. A signed URL has no such neighbour."""
    own = own_path(path)
    name = (os.path.splitext(own)[0] if replace else own) + suffix
    if not is_url(path):
        return name
    url = urls.split(path)
    return None if url.after.startswith("?") else url.with_path(name)


def for_rank(path: PathLike, rank: int) -> Path:
    """``path`` for rank 0, and a name beside it for each other rank."""
    first = Path(path)
    return first.with_stem(f"{first.stem}.rank{rank}") if rank else first


def read(path: str, start: int = 0, stop: int | None = None) -> bytes:
    """Read a local file, or a part of it."""
    # No file object: each system call lets go of the GIL, and open() makes several.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = (os.fstat(descriptor).st_size if stop is None else stop) - start
        if start:
            os.lseek(descriptor, start, os.SEEK_SET)
        data = os.read(descriptor, max(0, size))
        while len(data) < size:
            more = os.read(descriptor, size - len(data))
            if not more:
                break
            data += more
        return data
    except IsADirectoryError:
        raise IsADirectoryError(f"{path} is a folder, not a file") from None
    finally:
        os.close(descriptor)


def write(path: str, data: bytes) -> None:
    """Write a local file so that it appears whole or not at all."""
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def chosen_cache_folder() -> str | None:
    folder = os.environ.get("LIT_PREFETCH_CACHE")
    if folder and re.fullmatch(r"\s*(auto|[\d.]+\s*[kmgt]i?b)\s*", folder, re.IGNORECASE):
        raise ValueError(
            f"LIT_PREFETCH_CACHE names the folder for derived files, and {folder!r} looks like a size. "
            f"For the cache in memory, set LIT_PREFETCH=cache={folder}. For a folder of that name, write ./{folder}."
        )
    return folder
