"""Fits with Lightning's own features, which can be stopped at any hook and resumed."""

import random
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from tests.helpers import Drawing, Numbers, plain, seed_all, trainer

EPOCHS = 4


class Scaled(Numbers):
    """A hook sets `scale`, as one would set an image size."""

    scale = 1

    def __getitem__(self, index):
        return (super().__getitem__(index) + 1) * self.scale


class ShuffledStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        share = range(20) if info is None else range(info.id, 20, info.num_workers)
        return (Drawing(20)[index] for index in random.sample(share, len(share)))


KEPT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "DataLoader": lambda: DataLoader(Drawing(20), 4, True),
    "scaled": lambda: DataLoader(Scaled(20), 4, True),
    "stream": lambda: DataLoader(ShuffledStream(), 4),
    "stateful": lambda: StatefulDataLoader(Drawing(20), 4, True),
    "stateful with torch's sampler": lambda: StatefulDataLoader(Scaled(20), 4, sampler=RandomSampler(range(20))),
    "DataModule": lambda: PrefetchDataModule(Scaled(20, True), Numbers(4), batch_size=4, num_workers=0),
    "DataModule on threads": lambda: PrefetchDataModule(
        Scaled(20, True), Numbers(4), batch_size=4, num_workers=2, worker_type="thread"
    ),
    "DataModule over a stream": lambda: PrefetchDataModule(ShuffledStream(), Numbers(4), batch_size=4, num_workers=0),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Scaled(20, True), 4, True, num_workers=1),
    "persistent workers": lambda: DataLoader(Scaled(20, True), 4, True, **KEPT),
    "stream on persistent workers": lambda: DataLoader(ShuffledStream(), 4, **KEPT),
    "stateful with workers": lambda: StatefulDataLoader(Scaled(20), 4, sampler=RandomSampler(range(20)), num_workers=1),
    "stateful with persistent workers": lambda: StatefulDataLoader(Numbers(20), 4, True, **KEPT),
}


class Following(lr_scheduler.ReduceLROnPlateau):
    """Its rate depends on every value that it was given, so a missing step or another value shows."""

    def step(self, metrics):
        super().step(metrics)
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.8 + 0.1 * float(metrics) % 0.1


def plateau(monitor, **options):
    return lambda optimizer: {"scheduler": Following(optimizer), "monitor": monitor, **options}


def decay(**options):
    return lambda optimizer: {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), **options}


SCHEDULERS = {
    "none": None,
    "each step": decay(interval="step"),
    "every third step": decay(interval="step", frequency=3),
    "each epoch": decay(),
    "every second epoch": decay(frequency=2),
    "plateau on validation": plateau("val", strict=False),
    "plateau every second epoch": plateau("val", frequency=2, strict=False),
    "plateau on the train epoch": plateau("loss_epoch"),
    "plateau on a metric": plateau("mean"),
    "plateau on a value of the epoch's end": plateau("at_end"),
    "plateau at each step": plateau("loss_step", interval="step"),
    "plateau on validation at each step": plateau("val", interval="step", strict=False),
}


class Counting(pl.Callback):
    """It changes its own state and the optimizer's at each epoch's start."""

    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        trainer.optimizers[0].param_groups[0]["lr"] *= 1 - 0.05 * self.epochs
        for state in trainer.optimizers[0].state.values():
            state["momentum_buffer"].mul_(0.5)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def averaging(**options):
    return [stock.EMAWeightAveraging(decay=0.7, **options)] if hasattr(stock, "EMAWeightAveraging") else []


CALLBACKS = {
    "none": list,
    "accumulation": lambda: [stock.GradientAccumulationScheduler({0: 4, 1: 1, 2: 2})],
    "averaging": averaging,
    "averaging by epochs": lambda: averaging(update_every_n_steps=0, update_starting_at_epoch=1),
    "stochastic averaging": lambda: [stock.StochasticWeightAveraging(0.02, 2, 2)],
    "fine-tuning": lambda: [stock.BackboneFinetuning(1, should_align=False, train_bn=False)],
    "early stopping": lambda: [stock.EarlyStopping("val", min_delta=100, patience=2, strict=False)],
    "counting": lambda: [Counting()],
    "watching": lambda: [stock.Timer("01:00:00:00"), stock.ModelSummary(), stock.TQDMProgressBar()],
}
OPTIONS = {
    "none": {},
    "validation in mid-epoch": {"val_check_interval": 2},
    "validation by steps": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "validation every second epoch": {"check_val_every_n_epoch": 2},
    "no validation": {"limit_val_batches": 0},
    "accumulation": {"accumulate_grad_batches": 2},
    "validation amid accumulation": {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "limit": {"limit_train_batches": 3},
    "max_steps": {"max_steps": 13},
    "min_epochs": {"min_epochs": 4},
}
SAVERS = {
    "each epoch": {},
    "every third step": {"every_n_train_steps": 3},
    "each step": {"every_n_train_steps": 1},
    "each validation": {"save_on_train_epoch_end": False},
}


class Model(pl.LightningModule):
    def __init__(self, scheduler="none", batch_norm=False):
        super().__init__()
        self.scheduler = scheduler
        self.backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4) if batch_norm else nn.Identity())
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 1))
        self.mean = MeanMetric()
        self.gain = 1.0

    def forward(self, batch):
        return self.head(self.backbone(batch.sin() * self.gain)).sub(1).square().mean()

    def training_step(self, batch):
        loss = self(batch)
        self.mean.update(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self(batch), sync_dist=True)

    def on_train_epoch_end(self):
        self.log("at_end", self.head[1].bias.detach().abs().sum())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, momentum=0.5)
        schedule = SCHEDULERS[self.scheduler]
        return optimizer if schedule is None else {"optimizer": optimizer, "lr_scheduler": schedule(optimizer)}


class WithHooks(Model):
    """Its hooks draw, set up the epoch, and change what checkpoints hold."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("slow", torch.zeros(1))
        self.epochs = 0

    def on_train_epoch_start(self):
        self.epochs += 1
        self.temperature *= 0.9
        self.gain = 1 + torch.rand(()).item() + self.current_epoch
        self.trainer.train_dataloader.dataset.scale = 2 + self.current_epoch

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            self.slow.lerp_(self.head[1].bias.detach(), 0.1 * torch.rand(()).item())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]

    def forward(self, batch):
        return super().forward(batch) * self.temperature * (1 + 0.1 * self.epochs)


class Failed(Exception):
    pass


class Killed(BaseException):
    """Stands for SIGKILL: no checkpoint is saved on the way out."""


class Stop(NamedTuple):
    # A signal, `Failed` or `Killed`.
    cause: object
    hook: str
    # The number of the hook's call in this run, from 1.
    call: int = 1


class Stopper(pl.Callback):
    def __init__(self, stop):
        self.stop, self.calls, self.has_fired = stop, 0, False
        setattr(self, stop.hook, self.count)

    def count(self, trainer, *_, **__):
        self.calls += not trainer.sanity_checking
        if self.calls != self.stop.call or self.has_fired:
            return
        self.has_fired = True
        if isinstance(self.stop.cause, type):
            raise self.stop.cause
        signal.raise_signal(self.stop.cause)


class SaveUnlessKilled(stock.OnExceptionCheckpoint):
    def on_exception(self, trainer, module, exception):
        if not isinstance(exception, Killed):
            super().on_exception(trainer, module, exception)


class Job(NamedTuple):
    loader: str = "DataLoader"
    scheduler: str = "none"
    callbacks: str = "none"
    options: str = "none"
    saver: str = "each epoch"
    has_hooks: bool = False
    batch_norm: bool = False

    def fit(self, folder, stop=None, **options):
        """Go on from the folder's latest checkpoint, as the recipe does. Return the module, and if the fit ended."""
        saved = sorted(Path(folder).glob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)
        seed_all(len(saved))
        model = (WithHooks if self.has_hooks else Model)(self.scheduler, self.batch_norm)
        data = {**LOADERS, **WITH_WORKERS}[self.loader]()
        has_datamodule = isinstance(data, PrefetchDataModule)
        callbacks = [
            *([] if stop is None else [Stopper(stop)]),
            *CALLBACKS[self.callbacks](),
            *options.pop("callbacks", ()),
            stock.ModelCheckpoint(folder, **SAVERS[self.saver]),
            SaveUnlessKilled(folder),
        ]
        if not has_datamodule and options.pop("ours", True):
            callbacks.insert(0, PrefetchCallback(resume=True, report=False))
        options = {"max_epochs": EPOCHS, "num_sanity_val_steps": 1, **OPTIONS[self.options], **options}
        options.setdefault("enable_progress_bar", self.callbacks == "watching")
        runner = trainer(callbacks=callbacks, enable_checkpointing=True, **options)
        validation = None if has_datamodule else DataLoader(Drawing(4), 2)
        runner.fit(model, data, validation, ckpt_path=saved[-1] if saved else None)
        return model

    def result(self, stops=(), **options):
        """Return how the job ends after these stops. A stop whose hook never comes lets it end early."""
        shutil.rmtree("job", ignore_errors=True)
        for stop in stops:
            with suppress(SystemExit, Failed, Killed):
                return outcome(self.fit("job", stop, **options))
        return outcome(self.fit("job", **options))


def outcome(model):
    return {"weights": plain(dict(model.state_dict())), "steps": model.trainer.global_step}


def draw_job(rng, share_with_workers=0.1):
    while True:
        loaders = WITH_WORKERS if rng.random() < share_with_workers else LOADERS
        choices = [rng.choice(list(names)) for names in (loaders, SCHEDULERS, CALLBACKS, OPTIONS, SAVERS)]
        job = Job(*choices, has_hooks=rng.random() < 0.5, batch_norm=rng.random() < 0.5)
        if is_possible(job):
            return job


def is_possible(job):
    """Leave out what Lightning refuses, and what a resumed run names in its warning."""
    if job.callbacks == "stochastic averaging" and job.batch_norm:
        return "stream" not in job.loader and job.options in ("none", "accumulation", "limit")
    return not (job.callbacks == "accumulation" and "accumulation" in job.options)
