"""Load batches on threads. The rows of a batch are shared out, so even the first one uses them all."""

import atexit
import functools
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from lit_prefetch._core import gate
from lit_prefetch._core.ambient import Ambient
from lit_prefetch._core.errors import blame_thread
from lit_prefetch._core.producer import GRACE
from lit_prefetch._workers.fetch import LONGEST_RUN, BatchTask, Failure, Fetcher, LoadedBatch

_MOST_THREADS = 64
_starting = threading.Lock()


class _Batch:
    """One batch in the pool. The thread that loads its last rows collates it."""

    def __init__(self, fetcher: Fetcher, task: BatchTask, threads: int, ambient: Ambient, shortest: int) -> None:
        self._fetcher, self._work, self._ambient = fetcher, fetcher.begin(task), ambient
        rows = len(task.batch.indices)
        each = max(shortest, math.ceil(rows / (2 * threads))) if fetcher.is_divisible(task.batch.source) else rows
        self.pieces = [(start, min(rows, start + each)) for start in range(0, rows, each)]
        self._left, self._lock = len(self.pieces), threading.Lock()
        self._errors: dict[int, BaseException] = {}
        self._result: LoadedBatch | None = None
        self.done = threading.Event()
        self.cancelled = False
        self.rows, self.threads = rows, threads
        # The time that threads spent on its rows, summed.
        self.seconds = 0.0

    def _fetch(self) -> AbstractContextManager[None]:
        return self._fetcher.fetch(self._work.task.batch.source, self._work.packer)

    def load(self, start: int, stop: int) -> None:
        began = time.perf_counter()
        try:
            with self._ambient.applied(), self._fetch():
                if not self.cancelled:
                    self._fetcher.load(self._work, start, stop)
        except BaseException as error:
            self._errors[start] = error
        with self._lock:
            self._left -= 1
            self.seconds += time.perf_counter() - began
            last = not self._left
        if last:
            try:
                if not self._errors and not self.cancelled:
                    with self._ambient.applied(), self._fetch():
                        self._result = self._fetcher.finish(self._work)
            except BaseException as error:
                self._errors[0] = error
            self.done.set()

    def result(self) -> LoadedBatch | Failure:
        if self._result is not None:
            return self._result
        if not self._errors:
            raise RuntimeError("the loader was closed")
        if not isinstance(error := self._errors.pop(min(self._errors)), Exception):
            raise error
        return Failure(blame_thread(error, "worker_type='process' or num_workers=0"))


class _Growth:
    """Decides when more threads would help: they mostly sleep, and the last doubling paid off.

    The rate is worked out from the time that a row takes. Batches arrive in bursts, so counting them misleads.
    """

    def __init__(self, cpus: int) -> None:
        self._cpus, self._before = cpus, 0.0
        self.restart()

    def restart(self) -> None:
        self._since, self._cpu_since = time.perf_counter(), time.process_time()
        self._rows, self._seconds, self._waited = 0, 0.0, 0.0

    def wants_more(self, batch: _Batch, threads: int, waited: float) -> bool:
        if batch.threads != threads:  # Begun before the last doubling.
            self.restart()
            return False
        self._rows, self._seconds = self._rows + batch.rows, self._seconds + batch.seconds
        self._waited += waited
        elapsed = time.perf_counter() - self._since
        if elapsed < 0.1:
            return False
        starved = self._waited > 0.5 * elapsed
        idle = time.process_time() - self._cpu_since < 0.6 * self._cpus * elapsed
        rate = threads * self._rows / max(self._seconds, 1e-9)
        self.restart()
        if starved and idle and rate > 1.25 * self._before:
            self._before = rate
            return True
        return False


class ThreadWorkers:
    """Any number of passes may share the pool. With ``cpus`` it grows while loading waits on I/O."""

    def __init__(
        self, fetcher: Fetcher, count: int, init: Callable[[int], None] | None, ahead: int, cpus: int | None
    ) -> None:
        self._fetcher, self._init, self._ahead = fetcher, init, ahead
        self._growth = None if cpus is None else _Growth(cpus)
        self._queue: queue.SimpleQueue[tuple[_Batch, int, int] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed, self._pid = False, os.getpid()
        self._passes, self._retired = 0, False
        _pools.add(self)
        self._add(count)

    @property
    def count(self) -> int:
        return len(self._threads)

    def run(self, tasks: Iterator[BatchTask], timeout: float | None) -> Iterator[LoadedBatch | Failure]:
        pending: deque[_Batch] = deque()
        ambient, in_runs = Ambient(self._fetcher.device), functools.cache(self._fetcher.loads_in_runs)
        if self._growth:
            self._growth.restart()
        self._passes += 1
        try:
            while True:
                while self._has_room(pending) and (task := next(tasks, None)) is not None:
                    # Only a batch that is waited for at once is worth cutting into short runs.
                    shortest = LONGEST_RUN if pending and in_runs(task.batch.source) else 1
                    pending.append(_Batch(self._fetcher, task, self.count, ambient, shortest))
                    for start, stop in pending[-1].pieces:
                        self._queue.put((pending[-1], start, stop))
                if not pending:
                    return
                waited = self._wait(pending[0], timeout)
                if self._growth and self._growth.wants_more(pending[0], self.count, waited):
                    self._add(min(self.count, _MOST_THREADS - self.count))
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

    def _has_room(self, pending: "deque[_Batch]") -> bool:
        return len(pending) <= self._ahead or sum(len(b.pieces) for b in pending) < self._ahead * self.count

    def _wait(self, batch: _Batch, timeout: float | None) -> float:
        began = time.perf_counter()
        if not batch.done.is_set():
            with gate.waiting():
                while not batch.done.wait(0.05):
                    if self._closed:
                        raise RuntimeError("the loader was closed")
                    if timeout and time.perf_counter() - began > timeout:
                        raise TimeoutError(f"Loader gave no batch for {timeout:g} s; check the dataset")
        return time.perf_counter() - began

    def _add(self, count: int) -> None:
        with _starting:
            # set_num_threads in a worker also sets the default of later threads, so it is put back here.
            usual = torch.get_num_threads()
            started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
            for number in range(self.count, self.count + count):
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
            if not self._closed:
                with gate.working:
                    piece[0].load(*piece[1:])
            del piece  # Else an idle thread keeps its last batch alive.


_pools: "weakref.WeakSet[ThreadWorkers]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for pool in list(_pools):
        pool.close()
