"""Fusing for a user's loader: in its worker processes if it has any, and else on the thread that reads it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import DataLoader, TensorDataset, default_collate, default_convert

from lit_prefetch._adapters import torch_internals
from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._prefetch.deferred import Receiver, resolve
from lit_prefetch._user_loader.workers import packing, resolving_late, starting_workers
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.object_graph import reachable
from lit_prefetch.images._datasets import can_send_files, image_datasets_of
from lit_prefetch.images._fusing.loader_fusing import Fusing


class _Reading(threading.local):
    # What this thread is taking a batch for.
    receiver = Receiver.HOST


_reading = _Reading()


def data_loaders(loader: object) -> list[DataLoader[Any]]:
    """The loader itself, or the ``DataLoader``s that a wrapper holds. Nearest first."""
    found = reachable([loader], closed=lambda value: isinstance(value, DataLoader))
    return [value for value in found if isinstance(value, DataLoader)]


def _only_indexes(loader: DataLoader[Any]) -> bool:
    """Whether its samples are ready, and no code of a user's collates them."""
    is_container = type(loader.dataset) in (TensorDataset, *dataset_parts.CONTAINERS)
    return is_container and loader.collate_fn in (default_collate, default_convert)


def _resolve_for_the_host(batch: object) -> Any:
    return resolve(batch) if _reading.receiver is Receiver.HOST else batch


class UserLoaderFusing:
    """``reads_ahead`` is for a loader that reads on threads of its own, and decides on fusing by itself."""

    def __init__(self, loader: Any, reads_ahead: bool) -> None:
        self._loader = loader
        self._is_idle = reads_ahead or type(loader) in (list, tuple, range)
        # In any other class, a user's code may stand between the collation and the reader.
        self._is_plain = type(loader) is DataLoader
        # Persistent workers outlive a run, and report to the next one under the same key.
        self.fusing = Fusing(key=id(loader))
        self.receiver = Receiver.HOST

    def __reduce__(self) -> tuple[Any, ...]:
        return UserLoaderFusing, (self._loader, self._is_idle)

    @functools.cached_property
    def inner_loaders(self) -> list[DataLoader[Any]]:
        return data_loaders(self._loader)

    def _loads_here(self) -> bool:
        if self._is_idle:
            return False
        if not self.inner_loaders:
            return True
        return any(not inner.num_workers and not _only_indexes(inner) for inner in self.inner_loaders)

    def can_send_files(self) -> bool:
        loader = self._loader
        is_default = self._is_plain and loader.batch_sampler is not None and loader.collate_fn is default_collate
        return is_default and can_send_files(loader.dataset)

    def starting_workers(self) -> AbstractContextManager[None]:
        """For any call into the loader that may start its workers."""
        if self._is_idle:
            return nullcontext()
        # Built-in datasets fuse by themselves, so their workers must be told not to.
        has_work = self.fusing.enabled or self.fusing.cache is not None
        if not has_work and not any(map(image_datasets_of, self.inner_loaders)):
            return nullcontext()
        self.fusing.begin()
        return starting_workers(self.fusing, self.receiver)

    def start(self) -> Iterator[Any]:
        """Return ``iter(loader)``."""
        # Pause the loading threads once for all the workers that may be forked, and not once for each.
        pause = fork_barrier.forking() if getattr(self._loader, "num_workers", 0) else nullcontext()
        with pause, self.starting_workers():
            iterator: Iterator[Any] = iter(self._loader)
        if self._is_plain and self.receiver is not Receiver.HOST and torch_internals.WorkerIterator.is_one(iterator):
            workers = torch_internals.WorkerIterator(iterator)
            # Persistent workers serve whoever iterates the loader, in this run and after it.
            workers.map_batches(_resolve_for_the_host)
            resolving_late.update(dict.fromkeys(workers.pids(), iterator))
        return iterator

    def start_idle_workers(self) -> None:
        """Start a DataLoader's persistent workers, and leave its sampler alone."""
        with torch_internals.index_sampler_replaced(self._loader, []):
            torch_internals.WorkerIterator(self.start()).open_task_queues()

    def reader(self, iterator: Iterator[Any], receiver: Receiver) -> Callable[[], Any]:
        """Return the function that takes the next batch."""
        if not self._is_plain:
            receiver = Receiver.HOST
        loads_here = self._loads_here()
        packs_here = loads_here and receiver is not Receiver.HOST and torch_internals.has(torch_internals.FETCHER)

        def load_here() -> Any:
            with self.fusing.fetch():
                return next(iterator)

        def load_and_pack() -> Any:
            fetcher = torch_internals.fetcher_of(iterator)
            with packing(fetcher, self.fusing, receiver) as packer, self.fusing.fetch(packer):
                return next(iterator)

        def receive() -> Any:
            outer = _reading.receiver
            _reading.receiver = receiver
            try:
                return next(iterator)
            finally:
                _reading.receiver = outer

        if packs_here:
            take = load_and_pack
        elif loads_here:
            take = load_here
        elif torch_internals.WorkerIterator.is_one(iterator):
            take = receive
        else:
            take = functools.partial(next, iterator)

        def take_from_wrapper() -> Any:
            with self.starting_workers():  # A wrapper may start its workers at any batch.
                return take()

        return take if self._is_plain or self._is_idle else take_from_wrapper
