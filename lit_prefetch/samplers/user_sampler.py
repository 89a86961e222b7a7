"""A user's torch sampler or batch sampler, as a global order."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from lit_prefetch._adapters import libraries
from lit_prefetch._rng.torch_modes import seeded
from lit_prefetch._utils.errors import check_int, warn
from lit_prefetch._utils.keys import derive
from lit_prefetch.samplers.order import EpochSpec, Flat, GlobalBatch, Order, Sampler, WholeBatches, count_batches, table

# How many entries of a sampler without a length are drawn at a time.
_CHUNK = 1 << 14
_PLAIN_SAMPLERS = (RandomSampler, SequentialSampler, WeightedRandomSampler, SubsetRandomSampler, range)

# With these classes named, LightningCLI can override one argument of a sampler.
AnySampler = Sampler | data.Sampler | Any  # type: ignore[type-arg]


def as_sampler(sampler: object, *, batches: bool | None = None) -> Sampler:
    libraries.refuse_unapplied_override("sampler", sampler)
    if isinstance(sampler, type) and issubclass(sampler, Sampler):
        sampler = sampler()
    if isinstance(sampler, Sampler):
        return sampler
    if isinstance(sampler, str) or not (callable(sampler) or hasattr(sampler, "__iter__")):
        raise TypeError(f"sampler must be a sampler, or a function that makes one, not {sampler!r}")
    return UserSampler(sampler, batches)


def _call(factory: Callable[..., object], spec: EpochSpec) -> Any:
    """Give a factory the dataset, and whichever other values it asks for by name."""
    known = {"dataset": spec.dataset, "data_source": spec.dataset, "batch_size": spec.batch_size}
    known |= {"rank": spec.rank, "world_size": spec.world_size, "num_replicas": spec.world_size}
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    free = [p for p in inspect.signature(factory).parameters.values() if p.name not in bound]
    named = {p.name: known[p.name] for p in free if p.name in known}
    if free:
        parameter = free[0]
        required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if required and not named.keys() & {"dataset", "data_source", parameter.name}:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                return factory(spec.dataset, **named)
            named[parameter.name] = spec.dataset
    return factory(**named)


def _layers(sampler: object) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    for _ in range(8):
        yield sampler
        if (sampler := getattr(sampler, "sampler", None)) is None:
            return


def _array(entries: list[Any]) -> Any:
    entries = [
        entry.item() if isinstance(entry, torch.Tensor | np.generic) and not entry.ndim else entry for entry in entries
    ]
    numbers = all(type(entry) is int for entry in entries)
    return np.fromiter(entries, np.int64 if numbers else object, len(entries))


class EpochWatch:
    """Takes the place of a sampler's ``set_epoch``, so that a loader learns of an epoch that was chosen there."""

    def __init__(self, sampler: object) -> None:
        self._sampler = sampler
        self._own = vars(sampler).get("set_epoch")
        before = getattr(sampler, "epoch", None)
        self.chosen = before if type(before) is int and before > 0 else None

    @property
    def real(self) -> Callable[[int], object] | None:
        method = getattr(type(self._sampler), "set_epoch", None)
        return self._own or (None if method is None else functools.partial(method, self._sampler))

    def __call__(self, epoch: int) -> None:
        self.chosen = check_int("epoch", epoch, 0)
        if (real := self.real) is not None:
            real(epoch)

    def forget(self) -> None:
        self.chosen = None


def _set_epoch_of(layer: object) -> Callable[[int], object] | None:
    method = getattr(layer, "set_epoch", None)
    if isinstance(method, EpochWatch):
        return method.real
    return method if callable(method) else None


class UserSampler(Sampler):
    """Draws a user's sampler with torch, numpy and ``random`` seeded, so that every rank gets one order."""

    def __init__(self, source: object, batches: bool | None) -> None:
        is_factory = isinstance(source, type) or not hasattr(source, "__iter__")
        self._factory: Any = source if is_factory else None
        self._sampler: Any = None if is_factory else source
        self._batches = batches
        self._made_for: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return type(self._sampler).__name__

    def watch_epochs(self) -> list[EpochWatch]:
        """Watch the ``set_epoch`` of the sampler and of those that it wraps. Return the watches."""
        watches = []
        for layer in _layers(self._sampler):
            if hasattr(layer, "__dict__"):
                if not isinstance(vars(layer).get("set_epoch"), EpochWatch):
                    vars(layer)["set_epoch"] = EpochWatch(layer)
                watches.append(vars(layer)["set_epoch"])
        return watches

    def _draws_lazily(self) -> bool:
        return not isinstance(self._sampler, Sized | Sampler)

    def _yields_batches(self, head: list[Any]) -> bool:
        """If the user did not say, the first entry of ``head`` decides it, once."""
        if self._batches is None and head:
            self._batches = self._is_a_batch(head[0])
        return bool(self._batches)

    def _is_a_batch(self, entry: object) -> bool:
        if not isinstance(entry, tuple):
            return isinstance(entry, list | range) or getattr(entry, "ndim", 0) > 0
        if isinstance(self._sampler, BatchSampler) or hasattr(self._sampler, "batch_size"):
            return True
        if all(isinstance(number, int) for number in entry):
            warn(
                f"{self!r} yields tuples, and each is taken for one sample's key, as in DataLoader. If they are "
                "batches, pass it as batch_sampler=."
            )
        return False

    def _count_steps(self, spec: EpochSpec) -> int | None:
        """Count by the sampler's ``len``, as DataLoader does. Drawing its order could advance its own generator."""
        if not isinstance(self._sampler, Sized):
            return None
        if self._batches is None and type(self._sampler) not in _PLAIN_SAMPLERS:
            try:
                clone: Any = copy.deepcopy(self._sampler, {id(spec.dataset): spec.dataset})
            except Exception:
                clone = self._sampler
            with seeded(spec.key(spec.epoch)):
                self._yields_batches(list(itertools.islice(clone, 1)))
        for layer in _layers(self._sampler):
            if (set_epoch := _set_epoch_of(layer)) is not None:
                set_epoch(spec.epoch)
        with seeded(spec.key(spec.epoch)):
            entries = len(self._sampler)
        return count_batches(entries, spec.world_size if self._batches else spec.global_batch, spec.drop_last)

    def _is_pure_function(self) -> bool:
        return False

    def _prepare_order(self, spec: EpochSpec) -> None:
        wanted = (id(spec.dataset), spec.batch_size, spec.rank, spec.world_size, spec.seed)
        if self._factory is not None and wanted != self._made_for:
            with seeded(derive(spec.seed, "factory")):
                self._sampler = _call(self._factory, spec)
                self._made_for = wanted

    def _is_divided_among_ranks(self, world_size: int) -> bool:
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
        """Bring the sampler to an epoch.

        A generator that ran on from epoch to epoch could not be resumed, so a seeded copy stands in for it.
        """
        with ExitStack() as stack:
            for layer in _layers(self._sampler):
                set_epoch = _set_epoch_of(layer)
                own = getattr(layer, "generator", None)
                if set_epoch is not None:
                    set_epoch(epoch)
                elif isinstance(own, torch.Generator):
                    stack.callback(setattr, layer, "generator", own)
                    layer.generator = torch.Generator(own.device).set_state(own.get_state())
                    if epoch:
                        layer.generator.manual_seed(derive(own.initial_seed(), epoch))
            yield

    def _plan_order(self, spec: EpochSpec) -> Order:
        if isinstance(self._sampler, Sampler):
            return self._sampler._plan_order(spec)
        key = spec.key(spec.epoch)
        sized = isinstance(self._sampler, Sized)
        with seeded(key), self._at_epoch(spec.epoch):
            rest = iter(self._sampler)
            head = list(rest if sized else itertools.islice(rest, _CHUNK))
        batches = self._yields_batches(head)
        if sized and not batches:
            return Flat(spec, len(head), table(_array(head)))

        def entries() -> Iterator[Any]:
            yield from head
            for number in itertools.count():
                with seeded(derive(key, number)):
                    chunk = list(itertools.islice(rest, _CHUNK))
                if not chunk:
                    return
                yield from chunk

        return _order_of_batches(spec, head) if sized else _Lazy(spec, entries(), batches)


def _order_of_batches(spec: EpochSpec, batches: list[Any]) -> Order:
    starts = [0, *itertools.accumulate(map(len, batches))]
    return WholeBatches(spec, len(batches), lambda first, stop: _whole_batches(batches[first:stop], starts[first]))


def _whole_batches(batches: list[Any], position: int) -> GlobalBatch:
    cuts = (0, *itertools.accumulate(map(len, batches)))
    indices = _array([index for batch in batches for index in batch])
    return GlobalBatch(table(indices), 0, len(indices), cuts=cuts, offset=position)


class _Lazy(Order):
    """The order of a sampler without a length, which may be endless. It can be walked once."""

    steps = None

    def __init__(self, spec: EpochSpec, entries: Iterator[Any], batches: bool) -> None:
        self._spec = spec
        self._entries = entries
        self._batches = batches

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        return itertools.islice(self._global_batches(), step, None)

    def _global_batches(self) -> Iterator[GlobalBatch]:
        count = self._spec.world_size if self._batches else self._spec.global_batch
        position = 0
        while entries := list(itertools.islice(self._entries, count)):
            if len(entries) < count and self._spec.drop_last:
                return
            if self._batches:
                batch = _whole_batches(entries, position)
            else:
                batch = GlobalBatch(table(_array(entries)), 0, len(entries), offset=position)
            position += batch.stop
            yield batch
