"""Every command and code block of the README is run, or checked where it would run these tests again."""

import os
import re
import shlex
import subprocess

import pytest

from tests.helpers import ROOT, run, write_folder

README = (ROOT / "README.md").read_text()
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```bash\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]


@pytest.fixture(autouse=True)
def photos(tmp_path):
    for split in ("train", "val"):
        write_folder(tmp_path / "photos" / split)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_commands(command):
    if command[0] == "lit-prefetch":
        output = run("-m", "lit_prefetch", *command[1:]).stdout
        assert ("Best: data.num_workers" if "mode=profile" in command else "val_top1") in output
    elif command[0] == "pip":  # tests/app/test_installed.py installs for real.
        assert "Would install lit-prefetch" in run("-m", *command, "--dry-run", "--no-deps", cwd=ROOT).stdout.replace(
            "_", "-"
        )
    else:
        assert command[0] == "make"
        plan = subprocess.run(
            [*command, "--dry-run", "--always-make", "ARGS="], cwd=ROOT, capture_output=True, text=True
        ).stdout
        assert "-m venv" in plan and {"run": "bin/lit-prefetch", "test": "-m pytest"}[command[1]] in plan


def test_the_default_run_learns_and_shows_progress():
    output = run("-m", "lit_prefetch").stdout
    assert "Epoch 9" in output and float(re.search(r"val_top1: (.*)", output)[1]) > 0.8


def test_code_blocks():
    given = """
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset
import torch
from lit_prefetch.app.model import ConvNet
model, loader = ConvNet(2), DataLoader(TensorDataset(torch.rand(4, 3, 16, 16), torch.zeros(4).long()), 2)
"""
    blocks = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert run("-c", given + "\n".join(blocks)).stdout.count("lit_prefetch: training was") == len(blocks) == 2


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert os.path.exists(page.parent / target), f"{page.name}: {target}"
