"""Run tasks in order on torch's ``DataLoader`` workers."""

import itertools
import os
import pickle
import stat
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lit_prefetch._adapters.torch_internals import WorkerIterator, persistent_iterator, set_worker_info
from lit_prefetch._loader.workers.tasks import Failure
from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._utils import liveness
from lit_prefetch._utils.envelope import pickled
from lit_prefetch._utils.errors import explain, log
from lit_prefetch._utils.iterators import started

_END = object()
_OPEN_FILES = "/proc/self/fd"


class WorkerTraceback(Exception):
    """Shows, as the cause of an error, where it was raised in the worker."""


class _Died(BaseException):
    """A worker has died. This gets past torch's ``except Exception``, which takes a lock that the worker may hold."""


class _PickledError:
    def __init__(self, error: BaseException) -> None:
        self._trace = "".join(traceback.format_exception(error))
        try:
            self._pickled = pickle.dumps(error)
            intact = str(pickle.loads(self._pickled)) == str(error)
        except Exception:
            intact = False
        if not intact:
            self._pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))

    def unpickle(self) -> Exception:
        error = pickle.loads(self._pickled)
        error.__cause__ = WorkerTraceback(f"in a worker process:\n{self._trace}")
        if not isinstance(error, Exception):
            raise error
        if "daemonic processes" in str(error):
            error = explain(error, "a dataset that starts processes of its own needs num_workers=0")
        return error


class _TaskDataset(Dataset[Any]):
    """To the DataLoader this is a dataset, and each task is an index."""

    def __init__(self, handle: Callable[[Any], Any], dataset: object, init: Callable[[int], None] | None) -> None:
        self._handle = handle
        self._dataset = dataset
        self._init = init

    def start(self, number: int) -> None:
        # A user's code expects to find its own dataset there.
        set_worker_info(dataset=self._dataset)
        _own_file_positions()
        if self._init is not None:
            self._init(number)

    def __getitem__(self, task: object) -> Any:
        try:
            # Pickled here: on the queue's feeder thread a failure would leave us waiting for ever.
            return pickled(self._handle(task))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return _PickledError(error)


class _TaskSampler:
    """The DataLoader's sampler: the tasks of the pass that has it now."""

    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def _start(number: int) -> None:
    info: Any = get_worker_info()
    info.dataset.start(number)


def _start_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        note = "worker processes that are not forked need a dataset that pickles; else set num_workers=0"
        raise explain(error, f"{note}, or worker_type='thread'") from error.__cause__


def _own_file_positions() -> None:
    """Reopen each file that is open for reading.

    A forked worker shares each file's position with all the others, and so would read wrong bytes.
    """
    if not os.path.isdir(_OPEN_FILES):
        return
    for name in os.listdir(_OPEN_FILES):
        with suppress(OSError):
            number = int(name)
            status = os.fstat(number)
            link = f"{_OPEN_FILES}/{name}"
            if stat.S_ISREG(status.st_mode) and not os.lstat(link).st_mode & stat.S_IWUSR:  # Opened to read only.
                position = os.lseek(number, 0, os.SEEK_CUR)
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)


def _unchanged(result: object) -> object:
    return result


class ProcessWorkers:
    """Task n goes to worker n modulo ``count``. Passes that overlap get a set of processes each."""

    def __init__(
        self,
        handle: Callable[[Any], Any],
        dataset: object,
        count: int,
        init: Callable[[int], None] | None,
        *,
        persistent: bool,
        is_default: bool = False,
        **options: Any,
    ) -> None:
        """``is_default`` says that the user did not ask for workers, and so may not suspect them of an error."""
        self.count = count
        self._is_default = is_default
        self._tasks = _TaskDataset(handle, dataset, init)
        self._persistent = persistent
        self._options = options
        self._idle: list[DataLoader[Any]] = []
        self._all: list[DataLoader[Any]] = []
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def run(self, tasks: Iterator[Any], timeout: float | None, seed: int) -> Iterator[Any]:
        """Start the processes now if need be, on this thread. Return an iterator of the results."""
        return started(self._run(tasks, timeout, seed))

    def close(self) -> None:
        for loader in list(self._all):
            self._shut_down(loader)

    def retire(self) -> None:
        self._persistent = False
        for loader in list(self._idle):
            self._shut_down(loader)

    def _run(self, tasks: Iterator[Any], timeout: float | None, seed: int) -> Iterator[Any]:
        loader = self._free_loader(timeout, seed)
        reusable = False
        try:
            sampler: Any = loader.sampler
            # This counts the tasks that torch has taken.
            issued = itertools.count()
            sampler.tasks = (task for task, _ in zip(tasks, issued, strict=False))
            # New workers are forked, so other loading threads must pause. Old ones only make us wait.
            with fork_barrier.forking() if persistent_iterator(loader) is None else fork_barrier.waiting():
                results = _start_iterator(loader)
                WorkerIterator(results).silence_sigchld()
                liveness.watch(results, _Died)
            reusable = True
            yield None
            for taken in itertools.count():
                reusable = False  # Until next returns: a dead worker or a timeout leaves it so.
                with fork_barrier.waiting():
                    result = next(results, _END)
                was_shut_down = persistent_iterator(loader) is not results
                if was_shut_down and next(issued) > taken:
                    raise RuntimeError("the loader was closed")  # Torch would skip what its workers did not finish.
                reusable = True
                if result is _END:
                    return
                yield Failure(self._explained(result.unpickle())) if isinstance(result, _PickledError) else result
                del result
        except KeyboardInterrupt:
            self._shut_down(loader, at_once=True)  # Torch would wait five seconds for each worker that is stuck.
            raise
        except _Died as died:
            raise self._explained(RuntimeError(*died.args)) from None
        except Exception as error:
            explained = self._explained(error)
            raise explained from explained.__cause__
        finally:
            with self._lock:
                keep = reusable and self._persistent and not self._idle and loader in self._all
                if keep:
                    self._idle.append(loader)
            if not keep:
                self._shut_down(loader)

    def _explained(self, error: Exception) -> Exception:
        if not self._is_default or "num_workers=0" in str(error):
            return error
        note = "worker processes load this data, as num_workers is 'auto'; num_workers=0 loads it in this process"
        return explain(error, note)

    def _free_loader(self, timeout: float | None, seed: int) -> DataLoader[Any]:
        with self._lock:
            if not self._idle:
                return self._new(timeout, seed)
            loader = self._idle.pop()
        workers = persistent_iterator(loader)
        death = None if workers is None else liveness.death(workers)
        if death is None:
            return loader
        log.warning("lit_prefetch: between two passes %s. New workers take over, and no batch is lost.", death)
        self._shut_down(loader)
        return self._free_loader(timeout, seed)

    def _new(self, timeout: float | None, seed: int) -> DataLoader[Any]:
        loader = DataLoader(
            self._tasks,
            batch_size=None,
            sampler=_TaskSampler(),
            num_workers=self.count,
            collate_fn=_unchanged,
            worker_init_fn=_start,
            timeout=timeout or 0,
            persistent_workers=True,
            generator=torch.Generator().manual_seed(seed),  # Otherwise it draws from the model's.
            **self._options,
        )
        self._all.append(loader)
        return loader

    def _shut_down(self, loader: DataLoader[Any], at_once: bool = False) -> None:
        if self._pid != os.getpid():  # This is a forked copy, and the workers are its parent's.
            return
        with self._lock:
            self._all = [other for other in self._all if other is not loader]
            self._idle = [other for other in self._idle if other is not loader]
            workers = persistent_iterator(loader, detach=True)
        if workers is not None:
            WorkerIterator(workers).shut_down(at_once)
