"""The generators of a ``DataLoader``'s workers. Their states come with each reply, and go back into new workers."""

import functools
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from lit_prefetch._adapters import torch_internals
from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.replay.sampler_memory import Memory, SamplerMemory
from lit_prefetch._user_loader.workers import wrapping_workers
from lit_prefetch._utils.envelope import Envelope

# By the worker's id.
StatesByWorker = dict[int, States]

# Among a worker's states: what its copy of a stream remembers.
_MEMORY = "memory"

_keys = itertools.count()
_listeners: "weakref.WeakValueDictionary[int, WorkerStates]" = weakref.WeakValueDictionary()


class EmptyTask:
    """Stands for a batch of indices. The worker replies at once, and loads nothing."""


class WorkerStates:
    """What one set of workers has reported. A worker that ``first`` names begins with those states."""

    def __init__(self, first: StatesByWorker) -> None:
        self.latest = dict(first)
        # For persistent workers, as of the start of their latest pass but the first.
        self.before_pass: StatesByWorker = {}
        self._first = first
        self._by_task: dict[int, StatesByWorker] = {}
        self._key = next(_keys)
        _listeners[self._key] = self

    def starting(self) -> AbstractContextManager[None]:
        """The workers that this thread starts inside report to this object."""
        return wrapping_workers(lambda loop: functools.partial(_run_worker, loop, self._key, self._first))

    def after_task(self, task: int) -> StatesByWorker:
        """Return the states of the one worker that ran a task."""
        return self._by_task.pop(task, {})

    def receive(self, worker: int, task: int | None, states: States) -> None:
        self.latest = {**self.latest, worker: states}
        if task is not None:
            self._by_task[task] = {worker: states}
            return
        # The worker has finished the pass before. No task of the next is sent until all have.
        self.before_pass = {**self.before_pass, worker: states}
        self._by_task.clear()

    def forget_tasks(self) -> None:
        self._by_task.clear()


def _arrive(key: int, worker: int, task: int | None, states: States, reply: object) -> object:
    listener = _listeners.get(key)
    if listener is not None:
        listener.receive(worker, task, states)
    return reply


class _Queues:
    """In a worker: stands for both the queue of tasks and the queue of replies."""

    def __init__(self, key: int, first: StatesByWorker, worker: torch_internals.WorkerArguments) -> None:
        self._key = key
        self._first = first
        self._worker = worker
        self._generators: Generators | None = None
        self._stream: object = None
        self._memory = SamplerMemory()
        self._remembered: Memory = {}
        self._is_first_reply = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker.replies, name)

    def get(self, timeout: float) -> object:
        if self._generators is None:  # The worker has now been seeded, and has run its `worker_init_fn`.
            info: Any = get_worker_info()
            self._generators = Generators.of_process() | Generators.held_by(info.dataset, self._worker.collate_fn)
            first: Any = self._first.get(self._worker.id, {})
            self._generators.restore(first)
            if isinstance(info.dataset, IterableDataset):
                self._stream = info.dataset
                self._memory.restore(self._stream, first.get(_MEMORY, {}))
        while True:
            task = self._worker.tasks.get(timeout=timeout)
            if not isinstance(task, tuple) or not isinstance(task[1], EmptyTask):
                return task
            self._worker.replies.put((task[0], None))

    def put(self, reply: tuple[object, object]) -> None:
        assert self._generators is not None
        # A reply without a task's number says that the worker is ready for another pass.
        task = reply[0] if isinstance(reply[0], int) else None
        states = self._generators.capture()
        if self._stream is not None:
            # A stream counts or shuffles as its pass begins or ends. Looking costs too much for each batch.
            if self._is_first_reply or task is None or torch_internals.is_end_of_stream(reply[1]):
                self._remembered = self._memory.capture(self._stream)
            self._is_first_reply = task is None
            states[_MEMORY] = self._remembered
        self._worker.replies.put(Envelope(_arrive, self._key, self._worker.id, task, states, reply))


def _run_worker(loop: Callable[..., None], key: int, first: StatesByWorker, *arguments: object) -> None:
    worker = torch_internals.WorkerArguments(arguments)
    loop(*worker.with_queues(_Queues(key, first, worker)))
