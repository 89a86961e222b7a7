"""What the feeds of one run share."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals, xla
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._core import dataset_parts
from lit_prefetch._core.errors import log
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._lightning.meter import Meter
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.resume import Resume
from lit_prefetch._lightning.sharing import shared_with
from lit_prefetch._loading.pipeline import Depths
from lit_prefetch._loading.prefetcher import transforms_by_stage
from lit_prefetch._loading.source import BatchSource

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


def _datasets(loader: object) -> Iterator[Any]:
    for _ in range(8):
        if (loader := getattr(loader, "dataset", None)) is None:
            return
        yield from dataset_parts.parts(loader)


class Context:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.meter, self.ranks = Meter(trainer), Collectives(trainer.strategy.root_device)
        self.overfits = bool(trainer.overfit_batches)
        self.configure(Options())
        # Whether a PrefetchDataModule serves the data, and whether it wants boundaries overlapped.
        self.managed = self.overlaps = False
        self.resume: Resume | None = None
        self.resume_step = 0
        self.before_first_epoch = True
        self.closed = False
        self._val_check_batch: float | None = None
        # Kept for checkpoints that are saved after the loop is torn down.
        self._untrained_when_stopped: int | None = None
        self._said: set[str] = set()
        self._locks: dict[int, threading.RLock] = {}

    def configure(self, options: Options) -> None:
        self.options = options
        self.depths = Depths(options.depth, options.device_depth, options.timeout)
        self.transforms = transforms_by_stage(options.device_transform)

    def manage(self, overlap: bool) -> None:
        self.managed, self.overlaps = True, overlap and not self.trainer.reload_dataloaders_every_n_epochs

    def resume_from(self, resume: Resume) -> None:
        self.resume, self.resume_step, self.before_first_epoch = resume, resume.progress.step, True

    def resume_at(self, step: int) -> None:
        self.resume_step = step

    def start_training(self) -> None:
        self.before_first_epoch, self._untrained_when_stopped = False, None

    def end_epoch_at_this_batch(self) -> None:
        """For a stream that is shorter than its length: let the batch being fetched count as the last."""
        steps, trainer = lightning_internals.end_fetching_here(self.trainer), self.trainer
        if trainer.val_check_batch == trainer.num_training_batches and trainer.check_val_every_n_epoch is not None:
            self._val_check_batch, trainer.val_check_batch = trainer.val_check_batch, steps

    def end_epoch(self) -> None:
        self.trainer.val_check_batch = self._val_check_batch or self.trainer.val_check_batch
        self._val_check_batch = None
        self.resume = None

    def stop(self, *, close: bool) -> None:
        self._untrained_when_stopped, self.closed = self.untrained(), self.closed or close
        self.meter.pause()

    def depths_for(self, loader: object, source: BatchSource) -> Depths:
        if xla.is_device_loader(loader):
            return replace(self.depths, host=0, timeout=None)
        shared = shared_with(self.trainer.lightning_module, source.user_code()) if self.depths.host != 0 else None
        if shared is not None and self.first_time("shared"):
            log.warning(
                "lit_prefetch: %s holds %s, which the step may change meanwhile, so it is read inline. Give it "
                "process workers (num_workers), or a copy of its own, to read it ahead.",
                source.name,
                shared,
            )
        return self.depths if shared is None else replace(self.depths, host=0)

    def warn_of_short_epoch(self, name: str, batches: int) -> None:
        trainer = self.trainer
        if (
            trainer.enable_validation
            and trainer.val_check_batch == trainer.num_training_batches
            and self.first_time("short")
        ):
            warnings.warn(
                f"{name} ended after {batches} batches, though its length promised {trainer.num_training_batches}, so "
                "Lightning skips this epoch's validation. Correct its __len__, or remove it.",
                stacklevel=2,
            )

    def turns_at(self, loader: object) -> AbstractContextManager[Any]:
        """Loaders without workers that share a dataset take turns at it, as they would on one thread."""
        keys = [] if getattr(loader, "num_workers", 0) else [id(dataset) for dataset in _datasets(loader)]
        if not keys:
            return nullcontext()
        lock = next((self._locks[key] for key in keys if key in self._locks), None) or threading.RLock()
        self._locks.update(dict.fromkeys(keys, lock))
        return lock

    def epoch(self) -> int:
        # estimated_stepping_batches sets the loaders up before the loop's progress is restored.
        if self.resume is not None and self.resume.aligned and self.before_first_epoch:
            return self.resume.progress.epoch
        return lightning_internals.epoch(self.trainer)

    def batches_left(self) -> float:
        """How many train batches ``max_steps`` leaves."""
        trainer = self.trainer
        if trainer.max_steps == -1:
            return math.inf
        return float(max(0, trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)

    def batches_after_this_epoch(self, left_in_epoch: float) -> float:
        """As seen from just before a step, which ``left_in_epoch`` does not count."""
        epochs = self.trainer.max_epochs
        if self.trainer.should_stop or (epochs not in (None, -1) and self.epoch() + 1 >= epochs):
            return 0
        return self.batches_left() - 1 - (0 if math.isinf(left_in_epoch) else left_in_epoch)

    def untrained(self) -> int:
        """How many of the batches that Lightning took it has not trained on."""
        if self._untrained_when_stopped is not None:
            return self._untrained_when_stopped
        return lightning_internals.fetched_but_not_trained(self.trainer)

    def first_time(self, what: str) -> bool:
        new = what not in self._said
        self._said.add(what)
        return new

    def warn_of_padding(self, slot: LoopSlot, name: str) -> None:
        if self.first_time(f"padding {slot.stage} {slot.number}"):
            if slot.stage != "train" and slot.alone:
                effect = "self.log, the module's torchmetrics and predictions leave it out, other code does not"
            else:
                effect = "it counts twice" + ", unless drop_last is set" * (slot.stage == "train")
            warnings.warn(
                f"The last {slot.stage} step of {name} has too few samples for every rank, so rank "
                f"{self.trainer.global_rank} repeats a batch as padding; {effect}.",
                stacklevel=2,
            )
