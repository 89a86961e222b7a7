"""Fusing for a user's loader: in its worker processes if it has any, and else on the thread that reads it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch.utils.data import DataLoader, TensorDataset, default_collate, default_convert

from lit_prefetch._adapters import libraries, torch_internals
from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._prefetch.deferred import Deferred, Receiver, is_deferred, resolve
from lit_prefetch._prefetch.source import Item
from lit_prefetch._prefetch.transfer import Transfer, resolve_device
from lit_prefetch._user_loader.workers import packing, resolving_late, starting_workers
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.nesting import map_leaves
from lit_prefetch._utils.object_graph import reachable
from lit_prefetch._utils.traits import BUILT_IN
from lit_prefetch.images._backends import gpu
from lit_prefetch.images._datasets import can_send_files, image_datasets_of
from lit_prefetch.images._fusing.loader_fusing import Fusing


class _Reading(threading.local):
    # What gives a batch the form in which the reader on this thread takes it.
    hand_over: Callable[[Any], Any] = staticmethod(resolve)


_reading = _Reading()


def data_loaders(loader: object) -> list[DataLoader[Any]]:
    """The loader itself, or the ``DataLoader``s that a wrapper holds. Nearest first."""
    found = reachable([loader], closed=lambda value: isinstance(value, DataLoader))
    return [value for value in found if isinstance(value, DataLoader)]


def _only_indexes(loader: DataLoader[Any]) -> bool:
    """Whether its samples are ready, and no code of a user's collates them."""
    is_container = type(loader.dataset) in (TensorDataset, *dataset_parts.CONTAINERS)
    return is_container and loader.collate_fn in (default_collate, default_convert)


def _resolve_late(iterator: Iterator[Any]) -> Iterator[Any]:
    """Leave it to each reader of a DataLoader's iterator whether it takes deferred tensors.

    Persistent workers serve whoever iterates the loader, in this run and after it.
    """
    if torch_internals.WorkerIterator.is_one(iterator):
        workers = torch_internals.WorkerIterator(iterator)
        workers.map_batches(lambda batch: _reading.hand_over(batch))
        resolving_late.update(dict.fromkeys(workers.pids(), iterator))
    return iterator


def _as_it_is(batch: object) -> object:
    return batch


class _MadeOnMove:
    """For a wrapper that moves each batch by itself. Its call of ``to`` makes the tensor, on our side stream."""

    def __init__(self, deferred: Deferred, transfer: Transfer) -> None:
        self._deferred = deferred
        self._transfer = transfer

    def to(self, *args: Any, **kwargs: Any) -> Any:
        item = Item(self._deferred)
        self._transfer.send(item, is_ahead=False)
        self._transfer.receive(item)
        return item.data.to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(resolve(self._deferred), name)


def _made_on_move(transfer: Transfer, batch: object) -> Any:
    return map_leaves(lambda value: _MadeOnMove(value, transfer) if is_deferred(value) else value, batch)


def _loader_inside(loader: Any) -> DataLoader[Any] | None:
    """Return the DataLoader inside a wrapper that is known not to look at its batches on the host."""
    inner = libraries.loader_passed_on(loader)
    timms_device = libraries.device_of_timms_loader(loader)
    if timms_device is not None and gpu.may_have_backend(timms_device):
        inner = loader.loader
    is_known = isinstance(inner, DataLoader) and torch_internals.iterates_as_data_loader(inner)
    return cast(DataLoader[Any], inner) if is_known else None


class UserLoaderFusing:
    """``reads_ahead`` is for a loader that reads on threads of its own, and decides on fusing by itself."""

    def __init__(self, loader: Any, reads_ahead: bool) -> None:
        self._loader = loader
        self._is_idle = reads_ahead or type(loader) in (list, tuple, range)
        # With any other iterator, a user's code may stand between the collation and the reader.
        self._is_plain = torch_internals.iterates_as_data_loader(loader) or libraries.is_torchdatas_loader(loader)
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

    def can_record(self) -> bool:
        loader = self._loader if self._is_plain else _loader_inside(self._loader)
        if loader is None or not loader.num_workers or _only_indexes(loader):
            return False
        return loader.collate_fn is not default_collate or not dataset_parts.all_parts_have(loader.dataset, BUILT_IN)

    def _resolving_late_inside(self) -> AbstractContextManager[None]:
        """For any call into a wrapper, which may make the iterator of its DataLoader."""
        inner = _loader_inside(self._loader) if self.receiver is Receiver.DECODER else None
        return nullcontext() if inner is None else torch_internals.mapping_new_iterators(inner, _resolve_late)

    def _hand_over(self, receiver: Receiver) -> Callable[[Any], Any]:
        timms_device = libraries.device_of_timms_loader(self._loader)
        if receiver is Receiver.DECODER and timms_device is not None:
            return functools.partial(_made_on_move, Transfer(resolve_device(timms_device), receiver=receiver))
        return resolve if receiver is Receiver.HOST else _as_it_is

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
        with pause, self.starting_workers(), self._resolving_late_inside():
            iterator: Iterator[Any] = iter(self._loader)
        return _resolve_late(iterator) if self._is_plain and self.receiver is not Receiver.HOST else iterator

    def start_idle_workers(self) -> None:
        """Start a DataLoader's persistent workers, and leave its sampler alone."""
        with torch_internals.index_sampler_replaced(self._loader, []):
            torch_internals.WorkerIterator(self.start()).open_task_queues()

    def reader(self, iterator: Iterator[Any], receiver: Receiver) -> Callable[[], Any]:
        """Return the function that takes the next batch."""
        passes_batches_on = receiver is Receiver.DECODER and not self._is_plain and self.can_record()
        if not self._is_plain and not passes_batches_on:
            receiver = Receiver.HOST
        hand_over = self._hand_over(receiver)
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
            outer = _reading.hand_over
            _reading.hand_over = hand_over
            try:
                return next(iterator)
            finally:
                _reading.hand_over = outer

        if packs_here:
            take = load_and_pack
        elif loads_here:
            take = load_here
        elif passes_batches_on or torch_internals.WorkerIterator.is_one(iterator):
            take = receive
        else:
            take = functools.partial(next, iterator)

        def take_from_wrapper() -> Any:
            # A wrapper may start its workers at any batch.
            with self.starting_workers(), self._resolving_late_inside():
                return take()

        return take if self._is_plain or self._is_idle else take_from_wrapper
