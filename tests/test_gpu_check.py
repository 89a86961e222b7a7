import json
from pathlib import Path

import pytest

from benchmarks.gpu_check.__main__ import ITEMS
from tests.helpers import run


@pytest.mark.timeout(560)
def test_the_gpu_check_runs_on_the_cpu_without_the_heavy_packages():
    for name in ("hydra", "omegaconf", "google_crc32c"):
        Path(f"{name}.py").write_text("raise ModuleNotFoundError('not installed')")
    done = run("-m", "benchmarks.gpu_check", "--device", "cpu", timeout=550)
    results = json.loads(Path("gpu-check.json").read_text())
    assert "proves nothing about a GPU" in results.pop("note") and "proves nothing" in done.stdout
    skipped = {"features.cuda_graph", "features.fsdp"}
    assert {item: result["status"] for item, result in results.items()} == {
        item: "skipped" if item in skipped else "passed" for item in ITEMS
    }
