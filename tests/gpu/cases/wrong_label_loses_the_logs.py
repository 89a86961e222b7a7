"""A label out of range, the usual CUDA error, ends a run as in stock Lightning: with its traceback, and the
logger finalised.
"""

import os
import subprocess
import sys

import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from lit_prefetch import PrefetchCallback
from tests.gpu.common import Watcher, trainer


class Logger(CSVLogger):
    def finalize(self, status):
        print("FINALISED", status, flush=True)


class Net(Watcher):
    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(batch[0] * self.weight, batch[1])
        self.last = loss.item()
        return loss


if kind := os.environ.get("KIND"):
    labels = torch.zeros(160).long()
    labels[80] = 4
    loader = DataLoader(TensorDataset(torch.randn(160, 4), labels), 8, pin_memory="pinned" in kind)
    trainer(*[PrefetchCallback()] * ("ours" in kind), logger=Logger(".", kind)).fit(Net(), loader)
    sys.exit()

pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
kinds = ("stock", "stock pinned", "ours")
runs = {kind: subprocess.Popen([sys.executable, __file__], env={**os.environ, "KIND": kind}, **pipes) for kind in kinds}
ends = {}
for kind, run in runs.items():
    text = run.communicate()[0]
    ends[kind] = {
        "status": run.returncode,
        "traceback": "in training_step" in text,
        "finalised": "FINALISED failed" in text,
    }
    print(
        kind,
        ends[kind],
        "\n".join(line[:160] for line in text.splitlines() if "frame #" not in line)[-3500:] if kind == "ours" else "",
    )
sys.exit(0 if ends["ours"] in (ends["stock"], ends["stock pinned"]) else f"FAULT: {ends}")
