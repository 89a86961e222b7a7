"""How many CPUs and how much memory this rank may use."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from tqdm import tqdm

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cgroup_folders(controller: str, root: Path = ROOT, membership: Path = MEMBERSHIP) -> set[Path]:
    """Return the folders of this process's cgroup (v1 or v2) and of those above it. Some may not exist."""
    folders = {root, root / controller}
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        lines = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base = root / controller if controllers else root
            own = Path(name.lstrip("/"))
            folders.update(base / part for part in (own, *own.parents))
    return folders


_MAX_WORKERS = 16


def _quota(folder: Path) -> float:
    try:
        if (folder / "cpu.max").exists():
            limit, period = (folder / "cpu.max").read_text().split()
        else:
            limit, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
        return int(limit) / int(period) if int(limit) > 0 else math.inf
    except (OSError, ValueError):  # No such controller, or the word "max".
        return math.inf


def cgroup_limit(root: Path = ROOT, membership: Path = MEMBERSHIP) -> float:
    """The tightest CPU quota on this process's cgroup (v1 or v2) and those above it."""
    return min(map(_quota, cgroup_folders("cpu", root, membership)))


def cpus_of_job(root: Path = ROOT) -> int:
    """Return the number of CPUs in the container's cpuset, or else in the whole machine."""
    for name in ("cpuset.cpus.effective", "cpuset/cpuset.effective_cpus"):
        with suppress(OSError, ValueError):
            runs = [[int(end) for end in run.split("-")] for run in (root / name).read_text().split(",")]
            return sum(run[-1] - run[0] + 1 for run in runs)
    return os.cpu_count() or 1


def usable_cpus(local_ranks: int | None = None) -> int:
    """This rank's share of the CPUs that affinity and cgroups leave to the job."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # A launcher that binds each rank to CPUs of its own has already divided them.
    for_node = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or cpus_of_job()
    bound = allowed * ranks <= for_node
    return max(1, int(min(allowed if bound else allowed / ranks, cgroup_limit() / ranks)))


def auto_workers(local_ranks: int | None = None) -> int:
    """Return one worker for each CPU. With more than four CPUs, leave one for the training loop."""
    cpus = usable_cpus(local_ranks)
    return min(_MAX_WORKERS, cpus - 1 if cpus > 4 else cpus)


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
