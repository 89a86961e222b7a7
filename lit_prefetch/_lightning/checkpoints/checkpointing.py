"""What the trainer's checkpoint hooks do for the train loaders."""

from typing import Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.checkpoints import progress, resume
from lit_prefetch._lightning.checkpoints.trained_state import TrainedState
from lit_prefetch._lightning.trainer_view import TrainerView
from lit_prefetch._sources.item import Cursor


class Checkpointing:
    def __init__(self, view: TrainerView) -> None:
        self._view = view
        self._trainer = view.trainer
        # How many train batches there had been at the end of the latest validation.
        self._validated_after: int | None = None
        # Whether Lightning iterated the train loaders before it loaded the checkpoint.
        self._loaders_came_first = False

    def note_validation_end(self) -> None:
        self._validated_after = lightning_internals.batches_processed(self._trainer)

    def save(self, checkpoint: dict[str, Any], states: list[TrainedState], has_datamodule: bool) -> None:
        trainer = self._trainer
        saved = [state for state in states if state.is_saved]
        fit_loop = resume.fit_state(checkpoint)
        if not saved or not fit_loop:
            return
        has_validated = self._validated_after == lightning_internals.batches_processed(trainer)
        is_validation_due = not has_validated and lightning_internals.validation_follows(trainer)
        batches_back = progress.rewind_to_optimizer_step(fit_loop, trainer.accumulate_grad_batches)
        if is_validation_due and not batches_back:
            progress.set_validation_due(fit_loop)
        resume.store(checkpoint, [state.state_dict(batches_back) for state in saved], has_datamodule)

    def load(self, checkpoint: dict[str, Any], has_datamodule: bool, has_train_loaders: bool) -> None:
        fit_loop = resume.fit_state(checkpoint)
        if not fit_loop:
            return
        self._view.note_resume(resume.Resume(checkpoint, fit_loop, has_datamodule))
        self._validated_after = progress.validated_after(fit_loop)
        self._loaders_came_first = has_train_loaders

    def align_loop(self, states: list[TrainedState]) -> None:
        """At the start of training: make the loop go on from where the loaders do."""
        trainer = self._trainer
        resumed = self._view.resume
        if resumed is None or not resumed.is_aligned:
            return
        stored_step = resumed.progress.step
        restored = [state.restored() for state in states]
        if not stored_step:
            lightning_internals.begin_epoch_afresh(trainer)
        elif len(restored) == 1 and isinstance(restored[0], Cursor) and not resumed.progress.is_over:
            # At another global batch size, the same sample has another step number.
            resumed.step = int(min(restored[0].step, trainer.num_training_batches))
            lightning_internals.shift_batch_index(trainer, resumed.step - stored_step)
        if self._loaders_came_first or resumed.step != stored_step:
            lightning_internals.restart_train_iterator(trainer)
