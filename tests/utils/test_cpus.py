import math
import os

import pytest

from lit_prefetch._utils import limits
from lit_prefetch._utils.limits import cgroup_limit


@pytest.mark.parametrize(
    ("member", "files", "limit"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "400000", "cpu/job/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, member, files, limit):
    for name, text in {"member": member, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limit(tmp_path, tmp_path / "member") == limit


@pytest.mark.parametrize(
    ("affinity", "quota", "ranks", "workers"),
    [(2, math.inf, 1, 2), (64, 3, 1, 3), (64, math.inf, 8, 7), (2, math.inf, 8, 1), (256, math.inf, 1, 16)],
)
def test_auto_workers(monkeypatch, affinity, quota, ranks, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(affinity))
    monkeypatch.setattr(limits, "cgroup_limit", lambda: quota)
    assert limits.auto_workers(ranks) == workers
