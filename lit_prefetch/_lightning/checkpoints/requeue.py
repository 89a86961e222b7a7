"""Hold SLURM's requeue signal until a checkpoint can say exactly which batches were trained on."""

from collections.abc import Callable
from types import FrameType

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._lightning.trainer_view import TrainerView

# Ranks notice the signal at different steps, and must all save after the same one.
_STEPS_TO_AGREE = 3
Handler = Callable[[int, FrameType | None], None]


class Requeue:
    def __init__(self, view: TrainerView, ranks: Collectives) -> None:
        self._view = view
        self._ranks = ranks
        # Lightning's own handler, once `on_signal` has taken its place.
        self.save_and_requeue: Handler | None = None
        self._held_signal: int | None = None
        self._count = 0

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self._held_signal = number
        if self._view.is_closed or not self._view.trainer.training:
            self.release()

    def after_step(self) -> None:
        if self._held_signal is None:
            return
        if self._ranks.available:
            step = lightning_internals.batches_processed(self._view.trainer)
            agreed_step = self._ranks.first_proposal(f"requeue/{self._count}", step + _STEPS_TO_AGREE)
            if step < agreed_step:
                return
        self.release()

    def release(self) -> None:
        """Pass a held signal on to Lightning."""
        number = self._held_signal
        self._held_signal = None
        if number is not None and self.save_and_requeue is not None:
            self._count += 1
            self.save_and_requeue(number, None)
