"""From paths, folders, globs, brace patterns and list files to the shards that they name."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from braceexpand import braceexpand

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files as paths
from lit_prefetch._utils import urls
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.errors import DataError, parse_bytes, warn
from lit_prefetch._utils.urls import shown
from lit_prefetch.datasets._table.text import MAX_LINE, open_text

Files = paths.PathLike | Sequence[paths.PathLike]

# Indexes, whole or half written.
_NO_SHARDS = (".idx", ".lpidx", ".idx.partial", ".lpidx.partial")
_LISTS = (".txt", ".list", ".lst")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")
_MAGIC = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Format:
    name: str
    # In a folder, only the files with one of these count.
    endings: tuple[str, ...] = ("",)


def _too_many(pattern: str, limit: int) -> DataError:
    return DataError(f"the range of {shown(pattern)} is past the limit of {limit:,} shards; raise max_shards")


def _braced(text: str) -> str:
    return "{" + text + "}"


def _with_own_width(match: re.Match[str]) -> str:
    """``{00..127}`` names what ``%02d`` wrote. The shell would pad every number to three digits."""
    first, last, step = match.groups()
    if step or not first.startswith("0") or not 1 < len(first) < len(last):
        return match[0]
    widest = 10 ** len(first) - 1
    if int(last) <= widest:
        return _braced(f"{first}..{int(last)}")
    padded = _braced(f"{first}..{widest}")
    wider = _braced(f"{widest + 1}..{int(last)}")
    return _braced(f"{padded},{wider}")


def _expanded(pattern: str, limit: int) -> list[str]:
    # braceexpand makes a list of each range before it gives the first name.
    for first, last, step in _RANGE.findall(pattern):
        if abs(int(last) - int(first)) // max(1, int(step or 1)) >= limit:
            raise _too_many(pattern, limit)
    try:
        names = list(itertools.islice(braceexpand(_RANGE.sub(_with_own_width, pattern), escape=False), limit + 1))
    except ValueError:  # A brace that is not closed is part of the name.
        return [pattern]
    if len(names) > limit:
        raise _too_many(pattern, limit)
    return names


def _matches(store: Store, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """fsspec's own glob leaves a folder out if listing it fails."""
    try:
        entries = [entry for entry in store.list(folder) if not entry.name.startswith(".") or parts[0][:1] == "."]
    except (FileNotFoundError, NotADirectoryError):
        return
    if parts[0] == "**":
        yield from _matches(store, folder, parts[1:] or ["*"])
    for name, is_folder, _ in entries:
        if fnmatch.fnmatchcase(name, parts[0]):
            deeper = parts if parts[0] == "**" else parts[1:]
            if is_folder and deeper:
                yield from _matches(store, paths.join(folder, name), deeper)
            elif not is_folder and len(parts) == 1 and parts[0] != "**":
                yield paths.join(folder, name)


def _glob(path: str) -> tuple[str, list[str]]:
    """Return the folder in which a glob starts, and the rest of it. A local name that exists is never a pattern."""
    url = urls.split(path) if paths.is_url(path) else None
    parts = paths.own_path(path).replace(os.sep, "/").rstrip("/").split("/")
    is_local = url is None or url.protocol == "file://"
    for number, part in enumerate(parts):
        is_host = number == 0 and url is not None and url.is_web
        if _MAGIC.search(part) and not is_host and not (is_local and os.path.exists("/".join(parts[: number + 1]))):
            folder = "/".join(parts[:number])
            if url is None:
                return f"{folder}/", parts[number:]
            return url.with_path(folder), list(map(unquote, parts[number:])) if url.is_web else parts[number:]
    return paths.without_final_slash(path), []


def _named(store: Store, path: str, kind: Format) -> list[str]:
    """Return the shards of one file, folder or glob."""
    folder, pattern = _glob(path)
    if not pattern and store.find(path) is not None:
        return [path]
    found = sorted(_matches(store, folder, pattern or ["*"]))
    found = [name for name in found if not paths.own_path(name).endswith(_NO_SHARDS)]
    if not pattern:
        found = [name for name in found if paths.own_path(name).lower().endswith(kind.endings)]
    if not found:
        raise FileNotFoundError(f"no {kind.name} file matches {path}")
    return found


def _given_names(store: Store, entry: str, limit: int) -> Iterator[str]:
    """Expand the braces of one entry, and replace each list file by what it names."""
    for name in [entry] if os.path.exists(entry) else _expanded(entry, limit):
        path = store.path(name)
        if paths.ending(path) not in _LISTS or _glob(path)[1] or store.find(path) is None:
            yield path
            continue
        listed = list(open_text(store, path, None, parse_bytes("max_line", MAX_LINE)).lines())
        if not listed:
            warn(f"the list {path} names no file")
        for _, line in listed:
            yield from (store.path(paths.beside(path, one)) for one in _expanded(line, limit))


def shard_paths(store: Store, files: Files, kind: Format, limit: int) -> list[str]:
    """Return the shards that ``files`` names. Each of its names must match one."""
    given = [os.fspath(entry) for entry in ([files] if isinstance(files, str | os.PathLike) else files)]
    names = [name for entry in given for name in _given_names(store, entry, limit)]
    if not names:
        raise DataError(f"{list(map(shown, given))} names no {kind.name} file")
    found = in_parallel(lambda name: _named(store, name, kind), names, "Listing")
    return [path for group in found for path in group]
