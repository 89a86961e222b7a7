"""``TrainerView``: answers questions about where a trainer is."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.checkpoints.resume import Resume

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class TrainerView:
    """Lightning's own counters are wrong early in a resumed run, and gone after a run. The answers here hold then too.

    Only the session and its hooks call the ``note`` methods. All other code just asks.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.overfits = bool(trainer.overfit_batches)
        # The checkpoint that the run started from, until the end of the first epoch.
        self.resume: Resume | None = None
        # Whether the session has left the trainer.
        self.is_closed = False
        # The trainer's callbacks as of the outermost callback hook that is under way.
        self.outer_callbacks: list[Any] | None = None
        self._untrained_when_stopped: int | None = None

    @property
    def is_in_trial(self) -> bool:
        """The Tuner runs the loop from inside a callback's hook, with a list of callbacks of its own."""
        return self.outer_callbacks is not None and self.outer_callbacks is not self.trainer.callbacks

    @property
    def is_tuning_batch_size(self) -> bool:
        return self.is_in_trial and any(map(lightning_internals.is_batch_size_finder, self.outer_callbacks or ()))

    def note_resume(self, resume: Resume) -> None:
        self.resume = resume

    def note_train_start(self) -> None:
        self._untrained_when_stopped = None
        if self.resume is not None:
            self.resume.has_started = True

    def note_train_epoch_end(self) -> None:
        self.resume = None

    def note_stop(self) -> None:
        """A checkpoint may still be saved after the loop is torn down."""
        self._untrained_when_stopped = self.untrained_batches()

    def note_close(self) -> None:
        self.note_stop()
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
