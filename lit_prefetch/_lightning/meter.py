"""Measure a run's waits, and send them to the trainer's loggers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._core.nesting import count_samples
from lit_prefetch._core.stats import Clock, StageStats
from lit_prefetch._core.trace import Trace
from lit_prefetch._sources.item import Item

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Meter:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.stats: dict[str, StageStats] = {}
        self._copies: list[dict[str, StageStats]] = []
        # The loader that served the latest batch.
        self.slot: LoopSlot | None = None
        self.trace: Trace | None = None
        self._clock = Clock(trainer.strategy.root_device)
        # The stages that have had a batch in their current epoch.
        self._in_epoch: set[str] = set()
        self._stage: str | None = None
        self._current = StageStats()
        self._began = 0.0
        self._step_began = 0.0
        self._interrupted = False

    def start_trace(self) -> None:
        self.trace = self.trace or Trace()

    def share(self, stats: dict[str, StageStats]) -> None:
        """Keep ``stats`` up to date too. Stages that only an earlier run had stay in it."""
        self._copies.append(stats)

    def begin_wait(self, slot: LoopSlot) -> None:
        self.slot = slot
        stage = "sanity_check" if self._trainer.sanity_checking else slot.stage
        if stage != self._stage:
            self.pause()
            self._stage = stage
            self._current = self.stats.setdefault(stage, StageStats())
            for copy in self._copies:
                copy.update(self.stats)
        self._began = self._clock.begin_wait(self._current)
        self._trace_step(self._began)

    def end_wait(self, slot: LoopSlot, item: Item | None) -> None:
        """``item`` is ``None`` after a wait that gave no batch."""
        stats = self._current
        is_first = self._stage not in self._in_epoch
        self._step_began = self._clock.end_wait(stats, is_first)
        if self.trace is not None:
            self.trace.add("wait", "loop", self._began, self._step_began)
        if item is None:
            return
        stats.samples += (item.samples or count_samples(item.data)) - item.padding
        stats.retried_reads += item.retried_reads
        stats.load_seconds += item.load_seconds
        stats.replaced_samples += len(item.replaced)
        if slot.sequential or not slot.number:
            stats.count_step(item.queue_fill)
        if is_first and self._stage is not None:
            self._in_epoch.add(self._stage)
            stats.epochs += 1

    def pause(self) -> None:
        """Stop counting time until the next batch is asked for."""
        self._trace_step(self._clock.switch(None))
        self._stage = None
        self._interrupted = True

    def close(self) -> None:
        self._clock.close()

    def is_device_busy(self) -> bool:
        device = self._trainer.strategy.root_device
        return device.type == "cuda" and not torch.cuda.current_stream(device).query()

    def was_interrupted(self) -> bool:
        """Whether anything but steps of one stage has run since the last call."""
        interrupted = self._interrupted
        self._interrupted = False
        return interrupted

    def end_epoch(self, stage: str) -> None:
        self.pause()
        sanity = self._trainer.sanity_checking
        self._in_epoch.discard("sanity_check" if sanity else stage)

    def log(self, stage: str) -> None:
        if stage in self.stats and self._trainer.is_global_zero:
            values = {f"prefetch/{stage}/{name}": value for name, value in self.stats[stage].as_dict().items()}
            # At an epoch's end the last step is already counted, and loggers want steps that never fall.
            step = lightning_internals.logger_step(self._trainer)
            if stage == "train" and self._stage is None:
                step = max(0, step - 1)
            for logger in self._trainer.loggers:
                logger.log_metrics(values, step=step)

    def _trace_step(self, now: float) -> None:
        if self.trace is not None and self._stage is not None and self._step_began:
            self.trace.add("step", "loop", self._step_began, now)
        self._step_began = 0.0


class Timed(Iterator[Item]):
    """The stage that counts the time spent in the stages before it as waiting."""

    def __init__(self, items: Iterator[Item], meter: Meter, slot: LoopSlot) -> None:
        self._items = items
        self._meter = meter
        self._slot = slot

    def __next__(self) -> Item:
        self._meter.begin_wait(self._slot)
        received = None
        try:
            item = next(self._items)
            if item.error is None:
                received = item
            return item
        finally:
            self._meter.end_wait(self._slot, received)
