"""A user's torch sampler or batch sampler, as a global order."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lit_prefetch._core.keys import derive
from lit_prefetch._core.private_rng import seeded
from lit_prefetch.samplers.order import Flat, Job, Order, Sampler, Span, table

# How many entries of a sampler without a length are drawn at a time.
_CHUNK = 1 << 14


def as_sampler(sampler: Any, *, batches: bool | None = None) -> Sampler:
    if isinstance(sampler, type) and issubclass(sampler, Sampler):
        sampler = sampler()
    if isinstance(sampler, Sampler):
        return sampler
    if isinstance(sampler, str) or not (callable(sampler) or hasattr(sampler, "__iter__")):
        raise TypeError(f"sampler must be a sampler, or a function that makes one, not {sampler!r}")
    return Foreign(sampler, batches)


def _call(factory: Any, job: Job) -> Any:
    """Give a factory the dataset, and whichever other values it asks for by name."""
    known = {"dataset": job.dataset, "data_source": job.dataset, "batch_size": job.batch_size}
    known |= {"rank": job.rank, "world_size": job.world_size, "num_replicas": job.world_size}
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    free = [p for p in inspect.signature(factory).parameters.values() if p.name not in bound]
    named = {p.name: known[p.name] for p in free if p.name in known}
    for parameter in free[:1]:
        required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if required and not named.keys() & {"dataset", "data_source", parameter.name}:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                return factory(job.dataset, **named)
            named[parameter.name] = job.dataset
    return factory(**named)


def _layers(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    for _ in range(8):
        yield sampler
        if (sampler := getattr(sampler, "sampler", None)) is None:
            return


def _array(entries: list[Any]) -> Any:
    entries = [entry.item() if isinstance(entry, torch.Tensor | np.generic) else entry for entry in entries]
    numbers = all(type(entry) is int for entry in entries)
    return np.fromiter(entries, np.int64 if numbers else object, len(entries))


class Foreign(Sampler):
    """Draws a user's sampler with torch, numpy and ``random`` seeded, so that every rank gets one order."""

    def __init__(self, source: Any, batches: bool | None) -> None:
        is_factory = isinstance(source, type) or not hasattr(source, "__iter__")
        self._factory: Any = source if is_factory else None
        self._sampler: Any = None if is_factory else source
        self._batches = batches
        self._made_for: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return type(self._sampler).__name__

    def _is_pure(self) -> bool:
        return False

    def _prepare(self, job: Job) -> None:
        wanted = (id(job.dataset), job.batch_size, job.rank, job.world_size, job.seed)
        if self._factory is not None and wanted != self._made_for:
            with seeded(derive(job.seed, "factory")):
                self._sampler, self._made_for = _call(self._factory, job), wanted

    def _shards(self, world_size: int) -> bool:
        for layer in _layers(self._sampler):
            for name in ("num_replicas", "world_size", "_world_size"):
                replicas = getattr(layer, name, None)
                if isinstance(replicas, int) and replicas > 1:
                    if world_size not in (1, replicas):
                        raise ValueError(f"{self!r} shards for {replicas} ranks, but there are {world_size}")
                    return False
        return True

    @contextmanager
    def _at_epoch(self, epoch: int) -> Iterator[None]:
        """A generator that ran on from epoch to epoch could not be resumed, so a copy stands in for it."""
        with ExitStack() as stack:
            for layer in _layers(self._sampler):
                if callable(getattr(layer, "set_epoch", None)):
                    layer.set_epoch(epoch)
                elif isinstance(own := getattr(layer, "generator", None), torch.Generator):
                    stack.callback(setattr, layer, "generator", own)
                    layer.generator = torch.Generator(own.device).set_state(own.get_state())
                    if epoch:
                        layer.generator.manual_seed(derive(own.initial_seed(), epoch))
            yield

    def _order(self, job: Job) -> Order:
        if isinstance(self._sampler, Sampler):
            return self._sampler._order(job)
        key = self._key(job, job.epoch)
        sized = isinstance(self._sampler, Sized)
        with seeded(key), self._at_epoch(job.epoch):
            rest = iter(self._sampler)
            head = list(rest if sized else itertools.islice(rest, _CHUNK))
        batches = self._batches
        if batches is None:
            batches = bool(head) and (isinstance(head[0], list | range) or getattr(head[0], "ndim", 0) > 0)
        if sized and not batches:
            return Flat(job, len(head), table(_array(head)))

        def entries() -> Iterator[Any]:
            yield from head
            for number in itertools.count():
                with seeded(derive(key, number)):
                    chunk = list(itertools.islice(rest, _CHUNK))
                if not chunk:
                    return
                yield from chunk

        return _Batches(job, head) if sized else _Lazy(job, entries(), batches)


class _Batches(Order):
    """A batch sampler's batches, dealt out whole. A position counts batches."""

    def __init__(self, job: Job, batches: list[Any]) -> None:
        self._job, self._batches = job, batches
        self._starts = [0, *itertools.accumulate(map(len, batches))]
        self.steps = self._steps_from(0)

    def _steps_from(self, position: int) -> int:
        full, rest = divmod(max(0, len(self._batches) - position), self._job.world_size)
        return full + bool(rest and not self._job.drop_last)

    def step_at(self, position: int) -> int:
        return self._steps_from(0) - self._steps_from(position)

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[Span]:
        world = self._job.world_size
        origin = step * world if position is None else position
        for first in range(origin, origin + world * self._steps_from(origin), world):
            batches = self._batches[first : first + world]
            yield replace(_whole_batches(batches, self._starts[first]), after=first + len(batches))


def _whole_batches(batches: list[Any], position: int) -> Span:
    cuts = (0, *itertools.accumulate(map(len, batches)))
    indices = _array([index for batch in batches for index in batch])
    return Span(table(indices), 0, len(indices), cuts=cuts, offset=position)


class _Lazy(Order):
    """The order of a sampler without a length, which may be endless. It can be walked once."""

    steps = None

    def __init__(self, job: Job, entries: Iterator[Any], batches: bool) -> None:
        self._job, self._entries, self._batches = job, entries, batches

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[Span]:
        return itertools.islice(self._spans(), step, None)

    def _spans(self) -> Iterator[Span]:
        count, position = self._job.world_size if self._batches else self._job.global_batch, 0
        while entries := list(itertools.islice(self._entries, count)):
            if len(entries) < count and self._job.drop_last:
                return
            if self._batches:
                span = _whole_batches(entries, position)
            else:
                span = Span(table(_array(entries)), 0, len(entries), offset=position)
            position += span.stop
            yield span
