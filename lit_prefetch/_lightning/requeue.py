"""Hold SLURM's requeue signal until a checkpoint can say exactly which batches were trained on."""

from collections.abc import Callable
from types import FrameType

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.context import Context

# Ranks notice the signal at different steps, and must all save after the same one.
_STEPS_TO_AGREE = 3
Handler = Callable[[int, FrameType | None], None]


class Requeue:
    def __init__(self, context: Context, save_and_requeue: Handler) -> None:
        self._context, self._save_and_requeue = context, save_and_requeue
        self._held: int | None = None
        self._count = 0

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self._held = number
        if self._context.closed or not self._context.trainer.training:
            self.release()

    def after_step(self) -> None:
        if self._held is not None:
            ranks, step = self._context.ranks, lightning_internals.batches_processed(self._context.trainer)
            if not ranks.available or step >= ranks.first_proposal(f"requeue/{self._count}", step + _STEPS_TO_AGREE):
                self.release()

    def release(self) -> None:
        number, self._held = self._held, None
        if number is not None:
            self._count += 1
            self._save_and_requeue(number, None)
