"""What runs in a worker process."""

import time
from collections.abc import Callable

from lit_prefetch._core import dataset_parts
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.seeding import CopiedGenerators
from lit_prefetch._workers.side_effects import SideEffects
from lit_prefetch._workers.stream import StreamReader, StreamTask
from lit_prefetch._workers.tasks import BatchTask, LoadedBatch

WorkerInit = Callable[[int], None]


def run_all(functions: list[WorkerInit], worker_id: int) -> None:
    for function in functions:
        function(worker_id)


class WorkerProcess:
    def __init__(self, fetcher: Fetcher, inits: list[WorkerInit]) -> None:
        self._fetcher = fetcher
        self._inits = inits
        self._stream_reader = StreamReader(fetcher)
        self._copied_generators = CopiedGenerators(())
        self._epoch: int | None = None
        self._id = 0
        # Some show only once, in a batch whose pass may have been dropped.
        self._has_side_effects = False

    def start(self, worker_id: int) -> None:
        self._id = worker_id
        self._fetcher.move_into_process()
        if any(dataset_parts.is_stream(entry.dataset) for entry in self._fetcher.entries.values()):
            self._stream_reader.watch_worker_info()
        self._copied_generators = CopiedGenerators(self._fetcher.user_code)
        run_all(self._inits, worker_id)

    def handle(self, task: BatchTask | StreamTask) -> object:
        """Return what unpickles as a ``LoadedBatch``, a ``Piece`` or ``None``."""
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            self._fetcher.set_epoch(task.epoch)
            self._copied_generators.forget_changed()
        if isinstance(task, StreamTask):
            return self._fetcher.hooks.with_report(self._stream_reader.read(task, self._id))
        return self._fetcher.hooks.with_report(self._load(task))

    def _load(self, task: BatchTask) -> LoadedBatch:
        fetcher = self._fetcher
        side_effects = None
        if task.checks_side_effects:
            side_effects = SideEffects(fetcher.entries[task.batch.source], task.batch.indices)
        fetcher.seeder.seconds = 0.0
        began = time.perf_counter()
        loaded = fetcher.run(task)
        loaded.seeding_seconds = fetcher.seeder.seconds
        loaded.load_seconds = time.perf_counter() - began - loaded.seeding_seconds
        loaded.used_copied_generator = self._copied_generators.were_used()
        if side_effects is not None:
            self._has_side_effects = self._has_side_effects or side_effects.were_found()
            loaded.has_side_effects = self._has_side_effects
        return loaded
