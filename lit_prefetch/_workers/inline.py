"""Load batches without workers, with the results that the workers would give."""

import copy
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol, TypeVar

import numpy as np
import torch

from lit_prefetch._core import gate
from lit_prefetch._core.generators import Generators, changed
from lit_prefetch._core.nesting import map_leaves
from lit_prefetch._core.private_rng import PrivateRandom, has_private_generator
from lit_prefetch._core.producer import explain_if_read_ahead
from lit_prefetch._workers.checks import Checks
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.seeding import SelectiveSeeder
from lit_prefetch._workers.tasks import BatchTask, Failure, LoadedBatch, Result

Task = TypeVar("Task")
T = TypeVar("T")


class InlineLoader(Protocol):
    stands_in_for_processes: bool

    def new_checks(self) -> Checks | None:
        """Return what the workers must check before loading may move here, if anything."""

    def can_run_here(self) -> bool:
        """Whether ``load`` may be called on this thread."""

    def load(self, tasks: list[BatchTask]) -> list[Result] | None:
        """Return ``None`` if workers must load these."""


def result_of(handle: Callable[[Task], T], task: Task) -> T | Failure:
    try:
        return handle(task)
    except Exception as error:
        return Failure(explain_if_read_ahead(error))


class InPlaceOfThreads:
    """Does what a thread worker does."""

    stands_in_for_processes = False

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def new_checks(self) -> None:
        return None

    def can_run_here(self) -> bool:
        return True

    def load(self, tasks: list[BatchTask]) -> list[Result]:
        return [result_of(self._fetcher.run, task) for task in tasks]


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Samples live until they are collated. A collection meanwhile promotes them, which leads to full ones."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _copy_of(batch: object) -> object:
    """A batch from a worker is a copy, so the step may edit it without changing the dataset."""
    copies: dict[int, object] = {}

    def copy_leaf(value: object) -> object:
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            copies[id(value)] = value.clone()
        elif isinstance(value, np.ndarray) and id(value) not in copies:
            copies[id(value)] = value.copy("K")
        return copies.get(id(value), value)

    return map_leaves(copy_leaf, batch)


class InPlaceOfProcesses:
    """Runs a user's code on the main thread, and leaves the process's generators as they were.

    A worker seeds torch, numpy and ``random`` for every sample, which takes longer than a cheap sample does. Here a
    generator is seeded only once some sample has drawn from it. That batch is then loaded again.
    """

    stands_in_for_processes = True

    def __init__(self, fetcher: Fetcher) -> None:
        self._seeder = SelectiveSeeder()
        self._fetcher = copy.copy(fetcher)
        self._fetcher.seeder = self._seeder
        self._generators = Generators.of_process()

    def new_checks(self) -> Checks:
        return Checks(self._fetcher.entries)

    def can_run_here(self) -> bool:
        """On any other thread the step may draw meanwhile, and its draws could not be told from a sample's."""
        return threading.current_thread() is threading.main_thread() and not has_private_generator()

    def load(self, tasks: list[BatchTask]) -> list[Result] | None:
        while True:
            # Another loader's threads may draw from the global generators too, so pause them as for a fork.
            with gate.forking() if self._seeder.seeded else nullcontext():
                before = self._generators.capture()
                try:
                    batches = self._try_loading(tasks)
                finally:
                    drawn = changed(before, self._generators.capture())
                    self._generators.restore({name: before[name] for name in drawn})
            if batches is None or drawn <= self._seeder.seeded:
                return batches
            self._seeder.seeded |= drawn

    def _try_loading(self, tasks: list[BatchTask]) -> list[Result] | None:
        # `torch.manual_seed` would seed the model's GPU too, and `torch.initial_seed` leaves no trace of its use.
        stand_in = PrivateRandom()
        try:
            with _gc_paused(), stand_in.routing_only():
                batches: list[Result] = [self._load(task._replace(replaces_bad_samples=False)) for task in tasks]
        except Exception:
            return None  # It may have failed for want of a worker. So a worker raises it, or replaces the sample.
        return None if stand_in.was_used else batches

    def _load(self, task: BatchTask) -> LoadedBatch:
        loaded = self._fetcher.run(task)
        if not self._fetcher.has_default_collation(self._fetcher.entries[task.batch.source]):
            loaded.data = _copy_of(loaded.data)
        loaded.needs_inline = True
        return loaded
