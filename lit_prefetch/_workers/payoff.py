"""Whether workers save more time than they cost. These estimates decide the speed alone, never a batch."""

from collections import deque
from typing import NamedTuple

from lit_prefetch._workers.tasks import LoadedBatch

# The rough cost, on each side, of sending a task to a worker and getting its batch.
_HAND_OVER_SECONDS = 0.0005
# A slower sample is left to processes, without a trial of loading it inline.
_SLOW_FOR_PROCESSES = 100e-6
# A faster sample is not worth passing the GIL between threads.
_SLOW_FOR_THREADS = 30e-6
# A slower gather is waiting for a disk, or is large enough to share out.
_SLOW_GATHER_SECONDS = 0.02
_CLEARLY_LESS = 0.95
_RECENT_BATCHES = 5


class Cycle(NamedTuple):
    """The seconds from one batch to the next, when loading is inline."""

    load: float
    step: float = 0.0
    # What all threads of the process used for both.
    cpu: float = 0.0


class WorkerCosts:
    """The seconds that a full batch has recently taken in the workers. The short last one would look cheap."""

    def __init__(self) -> None:
        self.rows = 1
        # Starting the processes, as a share for each batch of a pass.
        self.start = 0.0
        # Each as its rows, and the time of loading and of seeding.
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=_RECENT_BATCHES)

    def note(self, loaded: LoadedBatch) -> None:
        self._recent.append((len(loaded.indices), loaded.load_seconds, loaded.seeding_seconds))
        self.rows = max(self.rows, len(loaded.indices))

    @property
    def load(self) -> float:
        return self._for_a_full_batch(sum(load for _, load, _ in self._recent))

    @property
    def seeding(self) -> float:
        return self._for_a_full_batch(sum(seeding for _, _, seeding in self._recent))

    def _for_a_full_batch(self, recent_seconds: float) -> float:
        return recent_seconds * self.rows / max(1, sum(rows for rows, _, _ in self._recent))


def gather_threads_pay(inline: Cycle, costs: WorkerCosts) -> bool:
    return inline.load > _SLOW_GATHER_SECONDS


def threads_pay(inline: Cycle, costs: WorkerCosts) -> bool:
    """The step does not matter, as the thread that reads ahead loads beside it in either case."""
    return inline.load > costs.rows * _SLOW_FOR_THREADS + _HAND_OVER_SECONDS


def processes_pay(inline: Cycle, costs: WorkerCosts, *, workers: int, cpus: int) -> bool:
    if inline.load > costs.rows * _SLOW_FOR_PROCESSES + _HAND_OVER_SECONDS + costs.start:
        return True
    added_in_worker = costs.seeding + _HAND_OVER_SECONDS
    # A cycle takes as long as the slowest of the loop, the workers, and the CPUs that they share.
    loop = inline.step + _HAND_OVER_SECONDS
    loading = (inline.load + added_in_worker) / workers
    sharing = (inline.cpu + added_in_worker + _HAND_OVER_SECONDS) / cpus
    return max(loop, loading, sharing) + costs.start < _CLEARLY_LESS * (inline.step + inline.load)
