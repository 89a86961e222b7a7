"""Read a loader that is not ours, so that it gives what it would have given on the training thread."""

import copy
import inspect
import itertools
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import data

from lit_prefetch._adapters import dali_internals
from lit_prefetch._adapters.torch_internals import WorkerIterator
from lit_prefetch._core.errors import blame_thread, describe
from lit_prefetch._core.keys import derive, digest, key_at
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.producer import on_our_thread
from lit_prefetch._loading.source import (
    BatchSource,
    Binding,
    Cursor,
    Item,
    LazyIterator,
    PassRequest,
    ResumePoint,
    is_stateful,
    length_of,
)
from lit_prefetch._loading.user_fusing import UserLoaderFusing, data_loaders
from lit_prefetch._workers import liveness
from lit_prefetch.images._fusing.loader_fusing import Fusing

_SAMPLERS_THAT_DRAW_ONCE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def _is_one_shot(loader: object) -> bool:
    """Whether ``iter`` does nothing but return the loader, so that a second pass goes on from the first."""
    method = getattr(type(loader), "__iter__", None)
    return hasattr(loader, "__next__") and (not inspect.isfunction(method) or not method.__code__.co_names)


def _prefetches(loader: object) -> bool:
    return dali_internals.is_iterator(loader) or getattr(type(loader), "reads_ahead", False) is True


def _has_persistent_workers(loader: object) -> bool:
    """A wrapper, such as timm's, may not pass on the attributes of the ``DataLoader`` inside it."""
    return any(getattr(inner, "persistent_workers", False) for inner in (loader, *data_loaders(loader)))


def _draws_nothing(loader: object) -> bool:
    """Whether, after its first batch, the loader is known to leave torch's generator alone."""
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple, range)
    batcher = loader.batch_sampler
    if type(batcher) is not data.BatchSampler or type(batcher.sampler) not in _SAMPLERS_THAT_DRAW_ONCE:
        return False
    tensors = type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate
    return tensors or loader.num_workers > 0


class ForeignSource(BatchSource):
    """Its marks are the loader's own ``state_dict``."""

    exact = False

    def __init__(self, loader: Any) -> None:
        self._loader, self.name = loader, describe(loader)
        self.stateful = is_stateful(loader)
        self.prefetches, self.one_shot = _prefetches(loader), _is_one_shot(loader)
        shared = hasattr(loader, "__next__") or self.stateful or _has_persistent_workers(loader)
        self.shares_iterator = shared and not self.one_shot
        self._opened = 0
        self._fused = UserLoaderFusing(loader, self.prefetches)
        self._delivered: object = None
        self._resumed = False

    def bind(self, binding: Binding) -> None:
        if binding.fuse is not None:
            self._fused.fusing.enabled = binding.fuse

    def iterator(self, expands: bool = False) -> LazyIterator:
        return LazyIterator(self._loader, partial(self._fused.start, expands=expands))

    def fusings(self) -> list[Fusing]:
        return [] if self.prefetches else [self._fused.fusing]

    def close(self) -> None:
        self.release_wrappers()

    def steps(self, epoch: int) -> int | None:
        return length_of(self._loader)

    def is_stream(self) -> bool:
        return self.steps(0) is None or isinstance(getattr(self._loader, "dataset", None), data.IterableDataset)

    def changes_by_epoch(self) -> bool:
        return True

    def runs_user_code_in_process(self) -> bool:
        return not getattr(self._loader, "num_workers", 0)

    def user_code(self) -> list[object]:
        if not isinstance(loader := self._loader, data.DataLoader):
            return [loader]
        return [] if loader.num_workers else [loader.dataset, loader.collate_fn, loader.sampler, loader.batch_sampler]

    def set_epoch(self, epoch: int) -> None:
        """Reach the samplers that Lightning would."""
        owners = (self._loader, getattr(self._loader, "batch_sampler", None))
        for sampler in {id(found): found for found in (getattr(o, "sampler", None) for o in owners)}.values():
            if callable(hook := getattr(sampler, "set_epoch", None)):
                hook(epoch)

    def on_iter(self, iterator: LazyIterator) -> None:
        self._delivered = self._delivered if self.one_shot else None
        iterator.get()

    def begin(self) -> Cursor:
        return Cursor()

    def peek(self, request: PassRequest) -> Iterator[Any]:
        return (request.iterator or self.iterator()).get()

    def open(self, request: PassRequest) -> Iterator[Item]:
        if request.seed is None:
            self._opened += 1
            return self._items(self.peek(request), request)
        self.set_epoch(request.cursor.epoch)
        with PrivateRandom(derive(request.seed, "iter")):
            return self._items(self.peek(request), request)

    def _items(self, iterator: Iterator[Any], request: PassRequest) -> Iterator[Item]:
        """Without a seed in ``request``, the first batch must be taken while the training thread waits.

        It draws from torch's own generator, so a shuffle gets the seed that it always would. Later batches
        draw from a private one, which is seeded from the state of torch's without a draw.
        """
        loader, key, seeded = self._loader, request.seed, request.seed is not None
        key = derive(digest(torch.get_rng_state().numpy()), self._opened, request.rank) if key is None else key
        private = None if not seeded and (request.inline or _draws_nothing(loader)) else PrivateRandom(key)
        snapshots = self.stateful and request.training and not seeded
        resumed, self._resumed, failed, read = self._resumed, False, False, 0
        liveness.watch(iterator)
        take, inline = self._fused.reader(iterator, request.expands), self.runs_user_code_in_process()
        try:
            for number in itertools.count():
                began, began_cpu = time.perf_counter(), time.thread_time()
                try:
                    with private if private is not None and (number or seeded) else nullcontext():
                        item = Item(take(), key_at(key, number))
                        item.after = copy.deepcopy(loader.state_dict()) if snapshots else None
                except StopIteration:
                    return
                except Exception as error:
                    failed = True
                    if WorkerIterator.is_one(iterator) and liveness.death(iterator):
                        raise
                    item = Item(None, error=blame_thread(error, "depth=0") if on_our_thread() else error)
                item.cpu_seconds, item.seconds = time.thread_time() - began_cpu, inline * (time.perf_counter() - began)
                read += 1
                if not seeded or number >= request.cursor.step:
                    yield item
                del item
        finally:
            # Torch's error holds its iterator in a cycle, and so the workers, until a slow collection.
            if failed and WorkerIterator.is_one(iterator) and not getattr(loader, "persistent_workers", True):
                WorkerIterator(iterator).shut_down()
            # Lightning stops at the length, where such a loader has not yet noted that its resumed pass is over.
            if resumed and read == request.limit and inspect.isgenerator(iterator):
                next(iterator, None)

    def deliver(self, item: Item | None) -> None:
        # Once the pass has ended nothing is read ahead, so the loader's own state is right.
        self._delivered = None if item is None else item.after

    def state_dict(self) -> Any:
        return self.state_at(self._delivered, 0)

    def load_state_dict(self, state: object) -> None:
        self._delivered = None
        self._loader.load_state_dict(state)

    def restore(self, state: object, point: ResumePoint) -> object:
        if state is None or not point.after_a_pass:
            return state
        self._loader.load_state_dict(state)
        self.iterator().get()  # Takes the finished pass with it, so that the next is a full one.
        return None

    def seek(self, mark: object, cursor: Cursor, iterator: LazyIterator) -> tuple[Cursor, object]:
        if mark is not None:
            # Asking for the state before the first batch would disturb a loader that restores lazily.
            self._loader.load_state_dict(copy.deepcopy(mark))
            self._resumed = True
            iterator.get()
            return cursor, mark
        if not self.stateful:
            return cursor, None
        iterator.get()
        return cursor, copy.deepcopy(self._loader.state_dict())

    def state_at(self, mark: object, epoch: int) -> Any:
        if mark is not None:
            return mark
        with self._fused.starting_workers():  # torchdata starts them to learn their states.
            return self._loader.state_dict()
