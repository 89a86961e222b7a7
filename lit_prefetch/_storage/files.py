"""Read local files and fsspec URLs alike. Nothing stays open, so datasets fork and pickle freely."""

import os
import posixpath
from pathlib import Path
from typing import IO, Any, cast

PathLike = str | os.PathLike[str]


def is_url(path: str) -> bool:
    return "://" in path


def filesystem(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    return cast(tuple[Any, str], url_to_fs(url))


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
    joined = join(os.path.dirname(file), name)
    if not is_url(joined):
        return joined
    scheme, _, rest = joined.rpartition("://")
    return f"{scheme}://{posixpath.normpath(rest)}"


def for_rank(path: PathLike, rank: int) -> Path:
    """``path`` for rank 0, and a name beside it for each other rank."""
    first = Path(path)
    return first.with_stem(f"{first.stem}.rank{rank}") if rank else first


def open_binary(path: str) -> IO[bytes]:
    if is_url(path):
        fs, inner = filesystem(path)
        return cast(IO[bytes], fs.open(inner, "rb"))
    return open(path, "rb")


def read(path: str, start: int = 0, stop: int | None = None) -> bytes:
    if is_url(path):
        fs, inner = filesystem(path)
        return bytes(fs.cat_file(inner, start=start or None, end=stop))
    # No file object: each system call lets go of the GIL, and open() makes several.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = (os.fstat(descriptor).st_size if stop is None else stop) - start
        if start:
            os.lseek(descriptor, start, os.SEEK_SET)
        data = os.read(descriptor, max(0, size))
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    except IsADirectoryError:
        raise IsADirectoryError(f"{path} is a folder, not a file") from None
    finally:
        os.close(descriptor)


def is_file(path: str) -> bool:
    if is_url(path):
        fs, inner = filesystem(path)
        return bool(fs.isfile(inner))
    return os.path.isfile(path)


def stamp(path: str) -> tuple[int, str]:
    """The size of a file, and a text that changes whenever its content may have."""
    if is_url(path):
        fs, inner = filesystem(path)
        return int(fs.size(inner)), str(fs.ukey(inner))
    status = os.stat(path)
    return status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}"
