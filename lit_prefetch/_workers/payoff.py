"""Whether workers save more time than they cost. These estimates decide the speed alone, never a batch."""

import statistics
from collections import deque
from typing import NamedTuple

from lit_prefetch._workers.tasks import LoadedBatch

# The least that it costs, on each side, to send a task to a worker and get its batch.
_HAND_OVER_SECONDS = 0.0005
# A slower sample is left to processes, without a trial of loading it inline.
_SLOW_FOR_PROCESSES = 100e-6
# A faster sample is not worth passing the GIL between threads.
_SLOW_FOR_THREADS = 30e-6
# A slower gather is waiting for a disk, or is large enough to share out.
_SLOW_GATHER_SECONDS = 0.02
# A worker shares the CPUs or the GIL, and copies each page that it touches. So it may take this many times as long.
_SLOWDOWN_IN_A_WORKER = 2
_CLEARLY_LESS = 0.95
_RECENT_BATCHES = 5


class Cycle(NamedTuple):
    """The seconds from one batch to the next, when loading is inline."""

    load: float
    step: float = 0.0
    # What all threads of the process used for both.
    cpu: float = 0.0


class _Measured(NamedTuple):
    rows: int
    load: float
    seeding: float
    receiving: float


class WorkerCosts:
    """The seconds that a full batch has recently taken with workers. The short last one would look cheap."""

    def __init__(self) -> None:
        self.rows = 1
        # Starting the processes, as a share for each batch of a pass.
        self.start = 0.0
        self._recent: deque[_Measured] = deque(maxlen=_RECENT_BATCHES)

    def note(self, loaded: LoadedBatch, receiving_seconds: float) -> None:
        self._recent.append(
            _Measured(len(loaded.indices), loaded.load_seconds, loaded.seeding_seconds, receiving_seconds)
        )
        self.rows = max(self.rows, len(loaded.indices))

    @property
    def load(self) -> float:
        return self._for_a_full_batch(sum(batch.load for batch in self._recent))

    @property
    def seeding(self) -> float:
        return self._for_a_full_batch(sum(batch.seeding for batch in self._recent))

    @property
    def hand_over(self) -> float:
        """The first batch from each worker takes far longer to receive than the rest."""
        return max(_HAND_OVER_SECONDS, statistics.median_low(batch.receiving for batch in self._recent))

    def best_inline(self) -> Cycle:
        """Return the most that a trial of loading inline can hope for. The step cannot be seen beside workers."""
        return Cycle(self.load / _SLOWDOWN_IN_A_WORKER)

    def _for_a_full_batch(self, recent_seconds: float) -> float:
        return recent_seconds * self.rows / max(1, sum(batch.rows for batch in self._recent))


def gather_threads_pay(inline: Cycle, costs: WorkerCosts) -> bool:
    return inline.load > _SLOW_GATHER_SECONDS


def threads_pay(inline: Cycle, costs: WorkerCosts) -> bool:
    """The step does not matter, as the thread that reads ahead loads beside it in either case."""
    return inline.load > costs.rows * _SLOW_FOR_THREADS + _HAND_OVER_SECONDS


def processes_pay(inline: Cycle, costs: WorkerCosts, *, workers: int, cpus: int) -> bool:
    if inline.load > costs.rows * _SLOW_FOR_PROCESSES + _HAND_OVER_SECONDS + costs.start:
        return True
    in_worker = max(costs.load, inline.load) + costs.seeding + costs.hand_over
    step_cpu = max(0.0, inline.cpu - inline.load)
    # A cycle takes as long as the slowest of the loop, the workers, and the CPUs that they share.
    loop = inline.step + costs.hand_over
    loading = in_worker / workers
    sharing = (step_cpu + costs.hand_over + in_worker) / cpus
    return max(loop, loading, sharing) + costs.start < _CLEARLY_LESS * (inline.step + inline.load)
