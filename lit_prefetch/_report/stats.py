"""Where the loop's time goes: the totals of each stage, and the part of a wait in which the GPU was idle."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lit_prefetch._prefetch import cuda
from lit_prefetch._utils.keys import key_at

_MAX_STEPS_TO_SAMPLE = 15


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
    # The sum, over the steps, of how full the queue was.
    fill_sum: float = 0.0
    # The time that our thread spent loading while steps ran.
    hidden_seconds: float = 0.0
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
        return self.fill_sum / max(1, self.steps)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def add_wait(self, seconds: float, is_first: bool) -> None:
        self.wait_seconds += seconds
        if is_first:
            self.first_batch_seconds += seconds

    def as_dict(self) -> dict[str, float]:
        names = (
            "wait_fraction wait_per_step first_batch_wait queue_fill samples_per_second replaced_samples retried_reads"
        )
        return {name: float(getattr(self, name)) for name in names.split()}


class _Sample(NamedTuple):
    before: cuda.Event
    after: cuda.Event
    waited: float
    is_first: bool


class GpuWaits:
    """Counts a wait for data only as far as the GPU stood idle in it. The host may wait while the GPU has work.

    Two events on the compute stream, one on each side of a wait, are apart by just that idle time. They are read once
    they have passed, so nothing synchronises. Only some steps get events, and their share stands for the others.
    """

    def __init__(self, device: torch.device, stats: StageStats) -> None:
        self._device = device
        self._stats = stats
        self._samples = 0
        self._steps_to_sample = 0
        self._before: cuda.Event | None = None
        self._pending: deque[_Sample] = deque()
        # The host's waits that were sampled, the GPU's part of them, and the host's waits that are not counted yet.
        self._sampled = 0.0
        self._idle = 0.0
        self._uncounted = 0.0

    def begin(self, is_first: bool) -> None:
        self._before = None
        self._steps_to_sample -= 1
        if self._steps_to_sample <= 0 or is_first:
            self.settle()
            self._samples += 1
            # The gaps are irregular, as a loader's waits often come once for each round of its workers.
            self._steps_to_sample = 1 + key_at(0, self._samples) % _MAX_STEPS_TO_SAMPLE
            self._before = self._event()

    def end(self, waited: float, is_first: bool) -> None:
        if self._before is not None:
            self._pending.append(_Sample(self._before, self._event(), waited, is_first))
            return
        self._uncounted += waited
        if not self._sampled:
            self._steps_to_sample = 0

    def settle(self) -> None:
        while self._pending and self._pending[0].after.has_passed():
            sample = self._pending.popleft()
            idle = min(sample.waited, sample.before.seconds_until(sample.after))
            self._stats.add_wait(idle, sample.is_first)
            if not sample.is_first:
                self._sampled += sample.waited
                self._idle += idle
        if self._sampled:
            self._stats.add_wait(self._uncounted * self._idle / self._sampled, is_first=False)
            self._uncounted = 0.0

    def end_pass(self) -> None:
        """Keep no event. One that has not passed by now was behind other work, so the GPU was not idle."""
        self.settle()
        self._pending.clear()
        self._before = None

    def _event(self) -> cuda.Event:
        return cuda.Event(torch.cuda.current_stream(self._device), timed=True)
