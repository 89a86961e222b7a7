"""A loader's workers, of whichever type, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from lit_prefetch._core.cpus import auto_workers, usable_cpus
from lit_prefetch._core.errors import blame_thread
from lit_prefetch._core.producer import on_our_thread
from lit_prefetch._workers import inspection
from lit_prefetch._workers.fetch import BatchTask, Failure, Fetcher
from lit_prefetch._workers.process_workers import ProcessWorkers
from lit_prefetch._workers.stream import StreamReader, StreamTask
from lit_prefetch._workers.thread_workers import ThreadWorkers

# A cautious limit for samples that are loaded one at a time, where threads soon queue for the GIL.
_MOST_THREADS_IN_PYTHON = 8


@dataclass
class WorkerOptions:
    num_workers: int | str
    worker_type: str
    worker_init_fn: Callable[[int], None] | None
    prefetch_factor: int
    persistent_workers: bool | str
    multiprocessing_context: BaseContext | str | None
    timeout: float | None


def set_epoch(fetcher: Fetcher, epoch: int) -> None:
    for dataset in fetcher.sources.values():
        for hook in inspection.hooks(dataset, "set_epoch"):
            hook(epoch)


class _Worker:
    """What runs in a worker, and in a process holds that worker's state."""

    def __init__(self, fetcher: Fetcher, inits: list[Callable[[int], None]]) -> None:
        self._fetcher, self._inits = fetcher, inits
        self._reader = StreamReader(fetcher)
        self._epoch: int | None = None
        self._number = 0

    def start(self, number: int) -> None:
        for init in self._inits:
            init(number)

    def start_process(self, number: int) -> None:
        self._fetcher.move_into_process()
        self._number = number
        if inspection.is_stream(self._fetcher.sources.get(None, ())):
            self._reader.watch()
        self.start(number)

    def handle(self, task: BatchTask | StreamTask) -> object:
        """In a process. What it returns is unpickled as a ``LoadedBatch``, a ``Piece`` or ``None``."""
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            set_epoch(self._fetcher, task.epoch)
        result = self._fetcher.run(task) if isinstance(task, BatchTask) else self._reader.read(task, self._number)
        return self._fetcher.fusing.with_report(result)


class Engine:
    """Settles ``"auto"``, and starts workers when they are first needed."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, keeps_workers: bool, local_ranks: int | None) -> None:
        self.fetcher, self._options, self._keeps_workers = fetcher, options, keeps_workers
        datasets = list(fetcher.sources.values())
        own = [hook for dataset in datasets for hook in inspection.hooks(dataset, "worker_init_fn")]
        self._inits = [options.worker_init_fn] if options.worker_init_fn else list(dict.fromkeys(own))
        self.kind = options.worker_type
        if self.kind == "auto":
            self.kind = "thread" if fetcher.is_thread_safe() and not self._inits else "process"
        self._cpus = usable_cpus(local_ranks) if options.num_workers == "auto" else None
        self._count = options.num_workers if isinstance(options.num_workers, int) else auto_workers(local_ranks)
        gathers = all(map(fetcher.is_a_gather, fetcher.sources)) and not self._inits
        if options.num_workers == "auto" and options.worker_type == "auto" and gathers:
            self._count = 0  # Handing a batch to a worker costs more than indexing it.
        if options.num_workers == "auto" and self.kind == "thread" and fetcher.is_known_code():
            in_runs = all(map(fetcher.loads_in_runs, fetcher.sources))
            self._count = self._count if in_runs else min(self._count, _MOST_THREADS_IN_PYTHON)
        if self.kind == "thread" and inspection.is_stream(datasets[0]):
            self._count = 0  # One iterator cannot be shared.
        self._pool: ThreadWorkers | ProcessWorkers | None = None

    @property
    def has_init(self) -> bool:
        return bool(self._inits)

    @property
    def count(self) -> int:
        return self._count if self._pool is None else self._pool.count

    def run(self, tasks: Iterator[Any], seed: int, stream: bool = False) -> Iterator[Any]:
        """The result or ``Failure`` of each task, in order. ``seed`` is that of new processes."""
        if not self._count:
            return self._inline(tasks, StreamReader(self.fetcher).read if stream else self.fetcher.run)
        if self._pool is None:
            self._pool = self._start()
        if isinstance(self._pool, ProcessWorkers):
            return self._pool.run(tasks, self._options.timeout, seed)
        return self._pool.run(tasks, self._options.timeout)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def retire(self) -> None:
        """End the idle workers now, and the others when their pass ends."""
        if self._pool is not None:
            self._pool.retire()

    @staticmethod
    def _inline(tasks: Iterator[Any], handle: Callable[[Any], Any]) -> Iterator[Any]:
        for task in tasks:
            try:
                result = handle(task)
            except Exception as error:
                result = Failure(blame_thread(error, "depth=0") if on_our_thread() else error)
            yield result
            del result

    def _start(self) -> ThreadWorkers | ProcessWorkers:
        options, sources = self._options, self.fetcher.sources
        worker = _Worker(self.fetcher, self._inits)
        if self.kind == "thread":
            return ThreadWorkers(self.fetcher, self._count, worker.start, options.prefetch_factor, self._cpus)
        return ProcessWorkers(
            worker.handle,
            sources.get(None, sources),
            self._count,
            worker.start_process,
            persistent=self._keeps_workers,
            prefetch_factor=options.prefetch_factor,
            multiprocessing_context=options.multiprocessing_context,
        )
