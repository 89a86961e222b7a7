"""Measure a run's waits, and send them to the trainer's loggers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._prefetch.source import Item
from lit_prefetch._report.meter import Meter, Timed
from lit_prefetch._report.stats import StageStats

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class TrainerMeter(Meter):
    slot: LoopSlot | None

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._copies: list[dict[str, StageStats]] = []

    def share(self, stats: dict[str, StageStats]) -> None:
        """Keep ``stats`` up to date too. Stages that only an earlier run had stay in it."""
        self._copies.append(stats)

    def timed(self, items: Iterator[Item], slot: LoopSlot) -> Iterator[Item]:
        stage = "sanity_check" if self._trainer.sanity_checking else slot.stage
        self.add_stage(stage, self._trainer.strategy.root_device)
        for copy in self._copies:
            copy.update(self.stats)
        # Of several loaders that give one step its batch, the first counts the step.
        return Timed(items, self, stage, slot, counts_steps=slot.sequential or not slot.number)

    def end_epoch(self, stage: str) -> None:
        self.pause()
        self.in_epoch.discard("sanity_check" if self._trainer.sanity_checking else stage)

    def log(self, stage: str) -> None:
        if stage in self.stats and self._trainer.is_global_zero:
            values = {f"prefetch/{stage}/{name}": value for name, value in self.stats[stage].as_dict().items()}
            # At an epoch's end the last step is already counted, and loggers want steps that never fall.
            step = lightning_internals.logger_step(self._trainer)
            if stage == "train" and self.stage is None:
                step = max(0, step - 1)
            for logger in self._trainer.loggers:
                logger.log_metrics(values, step=step)
