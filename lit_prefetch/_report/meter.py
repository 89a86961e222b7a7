"""Count each stage's batches, its time, and the part of that which it waits for data."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lit_prefetch._prefetch.backoff import HAND_OVER_SECONDS
from lit_prefetch._prefetch.source import Item
from lit_prefetch._report.stats import GpuWaits, StageStats
from lit_prefetch._utils.nesting import count_samples
from lit_prefetch._utils.trace import Trace


class Meter:
    """Charges each moment to the stage whose batch was last asked for."""

    def __init__(self) -> None:
        self.stats: dict[str, StageStats] = {}
        self.trace: Trace | None = None
        # Called with the stage, after each batch that the loop had to wait for.
        self.on_wait: Callable[[str], None] | None = None
        # The place of the loader that served the latest batch, and its stage unless the meter is paused.
        self.slot: Any = None
        self.stage: str | None = None
        # When that stage's time was last counted.
        self.since = 0.0
        # The stages that have had a batch in their current epoch.
        self.in_epoch: set[str] = set()
        self.gpu_waits: dict[str, GpuWaits] = {}

    def add_stage(self, stage: str, device: torch.device) -> StageStats:
        if stage not in self.stats:
            self.stats[stage] = StageStats()
            if device.type == "cuda":
                self.gpu_waits[stage] = GpuWaits(device, self.stats[stage])
        return self.stats[stage]

    def pause(self) -> None:
        """Stop counting time until the next batch is asked for."""
        stage = self.stage
        self.stage = None
        if stage is None:
            return
        now = time.perf_counter()
        self.stats[stage].seconds += now - self.since
        if self.trace is not None:
            self.trace.add("step", "loop", self.since, now)
        if stage in self.gpu_waits:
            self.gpu_waits[stage].settle()

    def begin_epoch(self, stage: str) -> None:
        """Leave out the time since the latest batch, as the loop may have left that pass long ago."""
        self.stage = None
        self.in_epoch.discard(stage)

    def close(self) -> None:
        self.gpu_waits.clear()


class Timed(Iterator[Item]):
    """The stage that counts batches, and the time that the stages before it make the loop wait."""

    def __init__(
        self, items: Iterator[Item], meter: Meter, stage: str, slot: object = None, counts_steps: bool = True
    ) -> None:
        self._items = items
        self._meter = meter
        self._slot = slot
        self._stage = stage
        self._stats = meter.stats[stage]
        self._gpu_waits = meter.gpu_waits.get(stage)
        self._counts_steps = counts_steps

    def __next__(self) -> Item:
        meter = self._meter
        meter.slot = self._slot
        is_first = self._stage not in meter.in_epoch
        if self._gpu_waits is not None:
            self._gpu_waits.begin(is_first)
        began = time.perf_counter()
        if meter.stage != self._stage:
            meter.pause()
            meter.stage = self._stage
            meter.since = began
        elif meter.trace is not None:
            meter.trace.add("step", "loop", meter.since, began)
        stats = self._stats
        try:
            item = next(self._items)
        finally:
            now = time.perf_counter()
            stats.seconds += now - meter.since
            meter.since = now
        if meter.trace is not None:
            meter.trace.add("wait", "loop", began, now)
        waited = now - began
        # A batch that was ready, or that took next to no time, cost only our own code's time.
        if item.queue_fill or waited <= HAND_OVER_SECONDS:
            waited = 0.0
        if waited or item.least_wait:
            self._count_wait(waited, item.least_wait, is_first)
        if item.error is not None:
            return item
        if is_first:
            meter.in_epoch.add(self._stage)
            stats.epochs += 1
        stats.samples += (item.samples or count_samples(item.data)) - item.padding
        stats.retried_reads += item.retried_reads
        stats.replaced_samples += len(item.replaced)
        if item.load_seconds:
            stats.hidden_seconds += max(0.0, item.load_seconds - max(now - began, item.least_wait))
        if self._counts_steps:
            stats.steps += 1
            stats.fill_sum += item.queue_fill
        return item

    def _count_wait(self, seconds: float, least_seconds: float, is_first: bool) -> None:
        if self._gpu_waits is None:
            self._stats.add_wait(seconds, is_first)
        elif seconds:
            self._gpu_waits.end(seconds, is_first)
        self._stats.add_wait(max(0.0, least_seconds - seconds), is_first=False)
        if self._meter.on_wait is not None:
            self._meter.on_wait(self._stage)
