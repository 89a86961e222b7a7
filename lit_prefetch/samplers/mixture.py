"""``Mixture``: each batch whole from one of several sources."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import Indices, derive, uniform
from lit_prefetch.samplers.basic import Shuffle
from lit_prefetch.samplers.order import EpochSpec, Flat, GlobalBatch, Order, Sampler, chain, count_batches
from lit_prefetch.samplers.user_sampler import AnySampler, as_sampler
from lit_prefetch.samplers.weighted import checked_weights, pick


class Blend(NamedTuple):
    """The arguments of a ``Mixture`` that decide which source a step takes."""

    weights: dict[str, float]
    keep_order: bool
    steps_per_epoch: int | None


class Phase(NamedTuple):
    blend: Blend
    # The epoch and the step before which it ended. It began where the phase before it ended.
    end: tuple[int, int]


class Phases(NamedTuple):
    ended: tuple[Phase, ...] = ()
    # That of the latest batch.
    current: Blend | None = None

    def going_on(self, blend: Blend, epoch: int, step: int) -> "Phases":
        """Return the phases of a run that goes on from a point with ``blend``."""
        point = (epoch, step)
        ended = [Phase(phase.blend, min(phase.end, point)) for phase in self.ended]
        if self.current is not None and self.current != blend:
            ended.append(Phase(self.current, point))
        return Phases(tuple(ended), blend)


class PhaseLog:
    """It outlives a loader that the trainer reloads."""

    def __init__(self) -> None:
        self.phases = Phases()


_CHUNK = 1 << 16
# An epoch and a step.
_Point = tuple[int, int]


class Mixture(Sampler):
    """Picks a source by weight for each step. The data is a dict of datasets with the same names.

    Each source runs on from epoch to epoch, and is reshuffled when it runs out. It also does if the weights change.

    To change the weights, resume with others, or set ``data.sampler`` and use ``reload_dataloaders_every_n_epochs``.

    Args:
        weights: Each source's share of the steps, by name. They need not sum to 1.
        samplers: A sampler for any of the sources. The default is ``Shuffle``.
        keep_order: Whether all ranks use the same source at a step. If not, each picks its own.
        steps_per_epoch: The default is enough steps for as many samples as the sources hold.
    """

    def __init__(
        self,
        weights: Mapping[str, float],
        *,
        samplers: Mapping[str, AnySampler] | None = None,
        keep_order: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"Mixture takes a dict of source names and weights, not {weights!r}")
        names = sorted(weights)
        values = checked_weights([weights[name] for name in names])
        self.weights = dict(zip(names, (values / values.sum()).tolist(), strict=True))
        samplers = samplers or {}
        if unknown := sorted(set(samplers) - set(names)):
            raise ValueError(f"samplers names {unknown}, which have no weight; the sources are {names}")
        self.samplers = {name: as_sampler(samplers.get(name, Shuffle())) for name in names}
        self.keep_order = keep_order
        self.steps_per_epoch = None if steps_per_epoch is None else check_int("steps_per_epoch", steps_per_epoch)

    def _order_inputs(self, dataset: Any) -> list[object]:
        values = super()._order_inputs(dataset)
        for name, sampler in self.samplers.items():
            values += [len(dataset[name]), *sampler._order_inputs(dataset[name])]
        return values

    def _draws_lazily(self) -> bool:
        return not self._is_pure_function()  # A source's sampler is drawn whenever that source runs out.

    def _is_pure_function(self) -> bool:
        return all(sampler._is_pure_function() for sampler in self.samplers.values())

    def _prepare_order(self, spec: EpochSpec) -> None:
        if not isinstance(spec.dataset, Mapping) or set(spec.dataset) != set(self.weights):
            found = sorted(spec.dataset) if isinstance(spec.dataset, Mapping) else type(spec.dataset).__name__
            raise ValueError(f"Mixture needs a dict of the sources {list(self.weights)}, but got {found}")
        for name, weight in self.weights.items():
            if not hasattr(spec.dataset[name], "__getitem__") or not hasattr(spec.dataset[name], "__len__"):
                raise TypeError(f"Mixture needs datasets with an index and a length; {name!r} is not one")
            if weight and not len(spec.dataset[name]):
                raise ValueError(f"source {name!r} is empty; remove it or set its weight to 0")
            self.samplers[name]._prepare_order(self._spec_of(name, spec))

    def _spec_of(self, name: str, spec: EpochSpec) -> EpochSpec:
        return replace(spec, dataset=spec.dataset[name], seed=derive(spec.seed, "source", name), epoch=0)

    def _plan_order(self, spec: EpochSpec) -> Order:
        used = [name for name, weight in self.weights.items() if weight]
        sources = {name: self._source(name, self._spec_of(name, spec)) for name in used}
        return MixedOrder(spec, blend_of(self), sources)

    def _source(self, name: str, spec: EpochSpec) -> Callable[[int], GlobalBatch]:
        """Return the function that gives the source's global batch for the nth time that it is picked."""

        @lru_cache(maxsize=2)
        def order_of(number: int) -> Any:
            order, cut_by = self.samplers[name]._plan_epoch(replace(spec, epoch=number))
            if cut_by.world_size != spec.world_size:
                raise ValueError(f"the sampler of source {name!r} must not shard or replicate by itself")
            return order

        first = order_of(0)
        batch = spec.global_batch
        if isinstance(first, Flat):
            take = first.take if first.size is None else chain(first.size, lambda n: order_of(n).take)
            return lambda count: GlobalBatch(take, count * batch, (count + 1) * batch)
        if not first.steps:
            raise ValueError(f"the sampler of source {name!r} needs a length of at least one batch")

        def batch_at(count: int) -> GlobalBatch:
            order = order_of(count // first.steps)
            return next(order.walk(count % first.steps % order.steps))  # type: ignore[no-any-return]

        return batch_at


def blend_of(mixture: Mixture) -> Blend:
    return Blend(dict(mixture.weights), mixture.keep_order, mixture.steps_per_epoch)


class _Picks:
    """Which source each step takes, under one blend."""

    def __init__(self, spec: EpochSpec, blend: Blend) -> None:
        self._names = [name for name, weight in blend.weights.items() if weight]
        self._cumulative = np.cumsum([blend.weights[name] for name in self._names])
        self._key = spec.key("sources", "all" if blend.keep_order else spec.rank)
        samples = sum(len(spec.dataset[name]) for name in self._names if name in spec.dataset)
        self.steps = blend.steps_per_epoch or count_batches(samples, spec.global_batch, drop_last=False)

    def _chunks(self, start: _Point, stop: _Point) -> Iterator[Indices]:
        first, last = (epoch * self.steps + min(step, self.steps) for epoch, step in (start, stop))
        for low in range(first, last, _CHUNK):
            yield pick(self._cumulative, uniform(self._key, low, min(last, low + _CHUNK)))

    def count(self, start: _Point, stop: _Point) -> Counter[str]:
        counts = np.zeros(len(self._names), np.int64)
        for picks in self._chunks(start, stop):
            counts += np.bincount(picks, minlength=len(counts))
        return Counter(dict(zip(self._names, counts.tolist(), strict=True)))

    def between(self, start: _Point, stop: _Point) -> Iterator[str]:
        return (self._names[source] for picks in self._chunks(start, stop) for source in picks.tolist())


class MixedOrder(Order):
    def __init__(
        self,
        spec: EpochSpec,
        blend: Blend,
        sources: dict[str, Callable[[int], GlobalBatch]],
        earlier: tuple[Phase, ...] = (),
    ) -> None:
        self.blend = blend
        self._spec = spec
        self._sources = sources
        self._earlier = earlier
        self._picks = _Picks(spec, blend)
        self.steps = self._picks.steps

    def after(self, earlier: tuple[Phase, ...]) -> "MixedOrder":
        return MixedOrder(self._spec, self.blend, self._sources, earlier)

    def walk(self, step: int = 0, position: int | None = None) -> Iterator[GlobalBatch]:
        # How far each source has run follows from the picks so far, so no state holds it.
        here = (self._spec.epoch, step)
        counts: Counter[str] = Counter()
        start = (0, 0)
        for phase in (*self._earlier, Phase(self.blend, here)):
            counts += _Picks(self._spec, phase.blend).count(start, phase.end)
            start = phase.end
        for name in self._picks.between(here, (self._spec.epoch + 1, 0)):
            count = counts[name]
            counts[name] += 1
            yield self._sources[name](count)._replace(source=name, offset=derive(name, count), after=None)
