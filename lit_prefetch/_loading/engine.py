"""A loader's workers, of whichever type, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lit_prefetch._core.cpus import auto_workers, usable_cpus
from lit_prefetch._loading import inspection
from lit_prefetch._loading.fetch import Fetched, Fetcher, Task
from lit_prefetch._loading.process_workers import ProcessWorkers
from lit_prefetch._loading.stream import Piece, StreamReader, StreamTask
from lit_prefetch._loading.thread_workers import ThreadWorkers


@dataclass(frozen=True)
class WorkerOptions:
    count: int | str
    kind: str
    init: Callable[[int], None] | None
    prefetch_factor: int
    persistent: bool
    context: Any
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
        self._fetcher.in_process, self._number = True, number
        if inspection.is_stream(self._fetcher.sources.get(None, ())):
            self._reader.watch()
        self.start(number)

    def handle(self, task: Task | StreamTask) -> Fetched | Piece:
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            set_epoch(self._fetcher, task.epoch)
        return self._fetcher.run(task) if isinstance(task, Task) else self._reader.read(task, self._number)


class Engine:
    """Settles ``"auto"``, and starts workers when they are first needed."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, seed: int, local_ranks: int | None) -> None:
        self.fetcher, self._options, self._seed = fetcher, options, seed
        datasets = list(fetcher.sources.values())
        own = [hook for dataset in datasets for hook in inspection.hooks(dataset, "worker_init_fn")]
        self._inits = [options.init] if options.init else list(dict.fromkeys(own))
        self.kind = options.kind
        if self.kind == "auto":
            self.kind = "thread" if fetcher.is_known_code() and not self._inits else "process"
        self._cpus = usable_cpus(local_ranks) if options.count == "auto" else None
        self._count = options.count if isinstance(options.count, int) else auto_workers(local_ranks)
        gathers = all(map(fetcher.is_a_gather, fetcher.sources)) and not self._inits
        if options.count == "auto" and options.kind == "auto" and gathers:
            self._count = 0  # Handing a batch to a worker costs more than indexing it.
        if self.kind == "thread" and inspection.is_stream(datasets[0]):
            self._count = 0  # One iterator cannot be shared.
        self._pool: ThreadWorkers | ProcessWorkers | None = None

    @property
    def count(self) -> int:
        return self._count if self._pool is None else self._pool.count

    def run(self, tasks: Iterator[Any], stream: bool = False) -> Iterator[Any]:
        """The result of each task, in order."""
        if not self._count:
            return self._inline(tasks, StreamReader(self.fetcher).read if stream else self.fetcher.run)
        if self._pool is None:
            self._pool = self._start()
        return self._pool.run(tasks, self._options.timeout)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def retire(self) -> None:
        """End the idle processes now, and the others when their pass ends."""
        if isinstance(self._pool, ProcessWorkers):
            self._pool.retire()

    @staticmethod
    def _inline(tasks: Iterator[Any], handle: Callable[[Any], Any]) -> Iterator[Any]:
        for task in tasks:
            yield handle(task)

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
            seed=self._seed,
            persistent=options.persistent,
            prefetch_factor=options.prefetch_factor,
            multiprocessing_context=options.context,
        )
