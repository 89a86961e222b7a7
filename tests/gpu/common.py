"""What the scripts in `cases/` share. Without a GPU they exit as skipped, unless TRY_ON_CPU is set."""

import logging
import os
import sys
import traceback
import warnings

import lightning as L
import numpy as np
import torch
from PIL import Image

from tests.gpu import SKIPPED

if not torch.cuda.is_available() and not os.environ.get("TRY_ON_CPU"):
    sys.exit(SKIPPED)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def busy(ms):
    """Queue this much work on the GPU. The host goes on."""
    if DEVICE == "cuda":
        torch.cuda._sleep(int(ms * 1.9e6))


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(
        callbacks=list(callbacks), **{"accelerator": DEVICE, "devices": 1, "max_epochs": 1, **quiet, **options}
    )


class Watcher(L.LightningModule):
    """Keeps what `look` returns for each batch."""

    def __init__(self, look=lambda batch: batch):
        super().__init__()
        self.weight, self.look, self.seen = torch.nn.Parameter(torch.ones(1)), look, []

    def training_step(self, batch):
        self.seen.append(self.look(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def photos(folder="photos", count=32):
    for number in range(count):
        os.makedirs(f"{folder}/{number % 2}", exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(noise).resize((200, 150), 3).save(f"{folder}/{number % 2}/{number}.jpg")
    return folder


def each(checks):
    """A check returns what is wrong, if anything."""
    faults = []
    for name, check in checks.items():
        try:
            fault = check()
        except Exception as error:
            traceback.print_exc()
            fault = f"{type(error).__name__}: {error}"[:300]
        print(f"{name}: {fault or 'ok'}", flush=True)
        faults += [f"{name}: {fault}"] if fault else []
    sys.exit(f"FAULT: {'; '.join(faults)}" if faults else 0)
