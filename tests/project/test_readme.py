"""Every command and code block of the README is run, or checked where it would run these tests again."""

import importlib
import inspect
import os
import re
import shlex
import subprocess

import pytest

from lit_prefetch import PrefetchDataModule
from tests.helpers import ROOT, run, write_folder

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize(
    "module", ["", ".images", ".datasets", ".samplers", ".dali", ".diagnose", ".tensors", ".threads"]
)
def test_every_public_name_is_listed_and_each_argument_described(module):
    home, listed = importlib.import_module(f"lit_prefetch{module}"), (ROOT / "docs/api.md").read_text()
    for name in set(home.__all__) - {"DataError"}:
        thing = getattr(home, name)
        text = f"{inspect.getdoc(thing)}\n{inspect.getdoc(thing.__init__)}"
        assert re.search(rf"`@?{name}\b", listed), name
        assert not [a for a in inspect.signature(thing).parameters if not re.search(rf"^ *{a}:", text, re.M)], name


def test_the_datamodules_table_has_every_argument():
    table = re.findall(r"^\| `.*?\|", (ROOT / "docs/datamodule.md").read_text(), re.M)
    assert set(inspect.signature(PrefetchDataModule).parameters) <= set(re.findall(r"`(\w+)`", "".join(table)))


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(
            r"\w`?\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            path = page.parent / (target or page.name)
            assert os.path.exists(path), f"{page.name}: {target}"
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                f"{page.name}: {anchor}"
            )
