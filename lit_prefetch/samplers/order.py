"""The global order of an epoch, and the one place where it is cut into ranks' batches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.keys import Indices, derive, digest

# The dataset indices at positions start to stop.
Take = Callable[[int, int], Indices]


@dataclass(frozen=True)
class EpochSpec:
    """All that an order may depend on."""

    dataset: Any
    seed: int
    epoch: int
    batch_size: int
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def key(self, *parts: int | str) -> int:
        return derive(self.seed, "order", *parts)


class RankBatch(NamedTuple):
    """One rank's batch: what to load, and the global position that seeds its first sample."""

    indices: list[Any]
    position: int
    padding: int = 0
    source: str | None = None
    size: Size | None = None


class GlobalBatch(NamedTuple):
    """One step of all ranks together: positions ``start`` to ``stop`` of ``take``."""

    take: Take
    start: int
    stop: int
    source: str | None = None
    size: Size | None = None
    # Where the ranks' batches begin and end, if the step is not to be cut evenly.
    cuts: tuple[int, ...] | None = None
    # Added to positions where they would otherwise repeat within an epoch, and so repeat their augmentation.
    offset: int = 0
    # The position to go on from, if the order can do so at any batch size and world size.
    after: int | None = None

    def share(self, rank: int, world_size: int) -> RankBatch:
        """Return one rank's part of the step. A rank that gets no sample repeats another's batch, as ``padding``."""
        ranks = min(world_size, self.stop - self.start) if self.cuts is None else len(self.cuts) - 1
        owner = rank % ranks
        if self.cuts is None:
            each, extra = divmod(self.stop - self.start, ranks)
            low = self.start + owner * each + min(owner, extra)
            high = low + each + 1 if owner < extra else low + each
        else:
            low, high = self.cuts[owner : owner + 2]
        padding = high - low if rank >= ranks else 0
        return RankBatch(self.take(low, high).tolist(), low + self.offset, padding, self.source, self.size)

    def is_uneven(self, world_size: int) -> bool:
        """Whether the ranks' shares differ in size."""
        if self.cuts is not None:
            return len({high - low for low, high in itertools.pairwise(self.cuts)}) > 1
        samples = self.stop - self.start
        return samples > world_size and samples % world_size > 0


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    full, rest = divmod(samples, batch_size)
    return full + 1 if rest and not drop_last else full


class Order(ABC):
    """The steps of one epoch. ``steps`` is ``None`` where the end is unknown or there is none."""

    steps: int | None

    @abstractmethod
    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        """Yield the global batches from ``step`` on. If the order can go on from ``position``, it does that instead."""

    def step_at(self, position: int) -> int | None:
        """Return the step to resume at, so that the steps left cover the samples from ``position`` on.

        Return ``None`` if the order cannot go on from a position.
        """
        return None


class Stepped(Order):
    """An order whose batches are made whole, and so depend on the global batch size."""

    def __init__(self, steps: int | None, batch_at: Callable[[int], GlobalBatch | None]) -> None:
        self.steps = steps
        self.batch_at = batch_at

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        for number in itertools.count(step) if self.steps is None else range(step, self.steps):
            batch = self.batch_at(number)
            if batch is None:
                return
            yield batch


class WholeBatches(Order):
    """Batches that the ranks take in turn. A position counts batches, so it holds for any number of ranks.

    ``step_of(first, stop)`` makes one step of the batches with these numbers.
    """

    def __init__(self, spec: EpochSpec, count: int, step_of: Callable[[int, int], GlobalBatch]) -> None:
        self._spec = spec
        self._count = count
        self._step_of = step_of
        self.steps = self._steps_from(0)

    def _steps_from(self, position: int) -> int:
        return count_batches(max(0, self._count - position), self._spec.world_size, self._spec.drop_last)

    def step_at(self, position: int) -> int:
        return self._steps_from(0) - self._steps_from(position)

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        world_size = self._spec.world_size
        origin = step * world_size if position is None else position
        for first in range(origin, origin + world_size * self._steps_from(origin), world_size):
            stop = min(first + world_size, self._count)
            yield self._step_of(first, stop)._replace(after=stop)


class Flat(Order):
    """A sequence of samples that any batch size and world size can cut up."""

    def __init__(self, spec: EpochSpec, size: int | None, take: Take) -> None:
        self.size = size
        self.take = take
        self._spec = spec
        self.steps = self._steps_from(0)

    def _steps_from(self, position: int) -> int | None:
        if self.size is None:
            return None
        return count_batches(max(0, self.size - position), self._spec.global_batch, self._spec.drop_last)

    def step_at(self, position: int) -> int:
        if self.steps is None:
            return position // self._spec.global_batch
        return self.steps - (self._steps_from(position) or 0)

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        origin, first = (0, step) if position is None else (position, 0)
        steps = self._steps_from(origin)
        start = self._edge(origin, first)
        for number in itertools.count(first) if steps is None else range(first, steps):
            stop = self._edge(origin, number + 1)
            yield GlobalBatch(self.take, start, stop, after=stop)
            start = stop

    def _edge(self, origin: int, number: int) -> int:
        spec = self._spec
        edge = origin + number * spec.global_batch
        if self.size is None:
            return edge
        rest = self.size - edge
        if number and 0 < rest < spec.world_size and spec.batch_size > 1 and not spec.drop_last:
            # Too few are left for every rank to get one: the last two steps share them evenly.
            return self.size - (spec.global_batch + rest) // 2
        return min(edge, self.size)


class PaddedForRanks(Flat):
    """Divides a flat order as ``DistributedSampler`` does: in turns, and the first samples fill the last turn."""

    def __init__(self, spec: EpochSpec, size: int, take: Take) -> None:
        padded_size = count_batches(size, spec.world_size, drop_last=False) * spec.world_size
        super().__init__(spec, padded_size, chain(size, lambda _: take))

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        world_size = self._spec.world_size
        for batch in super().walk(step, position):
            # Only a resume on another number of ranks leaves a step that they do not divide.
            turns = count_batches(batch.stop - batch.start, world_size, drop_last=False)
            indices = self.take(batch.start, batch.start + turns * world_size)
            by_rank = indices.reshape(turns, world_size).T.ravel()
            yield GlobalBatch(table(by_rank), 0, len(by_rank), offset=batch.start, after=batch.after)


def chain(size: int, one_pass: Callable[[int], Take], first: int = 0) -> Take:
    """Join passes of ``size`` positions each, end to end. Position 0 of the result is ``first`` of the whole."""
    cached = lru_cache(maxsize=2)(one_pass)

    def take(start: int, stop: int) -> Indices:
        start += first
        stop += first
        parts = []
        while start < stop:
            number, low = divmod(start, size)
            high = min(size, low + stop - start)
            parts.append(cached(number)(low, high))
            start += high - low
        return np.concatenate(parts)

    return take


def table(indices: Indices) -> Take:
    return lambda start, stop: indices[start:stop]


class Sampler:
    """The global order of an epoch, as a pure function. A subclass defines ``indices``.

    The loader cuts that order into ranks' batches, may ask for it early, and resumes it on any number of ranks.
    A checkpoint knows a sampler by its class and its attributes without an underscore.
    """

    def indices(self, dataset: Indexed, seed: int, epoch: int) -> ArrayLike:
        """The dataset indices of an epoch over all ranks. They may depend on the arguments and on ``self`` alone."""
        raise NotImplementedError(f"{type(self).__name__} must define indices(dataset, seed, epoch)")

    # The rest is for the loader. The names are long, so that no subclass's own helper has one of them.

    def _plan_order(self, spec: EpochSpec) -> Order:
        indices = np.array(self.indices(spec.dataset, spec.seed, spec.epoch))
        if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
            raise TypeError(f"{type(self).__name__}.indices must return a flat list of whole numbers")
        return Flat(spec, len(indices), table(indices))

    def _count_steps(self, spec: EpochSpec) -> int | None:
        """The steps of an epoch, if they are known without making its order."""
        return None

    def _order_inputs(self, dataset: Any) -> list[object]:
        """The values that the order is known to depend on."""
        return list(vars(self).values())

    def _draws_lazily(self) -> bool:
        """Whether a user's code is still being drawn from while the order is walked."""
        return False

    def _prepare_order(self, spec: EpochSpec) -> None:
        """Called first, with the true rank and world size."""

    def _is_divided_among_ranks(self, world_size: int) -> bool:
        """Whether ranks divide the order among them. If not, each takes it whole."""
        return True

    def _is_pure_function(self) -> bool:
        """Whether an order may be made early, on any thread, and comes out the same on every rank."""
        return True

    def _sharding_spec(self, spec: EpochSpec) -> EpochSpec:
        """Return the spec to plan with. It is that of a single rank if the ranks do not divide the order."""
        self._prepare_order(spec)
        return spec if self._is_divided_among_ranks(spec.world_size) else replace(spec, rank=0, world_size=1)

    def _plan_epoch(self, spec: EpochSpec) -> tuple[Order, EpochSpec]:
        """Return the order of an epoch, and the spec by which ranks take their shares of it."""
        spec = self._sharding_spec(spec)
        return self._plan_order(spec), spec

    def __repr__(self) -> str:
        # Checkpoints store this to tell whether the sampler has changed.
        def show(value: object) -> str:
            return f"<{digest(np.ascontiguousarray(value))}>" if isinstance(value, np.ndarray) else repr(value)

        options = (f"{name}={show(value)}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(options)})"
