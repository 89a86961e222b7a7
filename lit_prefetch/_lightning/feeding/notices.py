"""The warnings about a run's loaders. Each is given once in a run."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._utils.errors import log, warn
from lit_prefetch.images._datasets import Reception

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Notices:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._given: set[str] = set()

    def check_reception(self, reception: Reception) -> None:
        if reception.obstacle is not None and self._is_new(reception.obstacle):
            log.warning(reception.message())

    def short_epoch(self, name: str, batches: int) -> None:
        trainer = self._trainer
        validates_at_the_end = trainer.enable_validation and trainer.val_check_batch == trainer.num_training_batches
        if validates_at_the_end and self._is_new("short epoch"):
            warn(
                f"{name} ended after {batches} batches, though its length promised {trainer.num_training_batches}, so "
                "Lightning skips this epoch's validation. Correct its __len__, or remove it."
            )

    def changed_length(self, name: str, before: int, now: int) -> None:
        if self._is_new(f"changed length {name}"):
            effect = "leaves out the rest" if now > before else "may skip this epoch's validation"
            warn(
                f"{name} now has {now} batches, but Lightning still goes by {before}, and so {effect}. Set "
                "reload_dataloaders_every_n_epochs=1, or make it a lit_prefetch.Loader."
            )

    def check_validation_interval(self, name: str) -> None:
        trainer = self._trainer
        interval = trainer.val_check_batch
        if interval is None or math.isinf(interval) or trainer.check_val_every_n_epoch is None:
            return
        if trainer.enable_validation and interval > trainer.num_training_batches and self._is_new("interval"):
            warn(
                f"{name} has {trainer.num_training_batches} batches in this epoch, fewer than val_check_interval="
                f"{interval}, so Lightning does not validate. Give the interval as a fraction, or set "
                "check_val_every_n_epoch=None to count it across epochs."
            )

    def check_sharding(self, name: str) -> None:
        """Call for a loader that divides its data among the ranks."""
        trainer = self._trainer
        if not lightning_internals.shards_users_loaders(trainer) and trainer.is_global_zero and self._is_new("sharded"):
            warn(
                f"use_distributed_sampler=False does not apply to {name}: the ranks still divide its data, once. For "
                "each rank to read all of its own, use Loader(..., rank=0, world_size=1)."
            )

    def resume_option(self, name: str) -> None:
        warn(
            f"{name} has no state, so the interrupted epoch may repeat or miss samples. With "
            "PrefetchCallback(resume=True), later checkpoints go on from the next batch."
        )

    def padding(self, name: str, slot: LoopSlot) -> None:
        if not self._is_new(f"padding {slot.stage} {slot.number}"):
            return
        if slot.stage == "train":
            effect = "it counts twice, unless drop_last is set"
        elif slot.alone:
            effect = "self.log, the module's torchmetrics and predictions leave it out, other code does not"
        else:
            effect = "it counts twice"
        warn(
            f"The last {slot.stage} step of {name} has too few samples for every rank, so rank "
            f"{self._trainer.global_rank} repeats a batch as padding; {effect}."
        )

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._given
        self._given.add(topic)
        return is_new
