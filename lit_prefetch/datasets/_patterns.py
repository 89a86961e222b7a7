"""From paths, folders, globs, brace patterns and list files to the shards that they name."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence

from lit_prefetch._core.errors import DataError
from lit_prefetch._storage import files as paths
from lit_prefetch._storage.store import Store, in_parallel
from lit_prefetch.datasets._table.text import listed_names

Files = paths.PathLike | Sequence[paths.PathLike]

INDEX_ENDINGS = (".idx", ".lpidx")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def _expanded(pattern: str) -> list[str]:
    if (match := _BRACES.search(pattern)) is None:
        return [pattern]
    first, last, choices = match.groups()
    options = choices.split(",") if choices else [f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1)]
    return [
        name for option in options for name in _expanded(pattern[: match.start()] + option + pattern[match.end() :])
    ]


def _is_glob(part: str, on_the_web: bool) -> bool:
    return bool(re.search(r"[*\[]", part.partition("?")[0]) if on_the_web else re.search(r"[*?\[]", part))


def _matches(store: Store, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """fsspec's own glob leaves a folder out if listing it fails."""
    try:
        entries = [
            entry for entry in store.list(folder or "/") if not entry.name.startswith(".") or parts[0][:1] == "."
        ]
    except (FileNotFoundError, NotADirectoryError):
        return
    if parts[0] == "**":
        yield from _matches(store, folder, parts[1:] or ["*"])
    for name, is_folder, _ in entries:
        if fnmatch.fnmatchcase(name, parts[0]):
            deeper = parts if parts[0] == "**" else parts[1:]
            if is_folder and deeper:
                yield from _matches(store, f"{folder}/{name}", deeper)
            elif not is_folder and len(parts) == 1 and parts[0] != "**":
                yield f"{folder}/{name}"


def _named(store: Store, path: str, kind: str, belongs: Callable[[str], bool], may_list: bool = True) -> list[str]:
    parts = path.replace(os.sep, "/").rstrip("/").split("/")
    first = next((n for n, part in enumerate(parts) if _is_glob(part, path.startswith("http"))), None)
    if (first is None or not paths.is_url(path)) and store.find(path) is not None:
        if not may_list or not path.lower().endswith((".txt", ".list", ".lst")):
            return [path]
        listed = (store.path(paths.beside(path, name)) for name, _ in listed_names(store, path))
        return [
            shard for name in listed for one in _expanded(name) for shard in _named(store, one, kind, belongs, False)
        ]
    if first is None or os.path.isdir(path):
        found = list(filter(belongs, _matches(store, "/".join(parts), ["*"])))
    else:
        found = list(_matches(store, "/".join(parts[:first]), parts[first:]))
    if not (found := sorted(name for name in found if not name.endswith(INDEX_ENDINGS))):
        raise FileNotFoundError(f"no {kind} file matches {path}")
    return found


def shard_paths(store: Store, files: Files, kind: str, endings: tuple[str, ...] = ("",)) -> list[str]:
    """Return the shards that ``files`` names. In a folder, only the files with one of ``endings`` count."""
    given = [os.fspath(entry) for entry in ([files] if isinstance(files, str | os.PathLike) else files)]
    names = [store.path(name) for entry in given for name in ([entry] if os.path.exists(entry) else _expanded(entry))]
    found = in_parallel(lambda name: _named(store, name, kind, lambda n: n.lower().endswith(endings)), names, "Listing")
    if not any(found):
        raise DataError(f"{names} names no {kind} file")
    return [path for group in found for path in group]
