"""The command fine-tunes on the GPU, goes on to the same weights after SIGTERM, validates, and predicts with
and without it.
"""

import glob
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.gpu.common import DEVICE, photos

photos(count=64)
data = ["data=image_folder", "data.root=photos", "data.batch_size=8", "trainer.enable_progress_bar=false"]
fit = [
    *data,
    "model=timm",
    "model.pretrained=false",
    "model.mixup=0.2",
    "data.image_size=64",
    "data.augment.erasing=0.2",
]
fit += [
    f"trainer.max_epochs={8 if DEVICE == 'cuda' else 3}",
    *os.environ.get("KEYS", "+trainer.deterministic=true").split(),
]


def start(*arguments, **variables):
    return subprocess.Popen([sys.executable, "-m", "lit_prefetch", *arguments], env={**os.environ, **variables})


def weights(folder):
    newest = max(glob.glob(f"{folder}/**/*.ckpt", recursive=True), key=os.path.getmtime)
    return newest, torch.load(newest, "cpu")["state_dict"]


unbroken, stopped = start(*fit, "hydra.run.dir=a"), start(*fit, "hydra.run.dir=b")
while stopped.poll() is None and not glob.glob("b/**/*.ckpt", recursive=True):
    time.sleep(0.02)
stopped.terminate()
assert (unbroken.wait(), stopped.wait()) == (0, 143)
path, expected = weights("a")
others = [start(mode, *data, f"ckpt_path='{path}'") for mode in ("validate", "predict")]
others.append(start("predict", *data, f"ckpt_path='{path}'", "predictions_path=cpu.pt", CUDA_VISIBLE_DEVICES=""))
others.append(start(*fit, "hydra.run.dir=b", "ckpt_path=last"))
assert [run.wait() for run in others] == [0] * 4
assert [len(Path(name).read_text().splitlines()) for name in ("predictions.csv", "cpu.csv")] == [65, 65]
torch.testing.assert_close(weights("b")[1], expected, rtol=0, atol=0)
