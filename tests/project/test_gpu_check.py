import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.__main__ import ITEMS, MARK, OUT_OF_TIME, WHOLE_RUN, run_in_time
from tests.helpers import ROOT, run
from tests.scripts import run_script

pytestmark = pytest.mark.slow


@pytest.fixture
def without_heavy_packages():
    for name in ("hydra", "omegaconf", "google_crc32c"):
        Path(f"{name}.py").write_text("raise ModuleNotFoundError('not installed')")


def run_item(item, work):
    return run_script("-m", "benchmarks.gpu_check", "--item", item, "--work", work, "--device", "cpu").stdout


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The first item makes the photos."""
    folder = tmp_path_factory.mktemp("work")
    run_item("common.machine", folder)
    return folder


@pytest.mark.parametrize("item", list(ITEMS)[1:])
def test_each_item_runs_on_the_cpu(item, work, without_heavy_packages):
    output = run_item(item, work)
    assert MARK in output
    assert (f'{MARK}{{"skipped"' in output) == (item in ("features.cuda_graph", "features.fsdp"))


def test_the_result_file_says_that_a_run_on_the_cpu_proves_nothing(without_heavy_packages):
    done = run("-m", "benchmarks.gpu_check", "--device", "cpu", "--only", "safety.races")
    results = json.loads(Path("gpu-check.json").read_text())
    assert "proves nothing about a GPU" in results.pop("note")
    assert "proves nothing" in done.stdout
    assert {item: result["status"] for item, result in results.items()} == dict.fromkeys(
        ("common.machine", "safety.races"), "passed"
    )


def test_the_resnet_figure_always_has_its_whole_limit():
    before = list(ITEMS)[: list(ITEMS).index("speed.resnet") + 1]
    assert sum(ITEMS[item] for item in before) <= WHOLE_RUN


@pytest.mark.parametrize(
    ("limit", "time_left", "status"), [(40, 0, "skipped"), (40, 0.01, "skipped"), (0.01, 40, "timed out")]
)
def test_an_item_that_the_whole_runs_limit_cuts_is_skipped(limit, time_left, status, monkeypatch):
    stuck = Path("stuck").absolute()
    stuck.write_text("#!/bin/sh\nexec sleep 100\n")
    stuck.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stuck))
    result = run_in_time("safety.races", limit, time_left, [])
    assert result["status"] == status
    assert (result.get("skipped") == OUT_OF_TIME) == (status == "skipped")


def test_a_clone_without_the_kernel_stops_and_says_why():
    for folder in ("lit_prefetch", "benchmarks"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 1
    assert "it was not built" in done.stdout
    assert list(json.loads(Path("gpu-check.json").read_text())) == ["note", "common.machine"]
