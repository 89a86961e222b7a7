"""Many short epochs with injected faults. Each must end clearly and soon, and nothing may pile up."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import Counter

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule

FAULTS = ("none", "error", "kill", "sigint", "sigterm")
# What each fault must end in. Lightning exits on both signals.
ENDINGS = {
    "none": "clean stop",
    "error": "ValueError",
    "kill": "RuntimeError",
    "sigint": "SystemExit",
    "sigterm": "SIGTERMException",
}
SETUPS = ("threads", "processes", "callback", "callback with workers")
LONGEST_ENDING = 15.0
EPOCHS_PER_RUN = 2


class Samples:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == 30 and self.fault == "error":
            raise ValueError("injected")
        return torch.rand(4096)


class Model(LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.layer, self.fault = torch.nn.Linear(4096, 1), fault

    def training_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (EPOCHS_PER_RUN - 1, 0):
            if self.fault == "kill":
                for worker in multiprocessing.active_children():
                    worker.kill()
                time.sleep(0.2)
            elif self.fault.startswith("sig"):
                os.kill(os.getpid(), getattr(signal, self.fault.upper()))
        return self.layer(batch).mean()

    def validation_step(self, batch):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def run(fault, setup):
    """How the run ended, and how many epochs it began."""
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS_PER_RUN,
        callbacks=[PrefetchCallback(report=False)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if setup.startswith("callback"):
        data = DataLoader(Samples(fault), 2, num_workers=2 * setup.endswith("workers"))
    else:
        kind = "thread" if setup == "threads" else "process"
        data = PrefetchDataModule(Samples(fault), Samples("none"), batch_size=2, num_workers=2, worker_type=kind)
    try:
        trainer.fit(Model(fault), data)
    except BaseException as error:
        return type(error).__name__, trainer.current_epoch + 1
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it after a Ctrl-C.
    return "clean stop", EPOCHS_PER_RUN


def resources():
    gc.collect()
    time.sleep(0.2)  # The feeder threads of closed queues end by themselves.
    me = psutil.Process()
    counts = {"threads": threading.active_count(), "processes": len(me.children(recursive=True)), "files": me.num_fds()}
    return {**counts, "MiB": me.memory_info().rss >> 20}


def soak(wanted):
    """Run so many epochs, and return what went wrong."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Otherwise each worker of a fork server, as Python 3.14 has, takes seconds to import these.
    multiprocessing.set_forkserver_preload(["lightning.pytorch", "lit_prefetch"])
    cases = [(f, s) for s in SETUPS for f in FAULTS if f != "kill" or s.endswith(("processes", "workers"))]
    for setup in SETUPS:  # Warm-up: imports, and the allocator's first blocks.
        run("none", setup)
    before, endings, epochs, slowest, problems = resources(), Counter(), 0, 0.0, []
    while epochs < wanted:
        fault, setup = cases[endings.total() % len(cases)]
        began = time.monotonic()
        ending, begun = run(fault, setup)
        took = time.monotonic() - began
        epochs, slowest = epochs + begun, max(slowest, took)
        endings[f"{fault} -> {ending}"] += 1
        if ending != ENDINGS[fault] or took > LONGEST_ENDING:
            problems.append(f"{fault} with {setup} ended in {ending} after {took:.1f} s")
    after = resources()
    problems += [f"{name} grew" for name in before if after[name] > before[name] + (64 if name == "MiB" else 0)]
    print(f"{epochs} epochs in {endings.total()} runs, the slowest {slowest:.1f} s: {dict(endings)}")
    print(f"before {before}\nafter  {after}")
    print("\n".join(problems) or "Every run ended as it should, and resources stayed flat.")
    return problems
