"""Keep Lightning up to date with a loader whose length changes, or that ends before its length says."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._lightning.feeding.notices import Notices
from lit_prefetch._prefetch.reader import ReadAhead

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class EpochLength:
    """Lightning asks for a length once. It stops, and validates, after the batch that this length calls the last."""

    def __init__(self, trainer: Trainer, notices: Notices, name: str) -> None:
        self._trainer = trainer
        self._notices = notices
        self._name = name
        self._usual_val_check_batch: float | None = None

    def follow(self, slot: LoopSlot, length: int | None, is_ours: bool) -> None:
        """A user's own loader is left as Lightning has it."""
        trainer = self._trainer
        if not length or math.isinf(slot.epoch_limit):  # At a limit of 0, Lightning would end the whole fit.
            return
        if not lightning_internals.has(trainer, lightning_internals.CHANGING_LENGTHS):
            return
        limit = lightning_internals.limit_for(trainer, slot.stage, length)
        if not is_ours:
            # A shorter validation only ends early.
            if limit > slot.epoch_limit or (limit < slot.epoch_limit and slot.stage == "train"):
                self._notices.changed_length(self._name, int(slot.epoch_limit), int(limit))
            return
        lightning_internals.set_limit(trainer, slot, limit)
        if slot.stage == "train":
            self._notices.check_validation_interval(self._name)

    def end_at_this_batch(self) -> None:
        """Make the batch that is being fetched count as the epoch's last."""
        trainer = self._trainer
        steps = lightning_internals.end_fetching_here(trainer)
        if trainer.val_check_batch == trainer.num_training_batches and trainer.check_val_every_n_epoch is not None:
            self._usual_val_check_batch = trainer.val_check_batch
            trainer.val_check_batch = steps

    def check_end(self, read_ahead: ReadAhead, limit: float) -> None:
        """Call when the loader runs out. An early end shows only after the last batch, too late to tell Lightning."""
        if read_ahead.taken < limit < math.inf:
            self._notices.short_epoch(self._name, read_ahead.taken)

    def restore(self) -> None:
        """Call at the end of each epoch."""
        if self._usual_val_check_batch:
            self._trainer.val_check_batch = self._usual_val_check_batch
        self._usual_val_check_batch = None
