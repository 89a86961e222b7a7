"""Read a user's loader, so that it gives what it would have given on the training thread."""

import copy
import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils import data

from lit_prefetch._adapters import dali_internals
from lit_prefetch._adapters.torch_internals import WorkerIterator
from lit_prefetch._core.errors import describe
from lit_prefetch._core.keys import derive, digest, key_at
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.producer import explain_if_read_ahead
from lit_prefetch._sources.base import (
    BatchSource,
    Binding,
    Capabilities,
    PassRequest,
    is_stateful,
    length_of,
    release_wrappers,
)
from lit_prefetch._sources.item import Item
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch._sources.user_fusing import UserLoaderFusing, data_loaders
from lit_prefetch._sources.user_resume import UserLoaderResume
from lit_prefetch._workers import liveness

_SAMPLERS_THAT_DRAW_ONCE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def _is_one_shot(loader: object) -> bool:
    """Whether ``iter`` does nothing but return the loader, so that a second pass goes on from the first."""
    method = getattr(type(loader), "__iter__", None)
    return hasattr(loader, "__next__") and (not inspect.isfunction(method) or not method.__code__.co_names)


def _reads_ahead(loader: object) -> bool:
    return dali_internals.is_iterator(loader) or getattr(type(loader), "reads_ahead", False) is True


def _has_one_iterator(loader: object) -> bool:
    if hasattr(loader, "__next__") or is_stateful(loader):
        return True
    # A wrapper, such as timm's, may not pass on the attributes of the DataLoader inside it.
    return any(getattr(inner, "persistent_workers", False) for inner in (loader, *data_loaders(loader)))


def _has_workers(loader: object) -> bool:
    return bool(getattr(loader, "num_workers", 0))


def _user_code(loader: object) -> tuple[object, ...]:
    if not isinstance(loader, data.DataLoader):
        return (loader,)
    return () if loader.num_workers else (loader.dataset, loader.collate_fn, loader.sampler, loader.batch_sampler)


def _draws_nothing(loader: object) -> bool:
    """Whether, after its first batch, the loader is known to leave torch's generator alone."""
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple, range)
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is not data.BatchSampler or type(batch_sampler.sampler) not in _SAMPLERS_THAT_DRAW_ONCE:
        return False
    only_stacks_tensors = type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate
    return only_stacks_tensors or loader.num_workers > 0


class UserSource(BatchSource):
    """Any iterable that is not one of our loaders. It is read through its own iterator."""

    def __init__(self, loader: Any) -> None:
        self.name = describe(loader)
        self._loader = loader
        self._reads_ahead = _reads_ahead(loader)
        self._one_shot = _is_one_shot(loader)
        self._shares_iterator = _has_one_iterator(loader) and not self._one_shot
        self._fusing = UserLoaderFusing(loader, self._reads_ahead)
        self.fusings = () if self._reads_ahead else (self._fusing.fusing,)
        self._resume = UserLoaderResume(loader, self._fusing)
        self._passes = 0

    def capabilities(self) -> Capabilities:
        loader = self._loader
        return Capabilities(
            has_cursor=False,
            stateful=is_stateful(loader),
            is_stream=isinstance(getattr(loader, "dataset", None), data.IterableDataset),
            changes_by_epoch=True,
            reads_ahead=self._reads_ahead,
            one_shot=self._one_shot,
            shares_iterator=self._shares_iterator,
            runs_user_code=not _has_workers(loader),
            user_code=_user_code(loader),
        )

    def bind(self, binding: Binding) -> None:
        if binding.fuse is not None:
            self._fusing.fusing.enabled = binding.fuse
            self._fusing.fusing.cache = binding.cache

    def length(self, epoch: int) -> int | None:
        return length_of(self._loader)

    def own_iterator(self, stays_packed: bool) -> OwnIterator:
        return OwnIterator(partial(self._start_iterator, stays_packed))

    def open(self, request: PassRequest) -> Iterator[Item]:
        own_iterator = request.iterator or self.own_iterator(stays_packed=False)
        if request.seed is None:
            self._passes += 1
            return self._items(own_iterator.get(), request)
        self._resume.set_epoch(request.cursor.epoch)
        with PrivateRandom(derive(request.seed, "iter")):
            return self._items(own_iterator.get(), request)

    def deliver(self, item: Item | None) -> None:
        self._resume.delivered = None if item is None else item.state

    def resumable(self) -> UserLoaderResume:
        return self._resume

    def close(self) -> None:
        release_wrappers(self)

    def _start_iterator(self, stays_packed: bool) -> Iterator[Any]:
        if not self._one_shot:
            self._resume.delivered = None
        return self._fusing.start(stays_packed)

    def _items(self, iterator: Iterator[Any], request: PassRequest) -> Iterator[Item]:
        """Without a seed in ``request``, the first batch must be taken while the training thread waits.

        That batch draws from torch's own generator, so a shuffle gets the seed that it always would. Later batches
        draw from a private one, which is seeded from the state of torch's without a draw.
        """
        loader = self._loader
        is_seeded = request.seed is not None
        key = request.seed
        if key is None:
            key = derive(digest(torch.get_rng_state().numpy()), self._passes, request.rank)
        needs_private = is_seeded or not (request.inline or _draws_nothing(loader))
        private = PrivateRandom(key) if needs_private else nullcontext()
        saves_states = is_stateful(loader) and request.training and not is_seeded
        is_resumed = self._resume.is_resuming
        self._resume.is_resuming = False
        liveness.watch(iterator)
        next_batch = self._fusing.reader(iterator, request.stays_packed)
        has_failed = False
        batches_read = 0
        try:
            for number in itertools.count():
                with private if number or is_seeded else nullcontext():
                    item = self._read(next_batch, saves_states)
                if item is None:
                    return
                if item.error is not None:
                    has_failed = True
                    if WorkerIterator.is_one(iterator) and liveness.death(iterator):
                        item.raise_error()  # The pass cannot go on without that worker.
                item.seed = key_at(key, number)
                batches_read += 1
                # A seeded pass reaches its cursor by reading the batches before it again.
                if not is_seeded or number >= request.cursor.step:
                    yield item
                del item
        finally:
            # Torch's error holds its iterator in a cycle, and so the workers, until a slow collection.
            if has_failed and WorkerIterator.is_one(iterator) and not getattr(loader, "persistent_workers", True):
                WorkerIterator(iterator).shut_down()
            # Lightning stops at the length, where such a loader has not yet noted that its resumed pass is over.
            if is_resumed and batches_read == request.limit and inspect.isgenerator(iterator):
                next(iterator, None)

    def _read(self, next_batch: Callable[[], Any], saves_state: bool) -> Item | None:
        """Return the next batch or its error, or ``None`` at the end."""
        began = time.perf_counter()
        began_cpu = time.thread_time()
        try:
            item = Item(next_batch())
            if saves_state:
                item.state = copy.deepcopy(self._loader.state_dict())
        except StopIteration:
            return None
        except Exception as error:
            return Item(None, error=explain_if_read_ahead(error))
        item.cpu_seconds = time.thread_time() - began_cpu
        if not _has_workers(self._loader):
            item.load_seconds = time.perf_counter() - began
        return item
