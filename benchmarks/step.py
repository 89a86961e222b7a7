"""What a step pays for us where we cannot help: whole fits of a linear model on data that costs next to nothing.

The differences are smaller than a shared machine's noise. So short fits take turns in one process, and each figure is
the median of their ratios.
"""

import collections
import logging
import statistics
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from benchmarks.cheap import FEATURES, Linear, NoisyRows, Rows, ScaledRows
from lit_prefetch import PrefetchCallback, PrefetchDataModule

TURNS = 7
STEPS = 2000
BATCH = 8
IMAGES = 8192
IMAGE_BATCH = 64
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class ConvertedRows(Rows):
    def __getitem__(self, index):
        return torch.from_numpy(self.x[index]).float(), int(self.y[index])


class ReshapedRows(Rows):
    """It is known to draw nothing, but is loaded one sample at a time."""

    def __getitem__(self, index):
        return self.x[index].reshape(FEATURES), self.y[index]


class TransformedRows(Rows):
    def __getitem__(self, index):
        return self.transform(self.x[index]), self.y[index]

    def transform(self, row):
        return row * 2


class ComposedRows(TransformedRows):
    """We cannot tell that it draws nothing, so each sample gets a generator of its own."""

    transform = transforms.Compose([lambda row: row * 2])


class Pictures(Dataset):
    """As torchvision's MNIST and CIFAR-10 are: arrays in memory, each made a Pillow image and transformed."""

    def __init__(self, channels, augments):
        shape = (IMAGES, 32, 32, 3) if channels == 3 else (IMAGES, 32, 32)
        self.arrays = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        augmentation = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()] if augments else []
        scaling = [transforms.ToTensor(), transforms.Normalize([0.5] * channels, [0.25] * channels)]
        self.transform = transforms.Compose(augmentation + scaling)

    def __len__(self):
        return len(self.arrays)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.arrays[index])), index % 2


class OnPictures(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32 * 32, 2)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(images[:, 0].flatten(1)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def rows(count):
    return torch.rand(count, FEATURES), torch.randint(2, (count,))


def fit(model, data, *callbacks):
    """`data` and the callbacks are functions that make them, so that no fit inherits another's."""
    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[make() for make in callbacks], **QUIET)
    began = time.perf_counter()
    trainer.fit(model(), data())
    return time.perf_counter() - began


def ready_batches(steps):
    x, y = rows(steps * BATCH)
    return partial(DataLoader, list(zip(x.split(BATCH), y.split(BATCH), strict=True)), None)


def comparisons():
    """Yield a title, our fit and stock's."""
    callback = partial(PrefetchCallback, report=False)
    module = partial(PrefetchDataModule, report=False)
    ready = partial(fit, Linear, ready_batches(STEPS))
    yield "Ready batches of 8, with an empty callback", partial(ready, Callback), ready
    yield "Ready batches of 8, with our callback (target 0.92)", partial(ready, callback), ready
    table = TensorDataset(*rows(STEPS * BATCH))
    gathered = partial(fit, Linear, partial(module, table, batch_size=BATCH))
    shuffled = partial(fit, Linear, partial(DataLoader, table, BATCH, shuffle=True))
    yield "The same rows through the DataModule, over a DataLoader of them (target 0.85)", gathered, shuffled
    yield "The same, over ready batches", gathered, ready
    plain = partial(fit, Linear, partial(LightningDataModule.from_datasets, table, batch_size=BATCH))
    yield "Lightning's own DataModule, over that DataLoader", plain, shuffled
    for size, steps in ((BATCH, STEPS), (64, 800), (2048, 60)):
        own = Rows(*rows(steps * size))
        ours = partial(fit, Linear, partial(module, own, batch_size=size, num_workers=0))
        stock = partial(fit, Linear, partial(DataLoader, own, size, shuffle=True))
        yield f"Own rows through the DataModule, num_workers=0, batches of {size} (target 0.95)", ours, stock
    tensors = rows(800 * 64)
    arrays = [column.numpy() for column in tensors]
    for treatment, own in (
        ("converted", ConvertedRows(*arrays)),
        ("scaled", ScaledRows(*arrays)),
        ("given to a method", TransformedRows(*tensors)),
        ("reshaped", ReshapedRows(*tensors)),
        ("given to a Compose", ComposedRows(*tensors)),
        ("given noise", NoisyRows(*tensors)),
    ):
        ours = partial(fit, Linear, partial(module, own, batch_size=64, num_workers=0))
        stock = partial(fit, Linear, partial(DataLoader, own, 64, shuffle=True))
        yield f"Own rows that are {treatment}, num_workers=0, batches of 64 (target 0.95)", ours, stock
    for kind, channels, augments in (("grey", 1, False), ("colour", 3, False), ("augmented colour", 3, True)):
        for workers in (0, 1):
            loader = partial(DataLoader, Pictures(channels, augments), IMAGE_BATCH, shuffle=True, num_workers=workers)
            stock = partial(fit, OnPictures, loader)
            title = f"The callback on 32 x 32 {kind} Pillow samples, num_workers={workers} (target 0.97)"
            yield title, partial(stock, callback), stock


def speed_over_stock(ours, stock):
    ratios = []
    for turn in range(TURNS):
        seconds = {run: run() for run in ((ours, stock) if turn % 2 else (stock, ours))}
        ratios.append(seconds[stock] / seconds[ours])
    return statistics.median(ratios)


def calls_for_a_step(run):
    """Count the calls of our Python functions on all threads. `run` takes the number of steps."""
    counts = collections.Counter()

    def count(steps, frame, event, _):
        counts[steps] += event == "call" and "/lit_prefetch/" in frame.f_code.co_filename

    for steps in (200, 1200):
        threading.setprofile(partial(count, steps))
        sys.setprofile(partial(count, steps))
        run(steps)
    sys.setprofile(None)
    threading.setprofile(None)
    return (counts[1200] - counts[200]) / 1000


def measure(_, only=""):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    callback = partial(PrefetchCallback, report=False)

    def with_callback(steps):
        fit(Linear, ready_batches(steps), callback)

    def with_module(steps):
        fit(Linear, partial(PrefetchDataModule, TensorDataset(*rows(steps * BATCH)), batch_size=BATCH, report=False))

    # The first fit in a process spends a second on imports.
    with_callback(10)
    with_module(10)
    figures = {title: speed_over_stock(ours, stock) for title, ours, stock in comparisons() if only in title}
    figures["Calls in our code for a step on ready batches (target 40)"] = calls_for_a_step(with_callback)
    figures["The same through the DataModule"] = calls_for_a_step(with_module)
    return figures
