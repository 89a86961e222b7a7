"""``Run``: where a trainer is, and the helpers that its run has one of each."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.checkpoints.resume import Resume
from lit_prefetch._lightning.feeding.notices import Notices
from lit_prefetch._lightning.feeding.sharing import DatasetLocks
from lit_prefetch._lightning.meter import TrainerMeter
from lit_prefetch._prefetch.source import Binding
from lit_prefetch._utils.ranks import Collectives

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Run:
    """Lightning's own counters are wrong early in a resumed run, and gone after a run. The answers here hold then."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.meter = TrainerMeter(trainer)
        self.ranks = Collectives(trainer.strategy.root_device, is_alone=trainer.world_size == 1)
        self.notices = Notices(trainer)
        self.locks = DatasetLocks()
        self.overfits = bool(trainer.overfit_batches)
        # The checkpoint that the run started from, until the end of the first epoch.
        self.resume: Resume | None = None
        # Whether the session has left the trainer.
        self.is_closed = False
        # Whether the Tuner is trying out a batch size.
        self.is_tuning_batch_size = False
        self._untrained_when_stopped: int | None = None

    def record_train_start(self) -> None:
        self._untrained_when_stopped = None
        if self.resume is not None:
            self.resume.has_started = True

    def record_stop(self) -> None:
        """A checkpoint may still be saved after the loop is torn down."""
        self._untrained_when_stopped = self.untrained_batches()

    def record_close(self) -> None:
        self.record_stop()
        self.is_closed = True

    def epoch(self) -> int:
        resume = self.resume
        # `estimated_stepping_batches` sets the loaders up before the loop's progress is restored.
        if resume is not None and resume.is_aligned and not resume.has_started:
            return resume.progress.epoch
        return lightning_internals.epoch(self.trainer)

    def batches_left(self) -> float:
        """Return how many train batches ``max_steps`` leaves."""
        trainer = self.trainer
        if trainer.max_steps == -1:
            return math.inf
        return float(max(0, trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)

    def batches_after_this_epoch(self, left_in_epoch: float) -> float:
        """Call just before a step. ``left_in_epoch`` does not count that step."""
        epochs = self.trainer.max_epochs
        is_last_epoch = epochs is not None and epochs != -1 and self.epoch() + 1 >= epochs
        if is_last_epoch or self.trainer.should_stop:
            return 0
        after_this_step = self.batches_left() - 1
        return after_this_step if math.isinf(left_in_epoch) else after_this_step - left_in_epoch

    def untrained_batches(self) -> int:
        """Return how many of the batches that Lightning took it has not trained on."""
        if self._untrained_when_stopped is not None:
            return self._untrained_when_stopped
        return lightning_internals.fetched_but_not_trained(self.trainer)


def binding_of(trainer: Trainer, seed: int | None = None) -> Binding:
    """Return what a trainer tells each loader."""
    return Binding(lightning_internals.data_ranks(trainer), seed, trainer.strategy.root_device, trainer.num_devices)
