"""How much more memory this process may take."""

from pathlib import Path
from typing import NamedTuple

import psutil
from tqdm import tqdm

from lit_prefetch._core.cgroups import MEMBERSHIP, ROOT, cgroup_folders


class _Names(NamedTuple):
    """What one version of cgroups calls its files, and the lines of ``memory.stat`` that count the page cache."""

    limit: str
    usage: str
    page_cache: tuple[str, str]


_VERSIONS = (
    _Names("memory.max", "memory.current", ("active_file", "inactive_file")),
    _Names("memory.high", "memory.current", ("active_file", "inactive_file")),
    _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _room(folder: Path, names: _Names) -> int | None:
    """Return what is left under one limit. The page cache counts as free, as the system gives it up when needed."""
    try:
        room = int((folder / names.limit).read_text()) - int((folder / names.usage).read_text())
    except (OSError, ValueError):  # No such controller, or the word "max".
        return None
    try:
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        counts = {}
    return max(0, room + sum(int(counts.get(name, 0)) for name in names.page_cache))


def available_memory(root: Path = ROOT, membership: Path = MEMBERSHIP) -> int:
    """Return the bytes that are free on the machine, or under a cgroup's limit if that leaves fewer."""
    rooms = [_room(folder, names) for folder in cgroup_folders("memory", root, membership) for names in _VERSIONS]
    return min([psutil.virtual_memory().available, *(room for room in rooms if room is not None)])


def size_text(size: float) -> str:
    """Return a text such as ``8.25GB``, which ``parse_bytes`` reads."""
    return tqdm.format_sizeof(size, "B")
