"""Next-epoch prefetch: start the next epoch's pass, or the next validation's, while this epoch still trains."""

import math
from typing import NamedTuple

from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.pipeline import Pipeline
from lit_prefetch._prefetch.reader import ReadAhead, Reader
from lit_prefetch._prefetch.source import Cursor, DataWatch, PassRequest


class PassPlan(NamedTuple):
    """Which batches one of the trainer's loops will take from a loader."""

    cursor: Cursor
    training: bool
    # The most batches that the loop will take in this pass.
    limit: float
    # The fewer that `max_steps` may leave.
    budget: float = math.inf

    def request(self) -> PassRequest:
        limit = None if math.isinf(self.limit) else int(self.limit)
        return PassRequest(self.cursor, limit, self.training)

    def thread_budget(self, reader: Reader) -> float:
        """Return the most batches that the pipeline's thread may read."""
        # A source with a cursor stops at the limit by itself. Asking it for one more lets it release its workers.
        if reader.capabilities.has_cursor and self.budget >= self.limit:
            return math.inf
        return self.budget


class _Prefetched(NamedTuple):
    request: PassRequest
    watch: DataWatch
    pipeline: Pipeline


class EarlyPass:
    """Holds at most one pass that was started early. It is used only if it is exactly the one that is asked for."""

    def __init__(self, reader: Reader, transform: object) -> None:
        self._reader = reader
        self._transform = transform
        self._prefetched: _Prefetched | None = None
        self._changes_show = True

    @property
    def is_waiting(self) -> bool:
        return self._prefetched is not None

    def start(self, plan: PassPlan) -> None:
        """Do nothing if the source cannot tell whether its data changes meanwhile."""
        watch = self._reader.source.watch_data(self._transform) if self._changes_show else None
        if watch is not None:
            request = plan.request()
            pipeline = self._reader.open(request._replace(watch=watch), plan.thread_budget(self._reader))
            self._prefetched = _Prefetched(request, watch, pipeline)
            pipeline.start()

    def claim(self, plan: PassPlan) -> Pipeline | None:
        """Return the early pipeline if it fits ``plan``, and else drop it."""
        prefetched = self._prefetched
        if prefetched is None:
            return None
        is_unchanged = prefetched.watch.finish()
        self._changes_show = prefetched.watch.can_tell
        if prefetched.request != plan.request() or not is_unchanged:
            self.close()
            return None
        self._prefetched = None
        prefetched.pipeline.allow(plan.thread_budget(self._reader))
        return prefetched.pipeline

    def close(self) -> None:
        prefetched = self._prefetched
        self._prefetched = None
        if prefetched is not None:
            prefetched.pipeline.close()


class NextEpoch:
    """Starts the next epoch's pass as soon as this one has nothing left to load."""

    def __init__(self, read_ahead: ReadAhead, plan: PassPlan, epoch_limit: float, early: EarlyPass, run: Run) -> None:
        self._read_ahead = read_ahead
        self._plan = plan
        # The limit of a whole epoch. That of `plan` is lower on resume.
        self._epoch_limit = epoch_limit
        self._early = early
        self._run = run

    def start_if_loaded(self) -> None:
        pipeline = self._read_ahead.pipeline
        left = self._plan.limit - self._read_ahead.taken
        if pipeline is None or (left > 0 and not pipeline.producer.has_ended) or self._early.is_waiting:
            return
        budget = self._run.batches_after_this_epoch(left)
        if budget <= 0:
            return
        if left <= 0:
            pipeline.close()  # This frees its workers for the next pass.
        epoch = self._plan.cursor.epoch
        cursor = Cursor(epoch if self._run.overfits else epoch + 1)
        self._early.start(PassPlan(cursor, training=True, limit=self._epoch_limit, budget=budget))
