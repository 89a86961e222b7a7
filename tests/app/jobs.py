"""What the tests of the command share: its arguments, its files, and a user's own code that it can name."""

import csv
import os
import re
import signal
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from PIL import Image

QUIET = ["trainer.enable_progress_bar=false", "+trainer.enable_model_summary=false"]
TINY = ["data.image_size=16", "data.batch_size=4", "trainer.max_epochs=1", *QUIET]
PHOTOS = ["data=image_folder", "data.root=photos"]
FOLDER = [*PHOTOS, *TINY]
TWO_RANKS = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
OWN_MODEL = "model._target_=tests.app.jobs.Model"


def checkpoint_in(output):
    return re.search(r"Checkpoint: (.*)", output)[1]


def weights_in(output):
    return torch.load(checkpoint_in(output), weights_only=True)["state_dict"]


def score(output, name):
    """From the last lines of a fit, or from Lightning's table."""
    return round(float(re.findall(rf"{name}\W+([\d.e-]+)", output)[-1]), 4)


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def written(output, name):
    return re.search(rf"Wrote (.*{name})", output)[1]


def images_scored(output):
    return sum(int(row["images"]) for row in rows_of(written(output, "class_accuracy.csv")))


def write_colours(root, names=("blue", "green", "red"), each=20):
    rng = np.random.default_rng(0)
    for name in names:
        Path(root, name).mkdir(parents=True)
        for number in range(each):
            pixels = rng.integers(0, 60, (24, 24, 3), np.uint8)
            pixels[..., ("red", "green", "blue").index(name)] += 180
            Image.fromarray(pixels).save(Path(root, name, f"{number}.png"))


def signal_at(number, hook="on_train_batch_start", call=3, rank=0, target="rank"):
    """Return the override that sends a signal in the hook's `call`th call."""
    keys = f"number:{int(number)},hook:{hook},call:{call},rank:{rank},target:{target}"
    return f"+trainer.callbacks=[{{_target_:tests.app.jobs.Signal,{keys}}}]"


class Signal(Callback):
    def __init__(self, number, hook, call, rank, target):
        self.number, self.calls_left, self.rank, self.target = number, call, rank, target
        setattr(self, hook, self.count)

    def count(self, trainer, *_, **__):
        self.calls_left -= not trainer.sanity_checking
        if self.calls_left or trainer.global_rank != self.rank:
            return
        if self.target == "group":
            os.killpg(0, self.number)
        elif self.target == "parent":
            os.kill(os.getppid(), self.number)
        else:
            signal.raise_signal(self.number)
        if self.target == "rank_and_fail":
            raise RuntimeError("a worker has died")


class Model(LightningModule):
    def __init__(self, hidden=4, output="numbers", fails_with=None, api_key=None, activation=None):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, hidden), torch.nn.Linear(hidden, 3))
        self.output, self.fails_with = output, fails_with

    def training_step(self, batch, batch_idx=0):
        if self.fails_with:
            raise RuntimeError(f"failed with {self.fails_with}")
        return torch.nn.functional.cross_entropy(self.net(batch[0].mean((2, 3))), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def predict_step(self, batch):
        images, labels = batch
        logits = self.net(images.mean((2, 3)))
        return {
            "numbers": logits.argmax(1),
            "squeezed": logits[:, :1].squeeze(),
            "vectors": logits.bfloat16(),
            "tuple": (logits.argmax(1), labels),
            "dict": {"name": ["=1+1"] * len(labels), "path": labels, "mask": images},
            "images": images,
        }[self.output]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scored(Model):
    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.scores[self.current_epoch % len(self.scores)]), batch_size=1)


class WithAnObject(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["folder"] = Path("photos")
