"""Every command and code block of the README is run, or checked where it would run these tests again."""

import importlib
import inspect
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.helpers import OFFLINE, ROOT, run, write_folder
from tests.scripts import run_script

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()


def commands_in(text):
    blocks = re.findall(r"```bash\n(.*?)```", text, re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


COMMANDS = commands_in(README)


@pytest.mark.parametrize("page", ["README.md", "docs/hydra.md"])
def test_the_job_on_the_command_line(cli, page):
    pytest.importorskip("timm")
    write_folder(Path("new_photos"), ["monday"])
    text = (ROOT / page).read_text().partition("## Other data")[0]
    modes = []
    for command in commands_in(text):
        if command[0] == "lit-prefetch":
            modes.append("fit" if "=" in command[1] else command[1])
            small = ["model.pretrained=false", "data.image_size=40", "trainer.max_epochs=1"]
            assert cli(*command[1:], *(small if modes[-1] == "fit" else []))[1] is None, command
    assert {"fit", "predict"} <= set(modes)
    assert len(Path("predictions.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize("command", [command for command in COMMANDS if command[0] != "lit-prefetch"], ids=" ".join)
def test_commands(command):
    if command[0] == "pip":  # tests/app/test_installed.py installs for real.
        plan = run("-m", *command, "--dry-run", *OFFLINE, cwd=ROOT).stdout
        assert "Would install lit-prefetch" in plan.replace("_", "-")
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
    for split in ("train", "val"):
        write_folder(Path("photos", split))
    given = """
from lightning import Trainer
from torch.utils.data import DataLoader, TensorDataset
import torch
from lit_prefetch.app.model import ConvNet
model, loader = ConvNet(2), DataLoader(TensorDataset(torch.rand(4, 3, 16, 16), torch.zeros(4).long()), 2)
"""
    blocks = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert run_script("-c", given + "\n".join(blocks)).stdout.count("lit_prefetch: training was") == len(blocks) == 2


@pytest.mark.parametrize(
    "module", ["", ".images", ".datasets", ".samplers", ".dali", ".diagnose", ".tensors", ".threads"]
)
def test_every_public_name_is_listed_and_each_argument_described(module):
    home, listed = importlib.import_module(f"lit_prefetch{module}"), (ROOT / "docs/api.md").read_text()
    for name in set(home.__all__) - {"DataError", "PrefetchWarning"}:
        thing = getattr(home, name)
        text = f"{inspect.getdoc(thing)}\n{inspect.getdoc(thing.__init__)}"
        assert f"::: lit_prefetch{module}.{name}\n" in listed, name
        assert not [a for a in inspect.signature(thing).parameters if not re.search(rf"^ *{a}:", text, re.M)], name


def test_links_to_our_files_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for target, anchor in re.findall(r"\w`?\]\((?!https://)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / (target or page.name)
            assert os.path.exists(path), f"{page.name}: {target}"
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                f"{page.name}: {anchor}"
            )
