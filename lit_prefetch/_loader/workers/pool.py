"""A loader's workers, of whichever type, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._loader.workers.fetch import Fetcher
from lit_prefetch._loader.workers.process_workers import ProcessWorkers
from lit_prefetch._loader.workers.seeding import CopiedGenerators
from lit_prefetch._loader.workers.stream import StreamReader, StreamTask
from lit_prefetch._loader.workers.tasks import BatchTask, Failure
from lit_prefetch._loader.workers.thread_workers import ThreadWorkers
from lit_prefetch._prefetch.producer import explain_if_read_ahead
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.batch_reader import ReadCost
from lit_prefetch._utils.limits import auto_workers
from lit_prefetch._utils.object_graph import reachable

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
        return fetcher.hooks.with_stats(loaded)

    def _begin_epoch(self, task: BatchTask | StreamTask) -> None:
        is_new_worker = self._epoch is None
        self._epoch = task.epoch
        # In the first epoch a stream's generators give what they would without workers.
        if is_new_worker and isinstance(task, StreamTask) and not task.is_first_pass:
            self._copied_generators.seed_for_pass(task.key)
        self._fetcher.set_epoch(task.epoch)
        if is_new_worker and isinstance(task, BatchTask):
            self._fetcher.seeder.seed_copied = list(self._copied_generators.unchanged().values())


# A cautious limit for samples that are loaded one at a time, where threads soon queue for the GIL.
_MAX_THREADS_IN_PYTHON = 8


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


def _uses_a_device(user_code: list[object]) -> bool:
    """Whether this code makes or holds tensors on an accelerator, which a forked process cannot use."""
    held = reachable([torch.get_default_device(), *user_code], lightning_internals.is_trainer, with_data=True)
    devices = (value.device if isinstance(value, torch.Tensor) else value for value in held)
    return any(isinstance(device, torch.device) and device.type != "cpu" for device in devices)


def _result_of(handle: Callable[[Any], object], task: object) -> object:
    try:
        return handle(task)
    except Exception as error:
        return Failure(explain_if_read_ahead(error))


def choose_count(fetcher: Fetcher, options: WorkerOptions, worker_type: str, local_ranks: int | None) -> int:
    entries = list(fetcher.entries.values())
    if worker_type == "thread" and dataset_parts.is_stream(entries[0].dataset):
        return 0  # One iterator cannot be shared.
    if options.num_workers != "auto":
        return int(options.num_workers)
    costs = {entry.cost() for entry in entries}
    if options.worker_type == "auto":
        # Only a worker can be given up, or run a `worker_init_fn`.
        needs_workers = options.timeout is not None or _init_functions(fetcher, options)
        if costs == {ReadCost.GATHER} and not needs_workers:
            return 0
        if worker_type == "process" and _uses_a_device(fetcher.user_code):
            return 0
    count = auto_workers(local_ranks)
    if worker_type == "thread" and not fetcher.user_code and costs != {ReadCost.NATIVE}:
        return min(count, _MAX_THREADS_IN_PYTHON)
    return count


class WorkerPool:
    """Resolves ``"auto"``, and starts the workers when they are first needed."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, persistent: bool, local_ranks: int | None) -> None:
        self.fetcher = fetcher
        self.worker_type = choose_worker_type(fetcher, options)
        self.persistent = persistent
        self._options = options
        self._inits = _init_functions(fetcher, options)
        self.count = choose_count(fetcher, options, self.worker_type, local_ranks)
        self._workers: ThreadWorkers | ProcessWorkers | None = None

    @property
    def has_init(self) -> bool:
        return bool(self._inits)

    @property
    def may_start_processes(self) -> bool:
        return self.worker_type == "process" and self.count > 0

    def run(self, tasks: Iterator[Any], seed: int, stream: bool = False) -> Iterator[Any]:
        """Return the result or ``Failure`` of each task, in order. ``seed`` is that of new processes."""
        if not self.count:
            handle = StreamReader(self.fetcher).read if stream else self.fetcher.run
            return map(partial(_result_of, handle), tasks)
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
        return ThreadWorkers(self.fetcher, self.count, init, self._options.prefetch_factor)

    def _start_processes(self) -> ProcessWorkers:
        worker = WorkerProcess(self.fetcher, self._inits)
        datasets = {name: entry.dataset for name, entry in self.fetcher.entries.items()}
        return ProcessWorkers(
            worker.handle,
            datasets.get(None, datasets),
            self.count,
            worker.start,
            persistent=self.persistent,
            is_default=self._options.num_workers == "auto",
            prefetch_factor=self._options.prefetch_factor,
            multiprocessing_context=self._options.multiprocessing_context,
        )
