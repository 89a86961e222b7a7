"""Where the loop's time goes: waiting for data, or using it."""

import time
from collections import deque
from dataclasses import dataclass

import torch

from lit_prefetch._core import cuda


@dataclass
class StageStats:
    """Totals of one stage on this rank. Under CUDA, waiting counts only while the GPU has no work."""

    steps: int = 0
    samples: int = 0
    replaced_samples: int = 0
    epochs: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    first_batch_seconds: float = 0.0
    _fill: float = 0.0
    # Time spent in a loader without workers, all of which the step would have waited for.
    load_seconds: float = 0.0
    retried_reads: int = 0

    @property
    def wait_fraction(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds else 0.0

    @property
    def wait_per_step(self) -> float:
        return self.wait_seconds / max(1, self.steps)

    @property
    def first_batch_wait(self) -> float:
        """The mean wait for the first batch of an epoch, in seconds."""
        return self.first_batch_seconds / max(1, self.epochs)

    @property
    def queue_fill(self) -> float:
        """How full the queue was, on average, when a batch was asked for: 0 to 1."""
        return self._fill / max(1, self.steps)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def count_step(self, fill: float) -> None:
        self.steps += 1
        self._fill += fill

    def as_dict(self) -> dict[str, float]:
        names = (
            "wait_fraction wait_per_step first_batch_wait queue_fill samples_per_second replaced_samples retried_reads"
        )
        return {name: float(getattr(self, name)) for name in names.split()}


class Clock:
    """Charges each moment to the stage whose batch was last asked for.

    Under CUDA the host may wait while the GPU works off its queue. Two events on the compute stream,
    one on each side of the wait, are apart by just the time that the GPU stood idle. They are read
    later, once they have passed, so nothing synchronises.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type == "cuda" else None
        self._stage: StageStats | None = None
        self._since = 0.0
        self._before: cuda.Event | None = None
        self._pending: deque[tuple[cuda.Event, cuda.Event, StageStats, bool]] = deque()

    def switch(self, stage: StageStats | None) -> float:
        now = time.perf_counter()
        if self._stage is not None:
            self._stage.seconds += now - self._since
        self._stage = stage
        self._since = now
        while self._pending and self._pending[0][1].has_passed():
            before, after, stats, first = self._pending.popleft()
            self._charge(stats, before.seconds_until(after), first)
        return now

    def begin_wait(self, stage: StageStats) -> float:
        self._before = None if self._device is None else self._event()
        return self.switch(stage)

    def end_wait(self, stage: StageStats, first: bool) -> float:
        began = self._since
        now = self.switch(stage)
        if self._before is None:
            self._charge(stage, now - began, first)
        else:
            self._pending.append((self._before, self._event(), stage, first))
        return now

    def close(self) -> None:
        self.switch(None)
        self._pending.clear()
        self._before = None

    def _event(self) -> cuda.Event:
        return cuda.Event(torch.cuda.current_stream(self._device), timed=True)

    @staticmethod
    def _charge(stage: StageStats, wait: float, first: bool) -> None:
        stage.wait_seconds += wait
        if first:
            stage.first_batch_seconds += wait
