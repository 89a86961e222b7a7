"""Paths and URLs as text, and reading a local file."""

import os
import posixpath
import sys
from pathlib import Path

PathLike = str | os.PathLike[str]


# What `os.fsencode` and `os.fsdecode` use. `str.encode` and `bytes.decode` take a third of their time.
FILE_NAME_CODEC = (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: PathLike) -> str:
    """A path that still holds after the working directory changes."""
    text = os.fspath(path)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def join(folder: str, name: str) -> str:
    if is_url(name):
        return name
    return posixpath.join(folder, name) if is_url(folder) else os.path.join(folder, name)


def beside(file: str, name: str) -> str:
    """Where ``name`` points when ``file`` names it."""
    if is_url(name) or not is_url(file):
        return join(os.path.dirname(file), name)
    scheme, _, rest = file.partition("?")[0].rpartition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), name))}"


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
