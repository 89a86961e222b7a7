"""Next-epoch prefetch: start the next epoch's pass, or the next validation's, while this epoch still trains."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lit_prefetch._lightning.feeding.pass_plan import PassPlan
from lit_prefetch._lightning.trainer_view import TrainerView
from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import PassRequest
from lit_prefetch._sources.file_log import FileLog
from lit_prefetch._sources.item import Cursor, Item


class _Prefetched(NamedTuple):
    request: PassRequest
    cache_key: object
    files: FileLog
    pipeline: Pipeline


class EarlyPass:
    """Holds at most one pass that was started early. It is used only if it is exactly the one that is asked for."""

    def __init__(self, reader: Reader, transform: object) -> None:
        self._reader = reader
        self._transform = transform
        self._prefetched: _Prefetched | None = None
        self._can_check_files = True

    @property
    def is_waiting(self) -> bool:
        return self._prefetched is not None

    def start(self, plan: PassPlan) -> None:
        """Do nothing if the source cannot tell whether its data changes meanwhile."""
        cache_key = self._reader.source.cache_key(self._transform)
        if cache_key is not None and self._can_check_files:
            request = plan.request()
            files = FileLog()
            pipeline = self._reader.open(request._replace(files=files), plan.thread_budget(self._reader))
            self._prefetched = _Prefetched(request, cache_key, files, pipeline)
            pipeline.start()

    def claim(self, plan: PassPlan) -> Pipeline | None:
        """Return the early pipeline if it fits ``plan``, and else drop it."""
        prefetched = self._prefetched
        if prefetched is None:
            return None
        cache_key = self._reader.source.cache_key(self._transform)
        has_same_files = prefetched.files.close()
        self._can_check_files = not prefetched.files.has_remote_files
        if prefetched.request != plan.request() or prefetched.cache_key != cache_key or not has_same_files:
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


class PrefetchValidation(Iterator[Item]):
    """The stage that has validation prefetched while training steps run."""

    def __init__(self, items: Iterator[Item], prefetch: Callable[[], None]) -> None:
        self._items = items
        self._prefetch = prefetch

    def __next__(self) -> Item:
        item = next(self._items)
        if item.error is None:
            self._prefetch()
        return item


class PrefetchNextEpoch(Iterator[Item]):
    """The stage that starts the next epoch's pass as soon as this one has nothing left to load."""

    def __init__(
        self,
        items: Iterator[Item],
        read_ahead: ReadAhead,
        plan: PassPlan,
        epoch_limit: float,
        early: EarlyPass,
        view: TrainerView,
    ) -> None:
        self._items = items
        self._read_ahead = read_ahead
        self._plan = plan
        # The limit of a whole epoch. That of `plan` is lower on resume.
        self._epoch_limit = epoch_limit
        self._early = early
        self._view = view

    def __next__(self) -> Item:
        item = next(self._items)
        pipeline = self._read_ahead.pipeline
        if item.error is None and pipeline is not None and not self._early.is_waiting:
            self._start_if_loaded(pipeline)
        return item

    def _start_if_loaded(self, pipeline: Pipeline) -> None:
        left = self._plan.limit - self._read_ahead.taken
        if left > 0 and not pipeline.host.ended:
            return
        budget = self._view.batches_after_this_epoch(left)
        if budget <= 0:
            return
        if left <= 0:
            pipeline.close()  # This frees its workers for the next pass.
        epoch = self._plan.cursor.epoch
        cursor = Cursor(epoch if self._view.overfits else epoch + 1)
        self._early.start(PassPlan(cursor, training=True, limit=self._epoch_limit, budget=budget))
