"""Hold SLURM's requeue signal until a checkpoint can say exactly which batches were trained on."""

from collections.abc import Callable
from functools import partial
from types import FrameType

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.run import Run

# Ranks notice the signal at different steps, and must all save after the same one.
_STEPS_TO_AGREE = 3
Handler = Callable[[int, FrameType | None], None]


class Requeue:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ranks = run.ranks
        # The call of Lightning's own handler, while it is held back.
        self._held: Callable[[], None] | None = None
        self._count = 0

    def on_signal(self, stock: Handler, number: int, frame: FrameType | None) -> None:
        self._held = partial(stock, number, None)
        if self._run.is_closed or not self._run.trainer.training:
            self.release()

    def after_step(self) -> None:
        if self._held is None:
            return
        if self._ranks.available:
            step = lightning_internals.batches_processed(self._run.trainer)
            agreed_step = self._ranks.first_proposal(f"requeue/{self._count}", step + _STEPS_TO_AGREE)
            if step < agreed_step:
                return
        self.release()

    def release(self) -> None:
        """Pass a held signal on to Lightning."""
        held = self._held
        self._held = None
        if held is not None:
            self._count += 1
            held()
