"""Whole `Trainer.fit` against stock Lightning. A sleep stands in for the accelerator, but for the convnet."""

import logging
import time
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from benchmarks import loaders
from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch.app.model import ConvNet
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop

BATCH = 4


class Work:
    def __init__(self, batches, per_sample):
        self.size, self.per_sample = batches * BATCH, per_sample

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.per_sample()
        return torch.zeros(4)


class Steps(LightningModule):
    def __init__(self, step):
        super().__init__()
        self.layer, self.step = torch.nn.Linear(4, 1), step

    def training_step(self, batch):
        self.step()
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def sleep(seconds):
    return lambda: time.sleep(seconds)


def python_work():
    return sum(number * number for number in range(50_000))


def small_operations():
    value = torch.zeros(4)
    for _ in range(3000):
        value = value + 1


def timed_fit(model, *data, epochs=1, callbacks=(), **options):
    """Steps a second: over all of `fit` with its start-up, up to the end of the first epoch, and from there on."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    # The first fit in a process spends a second on imports, whichever the loader.
    Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Steps(int), DataLoader(Work(2, int)))
    ends = []
    callbacks = [*callbacks, LambdaCallback(on_train_epoch_end=lambda *_: ends.append(time.perf_counter()))]
    trainer = Trainer(
        accelerator="cpu", max_epochs=epochs, num_sanity_val_steps=0, callbacks=callbacks, **quiet, **options
    )
    began = time.perf_counter()
    trainer.fit(model, *data)
    rates = {"rate": trainer.global_step / (time.perf_counter() - began)}
    if epochs > 1:
        steps = trainer.global_step / epochs
        rates["first_epoch"] = steps / (ends[0] - began)
        rates["later_epochs"] = steps * (epochs - 1) / (ends[-1] - ends[0])
    return rates


def _with_callback(ours, batches, load, step):
    loader = DataLoader(Work(batches, load), BATCH, shuffle=True)
    return timed_fit(Steps(step), loader, callbacks=[PrefetchCallback(report=False)] * ours)


def balanced(_, ours):
    return _with_callback(ours, 150, sleep(0.02 / BATCH), sleep(0.02))


def free_data(_, ours):
    return _with_callback(ours, 600, int, sleep(0.005))


def resumable(_, ours):
    loader = DataLoader(Work(600, int), BATCH, shuffle=True, num_workers=1)
    return timed_fit(Steps(sleep(0.005)), loader, callbacks=[PrefetchCallback(report=False, resume=ours)])


def python_bound(_, ours):
    return _with_callback(ours, 300, python_work, small_operations)


def short_epochs(_, ours):
    train, val = (Work(batches, sleep(0.03 / BATCH)) for batches in (10, 4))
    if ours:
        data = [PrefetchDataModule(train, val, batch_size=BATCH, num_workers=2, persistent_workers=True, report=False)]
    else:
        data = [DataLoader(part, BATCH, part is train, num_workers=2, persistent_workers=True) for part in (train, val)]
    return timed_fit(Steps(sleep(0.02)), *data, epochs=15)


def convnet(work, ours):
    if ours:
        images = ImageFolder(work / "photos", RandomResizedCrop(loaders.SIZE))
        data = PrefetchDataModule(images, batch_size=64, num_workers=2, device_transform=Normalize(), report=False)
    else:
        data = loaders.pillow(work)
    return timed_fit(ConvNet(2, width=8), data, epochs=2)
