"""Read a loader that is not ours, so that it gives what it would have given on the training thread."""

import copy
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import data

from lit_prefetch._core import gate
from lit_prefetch._core.keys import derive, digest, key_at
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._loading import liveness
from lit_prefetch._loading.backoff import Backoff
from lit_prefetch._loading.epochs import Item

_SAMPLERS_THAT_DRAW_ONCE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def is_stateful(loader: Any) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def is_one_shot(loader: Any) -> bool:
    """Whether ``iter`` does nothing but return the loader, so that a second pass goes on from the first."""
    if not hasattr(loader, "__next__"):
        return False
    method = getattr(type(loader), "__iter__", None)
    return not inspect.isfunction(method) or not method.__code__.co_names


def shares_its_iterator(loader: Any) -> bool:
    """Whether a second ``iter`` resets, or replaces, what the first one is reading."""
    return hasattr(loader, "__next__") or is_stateful(loader) or bool(getattr(loader, "persistent_workers", False))


def prefetches_itself(loader: Any) -> bool:
    homes = (kind.__module__ for kind in type(loader).__mro__)
    return any(home.startswith(("nvidia.dali", "lit_prefetch._core.background")) for home in homes) or (
        getattr(type(loader), "_prefetches", False)
    )


def _draws_nothing(loader: Any) -> bool:
    """Whether, after its first batch, the loader is known to leave torch's generator alone."""
    if type(loader) is not data.DataLoader:
        return type(loader) in (list, tuple, range)
    batcher = loader.batch_sampler
    if type(batcher) is not data.BatchSampler or type(batcher.sampler) not in _SAMPLERS_THAT_DRAW_ONCE:
        return False
    tensors = type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate
    return tensors or loader.num_workers > 0


def set_epoch(loader: Any, epoch: int) -> None:
    """Reach the samplers that Lightning would."""
    samplers = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    for sampler in {id(sampler): sampler for sampler in samplers}.values():
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]


def open_iterator(loader: Iterable[Any]) -> Iterator[Any]:
    # One pause for all the workers that it may fork, in place of one for each.
    with gate.paused() if getattr(loader, "num_workers", 0) else nullcontext():
        return iter(loader)


def foreign_items(
    loader: Any, iterator: Iterator[Any], salt: tuple[int, ...], snapshots: bool, backoff: Backoff | None = None
) -> Iterator[Item]:
    """The first batch must be taken while the training thread waits.

    It draws from torch's own generator, so a shuffle gets the seed that it always would. Later batches
    draw from a private one, which is seeded from the state of torch's without a draw.
    """
    key = derive(digest(torch.get_rng_state().numpy()), *salt)
    private = None if _draws_nothing(loader) else PrivateRandom(key)
    snapshot: Callable[[], Any] = (lambda: copy.deepcopy(loader.state_dict())) if snapshots else (lambda: None)
    liveness.watch(iterator)
    for number in itertools.count():
        began = time.thread_time()
        try:
            with private if private is not None and number else nullcontext():
                item = Item(next(iterator), key_at(key, number), snapshot())
        except StopIteration:
            return
        except Exception:
            # Torch's error holds its iterator in a cycle, and so the workers, until a collection that takes seconds.
            if type(loader) is data.DataLoader and not loader.persistent_workers and liveness.is_watched(iterator):
                liveness.shut_down(iterator)
            raise
        if backoff is not None:
            backoff.load_cpu = time.thread_time() - began
        yield item
        del item
