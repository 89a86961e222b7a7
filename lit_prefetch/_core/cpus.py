"""How many CPUs this rank may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from lit_prefetch._core.cgroups import MEMBERSHIP, ROOT, cgroup_folders

_MOST_WORKERS = 16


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
    return min(_MOST_WORKERS, cpus - 1 if cpus > 4 else cpus)
