"""Load batches on threads. The rows of a batch are shared out, so even the first one uses them all."""

import atexit
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lit_prefetch._loader.workers.fetch import Fetcher
from lit_prefetch._loader.workers.tasks import BatchTask, Failure, LoadedBatch
from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._prefetch.producer import GRACE, ThreadSettings
from lit_prefetch._utils.batch_reader import LONGEST_RUN, ReadCost
from lit_prefetch._utils.errors import explain_thread_error

_starting = threading.Lock()


class _Batch:
    """One batch in the pool, cut into pieces. The thread that loads its last piece collates it."""

    def __init__(
        self, fetcher: Fetcher, task: BatchTask, threads: int, settings: ThreadSettings, fewest_rows: int
    ) -> None:
        self._fetcher = fetcher
        self._job = fetcher.begin(task)
        self._settings = settings
        rows = len(task.batch.indices)
        each = max(fewest_rows, math.ceil(rows / (2 * threads)))
        self.pieces = [range(start, min(rows, start + each)) for start in range(0, rows, each)]
        self._pieces_left = len(self.pieces)
        self._lock = threading.Lock()
        # By the first row of the piece.
        self._errors: dict[int, BaseException] = {}
        self._result: LoadedBatch | None = None
        self.done = threading.Event()
        self.cancelled = False

    def load(self, rows: range) -> None:
        try:
            with self._settings.applied(), self._fetcher.fetching(self._job.entry, self._job.batch.packer):
                if not self.cancelled:
                    self._fetcher.load(self._job, rows)
        except BaseException as error:
            self._errors[rows.start] = error
        with self._lock:
            self._pieces_left -= 1
            is_last = not self._pieces_left
        if is_last:
            self._collate()

    def _collate(self) -> None:
        try:
            if not self._errors and not self.cancelled:
                with self._settings.applied(), self._fetcher.fetching(self._job.entry, self._job.batch.packer):
                    self._result = self._fetcher.finish(self._job)
        except BaseException as error:
            self._errors[0] = error
        self.done.set()

    def result(self) -> LoadedBatch | Failure:
        if self._result is not None:
            return self._result
        if not self._errors:
            raise RuntimeError("the loader was closed")
        error = self._errors.pop(min(self._errors))
        if not isinstance(error, Exception):
            raise error
        return Failure(explain_thread_error(error, "worker_type='process' or num_workers=0"))


class ThreadWorkers:
    """A pool of threads that any number of passes may share."""

    def __init__(self, fetcher: Fetcher, count: int, init: Callable[[int], None] | None, ahead: int) -> None:
        self._fetcher = fetcher
        self._init = init
        self._ahead = ahead
        self._queue: queue.SimpleQueue[tuple[_Batch, range] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._pid = os.getpid()
        self._passes = 0
        self._retired = False
        _pools.add(self)
        self._start(count)

    @property
    def count(self) -> int:
        return len(self._threads)

    def run(self, tasks: Iterator[BatchTask], timeout: float | None) -> Iterator[LoadedBatch | Failure]:
        pending: deque[_Batch] = deque()
        settings = ThreadSettings(self._fetcher.device)
        costs = {name: entry.cost() for name, entry in self._fetcher.entries.items()}
        self._passes += 1
        try:
            while True:
                while self._has_room(pending):
                    task = next(tasks, None)
                    if task is None:
                        break
                    fewest_rows = self._fewest_rows(task, costs[task.batch.source], is_awaited=not pending)
                    pending.append(_Batch(self._fetcher, task, self.count, settings, fewest_rows))
                    for rows in pending[-1].pieces:
                        self._queue.put((pending[-1], rows))
                if not pending:
                    return
                self._wait(pending[0], timeout)
                yield pending.popleft().result()
        finally:
            for batch in pending:
                batch.cancelled = True
            self._passes -= 1
            if self._retired:
                self.retire()

    def retire(self) -> None:
        self._retired = True
        if not self._passes:
            self.close()

    def close(self) -> None:
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        for _ in self._threads:
            self._queue.put(None)
        deadline = time.monotonic() + GRACE
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _fewest_rows(self, task: BatchTask, cost: ReadCost, is_awaited: bool) -> int:
        """Return the size of the smallest piece that the batch may be cut into."""
        if cost is ReadCost.GATHER or self._fetcher.entries[task.batch.source].uses_getitems:
            return len(task.batch.indices)
        # Short runs cost more in all, so only a batch that the consumer is waiting for gets them.
        return LONGEST_RUN if cost is ReadCost.NATIVE and not is_awaited else 1

    def _has_room(self, pending: "deque[_Batch]") -> bool:
        return len(pending) <= self._ahead or sum(len(b.pieces) for b in pending) < self._ahead * self.count

    def _wait(self, batch: _Batch, timeout: float | None) -> None:
        began = time.perf_counter()
        if not batch.done.is_set():
            with fork_barrier.waiting():
                while not batch.done.wait(0.05):
                    if self._closed:
                        raise RuntimeError("the loader was closed")
                    if timeout and time.perf_counter() - began > timeout:
                        raise TimeoutError(f"Loader gave no batch for {timeout:g} s; check the dataset")

    def _start(self, count: int) -> None:
        with _starting:
            # set_num_threads in a worker also sets the default of later threads, so it is put back here.
            usual = torch.get_num_threads()
            started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
            for number in range(count):
                name = f"lit_prefetch worker {number}"
                self._threads.append(threading.Thread(None, self._work, name, (number, started), daemon=True))
                self._threads[-1].start()
            errors = [started.get() for _ in range(count)]
            torch.set_num_threads(usual)
        for error in filter(None, errors):
            self.close()
            raise error

    def _work(self, number: int, started: "queue.SimpleQueue[Any]") -> None:
        try:
            torch.get_num_threads()  # Runs the thread's lazy set-up, which would undo the next line later.
            torch.set_num_threads(1)
            if self._init is not None:
                self._init(number)
        except BaseException as error:
            started.put(error)
            return
        started.put(None)
        while (piece := self._queue.get()) is not None:
            batch, rows = piece
            if not self._closed:
                with fork_barrier.working:
                    batch.load(rows)
            del piece, batch  # Otherwise an idle thread keeps its last batch alive.


_pools: "weakref.WeakSet[ThreadWorkers]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close()
