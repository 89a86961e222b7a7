"""What runs in a worker process."""

from collections.abc import Callable

from lit_prefetch._core import dataset_parts
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.seeding import CopiedGenerators
from lit_prefetch._workers.stream import StreamReader, StreamTask
from lit_prefetch._workers.tasks import BatchTask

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

    def start(self, worker_id: int) -> None:
        self._id = worker_id
        self._fetcher.move_into_process()
        if any(dataset_parts.is_stream(entry.dataset) for entry in self._fetcher.entries.values()):
            self._stream_reader.watch_worker_info()
        self._copied_generators = CopiedGenerators(self._fetcher.user_code)
        run_all(self._inits, worker_id)

    def handle(self, task: BatchTask | StreamTask) -> object:
        """Return what unpickles as a ``LoadedBatch``, a ``Piece`` or ``None``."""
        fetcher = self._fetcher
        if task.epoch != self._epoch:
            self._begin_epoch(task)
        loaded = self._stream_reader.read(task, self._id) if isinstance(task, StreamTask) else fetcher.run(task)
        return fetcher.hooks.with_report(loaded)

    def _begin_epoch(self, task: BatchTask | StreamTask) -> None:
        is_new_worker = self._epoch is None
        self._epoch = task.epoch
        # In the first epoch a stream's generators give what they would without workers.
        if is_new_worker and isinstance(task, StreamTask) and not task.is_first_pass:
            self._copied_generators.seed_for_pass(task.key)
        self._fetcher.set_epoch(task.epoch)
        if is_new_worker and isinstance(task, BatchTask):
            self._fetcher.seeder.seed_copied = list(self._copied_generators.unchanged().values())
