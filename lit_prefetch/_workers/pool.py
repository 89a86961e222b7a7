"""A loader's workers, of whichever type, behind one interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

from lit_prefetch._core import dataset_parts
from lit_prefetch._core.batch_reader import ReadCost
from lit_prefetch._core.cpus import auto_workers, usable_cpus
from lit_prefetch._workers import payoff
from lit_prefetch._workers.automatic import AutomaticWorkers, Workers
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.inline import InPlaceOfProcesses, InPlaceOfThreads, result_of
from lit_prefetch._workers.process_workers import ProcessWorkers
from lit_prefetch._workers.stream import StreamReader
from lit_prefetch._workers.thread_workers import ThreadWorkers
from lit_prefetch._workers.worker_process import WorkerInit, WorkerProcess, run_all

# A cautious limit for samples that are loaded one at a time, where threads soon queue for the GIL.
_MOST_THREADS_IN_PYTHON = 8


@dataclass
class WorkerOptions:
    num_workers: int | str
    worker_type: str
    worker_init_fn: WorkerInit | None
    prefetch_factor: int
    persistent_workers: bool | str
    multiprocessing_context: BaseContext | str | None
    timeout: float | None


def _init_functions(fetcher: Fetcher, options: WorkerOptions) -> list[WorkerInit]:
    """Return the loader's ``worker_init_fn``, or else those of its datasets."""
    if options.worker_init_fn:
        return [options.worker_init_fn]
    found = []
    for entry in fetcher.entries.values():
        found += dataset_parts.hooks(entry.dataset, "worker_init_fn")
    return list(dict.fromkeys(found))


def choose_worker_type(fetcher: Fetcher, options: WorkerOptions) -> str:
    if options.worker_type != "auto":
        return options.worker_type
    is_thread_safe = all(entry.is_thread_safe for entry in fetcher.entries.values())
    return "thread" if is_thread_safe and not _init_functions(fetcher, options) else "process"


def _choose_count(fetcher: Fetcher, options: WorkerOptions, worker_type: str, local_ranks: int | None) -> int:
    entries = list(fetcher.entries.values())
    if worker_type == "thread" and dataset_parts.is_stream(entries[0].dataset):
        return 0  # One iterator cannot be shared.
    if options.num_workers != "auto":
        return int(options.num_workers)
    costs = {entry.reader.cost() for entry in entries}
    count = auto_workers(local_ranks)
    if worker_type == "thread" and not fetcher.user_code and costs != {ReadCost.NATIVE}:
        return min(count, _MOST_THREADS_IN_PYTHON)
    return count


class WorkerPool:
    """Resolves ``"auto"``, and starts the workers when they are first needed."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, persistent: bool, local_ranks: int | None) -> None:
        self.fetcher = fetcher
        self.worker_type = choose_worker_type(fetcher, options)
        self.persistent = persistent
        self._options = options
        self._inits = _init_functions(fetcher, options)
        self._first_count = _choose_count(fetcher, options, self.worker_type, local_ranks)
        # With "auto", threads are added while these CPUs are idle.
        self._cpus = usable_cpus(local_ranks) if options.num_workers == "auto" else None
        self._workers: ThreadWorkers | ProcessWorkers | None = None
        self._automatic = self._new_automatic()

    @property
    def has_init(self) -> bool:
        return bool(self._inits)

    @property
    def count(self) -> int:
        if self._automatic is not None and self._automatic.is_inline:
            return 0
        return self._first_count if self._workers is None else self._workers.count

    @property
    def may_start_processes(self) -> bool:
        return self.worker_type == "process" and self._first_count > 0

    @property
    def is_automatic(self) -> bool:
        return self._automatic is not None

    @property
    def needs_main_thread(self) -> bool:
        return self._automatic is not None and self._automatic.needs_main_thread

    def run(self, tasks: Iterator[Any], seed: int, stream: bool = False, steps: int | None = None) -> Iterator[Any]:
        """Return the result or ``Failure`` of each task, in order.

        ``seed`` is that of new processes, and ``steps`` the number of tasks if it is known.
        """
        if not self._first_count:
            handle = StreamReader(self.fetcher).read if stream else self.fetcher.run
            return map(partial(result_of, handle), tasks)
        on_workers = partial(self._run_on_workers, seed=seed)
        if self._automatic is None:
            return on_workers(tasks)
        return self._automatic.run(tasks, Workers(on_workers, self._release_workers), steps)

    def _new_automatic(self) -> AutomaticWorkers | None:
        options = self._options
        entries = self.fetcher.entries.values()
        costs = {entry.reader.cost() for entry in entries}
        if self._cpus is None or options.worker_type != "auto" or self._inits or ReadCost.NATIVE in costs:
            return None
        if any(dataset_parts.is_stream(entry.dataset) for entry in entries):
            return None  # Its batches may depend on the number of workers.
        if options.timeout is not None:
            return None  # Only a worker can be given up.
        if costs == {ReadCost.GATHER}:
            return AutomaticWorkers(InPlaceOfThreads(self.fetcher), payoff.gather_threads_pay, starts_inline=True)
        if self.worker_type == "thread":
            return AutomaticWorkers(InPlaceOfThreads(self.fetcher), payoff.threads_pay)
        pay = partial(payoff.processes_pay, workers=self._first_count, cpus=self._cpus)
        return AutomaticWorkers(InPlaceOfProcesses(self.fetcher), pay, restarts_workers=not self.persistent)

    def _release_workers(self) -> None:
        self.retire()
        self._workers = None

    def _run_on_workers(self, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        if self._workers is None:
            self._workers = self._start_threads() if self.worker_type == "thread" else self._start_processes()
        if isinstance(self._workers, ProcessWorkers):
            return self._workers.run(tasks, self._options.timeout, seed)
        return self._workers.run(tasks, self._options.timeout)

    def close(self) -> None:
        workers = self._workers
        self._workers = None
        if workers is not None:
            workers.close()

    def retire(self) -> None:
        """End the idle workers now, and the others when their pass ends."""
        if self._workers is not None:
            self._workers.retire()

    def _start_threads(self) -> ThreadWorkers:
        init = partial(run_all, self._inits)
        return ThreadWorkers(self.fetcher, self._first_count, init, self._options.prefetch_factor, self._cpus)

    def _start_processes(self) -> ProcessWorkers:
        worker = WorkerProcess(self.fetcher, self._inits)
        datasets = {name: entry.dataset for name, entry in self.fetcher.entries.items()}
        return ProcessWorkers(
            worker.handle,
            datasets.get(None, datasets),
            self._first_count,
            worker.start,
            persistent=self.persistent,
            is_default=self._options.num_workers == "auto",
            prefetch_factor=self._options.prefetch_factor,
            multiprocessing_context=self._options.multiprocessing_context,
        )
