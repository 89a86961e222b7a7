"""Passes over a dataset with an index, in a sampler's order."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._core.traits import BUILT_IN, has_trait
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.settings import Settings
from lit_prefetch._loading.source import Cursor, Gather, Item, PassRequest
from lit_prefetch._workers.pool import WorkerPool
from lit_prefetch._workers.tasks import BatchTask, Failure
from lit_prefetch.samplers import Mixture
from lit_prefetch.samplers.foreign import Foreign
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order
from lit_prefetch.samplers.planner import Planner


def _mark(spans: Iterable[GlobalBatch]) -> int:
    indices = (index for span in spans for index in span.take(span.start, span.stop).tolist())
    return derive(*map(str, itertools.islice(indices, 16)))


class _Plan(NamedTuple):
    # The epoch, sizes and ranks; and the sampler's inputs, which are slower to compare.
    key: object
    inputs: object
    order: Order
    spec: EpochSpec


class IndexedPasses:
    """An epoch's order is made when its pass opens. One made earlier is used only if it is provably the same."""

    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        self._settings, self._coordinates = settings, coordinates
        self._plans: list[_Plan] = []
        self._running: list[_Plan] = []
        self._marks: dict[object, int] = {}

    def _spec(self, cursor: Cursor) -> tuple[EpochSpec, object]:
        settings, dataset = self._settings, self._settings.dataset
        if Planner(settings.order).is_pure() and not isinstance(dataset, Sized):
            raise TypeError(f"{type(dataset).__name__} has no __len__; add one, or pass a torch sampler")
        values = (self._coordinates.seed_of(cursor), cursor.epoch, settings.batch_size or 1, *self._coordinates.ranks)
        key = (id(dataset), isinstance(dataset, Sized) and len(dataset), values, settings.drop_last)
        return EpochSpec(dataset, *values, settings.drop_last), key

    def _plan(self, cursor: Cursor, opening: bool = False) -> _Plan:
        (spec, key), sampler = self._spec(cursor), self._settings.order
        if (
            not opening
            and not Planner(sampler).is_lazy()
            and (running := next((plan for plan in self._running if plan.key == key), None)) is not None
        ):
            return running
        Planner(sampler).prepare(spec)
        inputs = Planner(sampler).cache_key(spec.dataset) if Planner(sampler).is_pure() else None
        plan = next((plan for plan in reversed(self._plans) if plan[:2] == (key, inputs)), None)
        if plan is None or Planner(sampler).is_lazy() or (opening and not has_trait(sampler, BUILT_IN)):
            plan = _Plan(key, inputs, *Planner(sampler).plan_epoch(spec))
            self._plans = [*(old for old in self._plans[-1:] if old.spec.dataset is spec.dataset), plan]
        return plan

    def steps(self, epoch: int) -> int | None:
        (spec, key), sampler = self._spec(Cursor(epoch)), self._settings.order
        spec = Planner(sampler).sharding_spec(spec)
        if isinstance(sampler, Foreign) and Planner(sampler).is_lazy():
            return None
        steps = None if any(plan.key == key for plan in self._running) else Planner(sampler).count_steps(spec)
        return self._plan(Cursor(epoch)).order.steps if steps is None else steps

    def step_at(self, cursor: Cursor) -> int | None:
        return None if cursor.position is None else self._plan(cursor).order.step_at(cursor.position)

    def indices(self, cursor: Cursor) -> Iterator[list[Any]]:
        _, _, order, spec = self._plan(cursor)
        if order.steps is None:
            raise TypeError("this order has no length")
        return (span.share(spec.rank, spec.world_size).indices for span in order.walk())

    def describe(self, cursor: Cursor) -> tuple[str, int]:
        sampler, world_size = self._settings.order, self._coordinates.world_size
        ranks = Planner(sampler).sharding_spec(self._spec(cursor)[0]).world_size
        # Where it shards by itself, a position is one rank's.
        return repr(sampler) + f" on {world_size} ranks" * (
            ranks < world_size and not Planner(sampler).is_pure()
        ), ranks

    def order_mark(self, cursor: Cursor) -> int | None:
        sampler = self._settings.order
        if Planner(sampler).is_pure() or isinstance(sampler, Mixture) or not cursor.step:
            return None
        spec, key = self._spec(cursor)
        if Planner(sampler).sharding_spec(spec).world_size < self._coordinates.world_size:
            return None  # These orders may differ by rank.
        return self._marks[key] if key in self._marks else _mark(itertools.islice(self._plan(cursor).order.walk(), 16))

    def items(self, engine: WorkerPool, request: PassRequest) -> Generator[Item | None, None, None]:
        cursor, settings, (rank, world_size) = request.cursor, self._settings, self._coordinates.ranks
        plan, pure = self._plan(cursor, opening=True), Planner(settings.order).is_pure()
        spec, walk = plan.spec, plan.order.walk(cursor.step, cursor.position)
        if not pure and not cursor.step:  # A sampler without a length cannot be walked a second time.
            first = list(itertools.islice(walk, 16))
            self._marks, walk = {plan.key: _mark(first)}, itertools.chain(first, walk)
        spans: Iterator[GlobalBatch] = itertools.islice(walk, request.limit)
        if request.gather and spec.world_size > 1 and not pure:
            spans = self._agreed(spans, request.gather)
        # Where a user's sampler does the sharding, every rank counts positions from 0.
        own_shard = spec.world_size < world_size and not pure
        key = derive(spec.seed, "sample", cursor.epoch, request.training, rank if own_shard else "all")
        allowed = settings.max_bad_samples if request.training else 0
        advice = "fix it or set max_bad_samples" if request.training else "evaluation samples are never replaced"
        for_tasks, for_items = itertools.tee((span, span.share(spec.rank, spec.world_size)) for span in spans)
        tasks = (BatchTask(own, key, cursor.epoch, bool(allowed), advice, request.expands) for _, own in for_tasks)
        results = engine.run(tasks, derive(key, "workers", rank))
        self._running.append(plan)
        try:
            yield None
            for step, (loaded, (span, own)) in enumerate(zip(results, for_items, strict=False), cursor.step + 1):
                if isinstance(loaded, Failure):
                    yield Item(None, error=loaded.error)
                    continue
                after, seed = cursor._replace(step=step, position=span.after), derive(key, "device", own.position)
                yield Item(
                    loaded.data,
                    seed,
                    after,
                    len(own.indices),
                    loaded.indices,
                    own.padding,
                    loaded.replaced,
                    retried_reads=loaded.retried_reads,
                    used_copied_generator=loaded.used_copied_generator,
                )
        finally:
            self._running = [other for other in self._running if other is not plan]
            close(results)

    def _agreed(self, spans: Iterator[GlobalBatch], gather: Gather) -> Iterator[GlobalBatch]:
        first = list(itertools.islice(spans, 4))
        if len(set(gather(derive(*(str(span.take(span.start, span.stop).tolist()) for span in first))))) > 1:
            raise ValueError(
                f"{self._settings.order!r} gives each rank another order, so it cannot be sharded. Let it draw from "
                "torch, numpy or random, or from one seed; if it shards by itself, give it a `num_replicas`."
            )
        return itertools.chain(first, spans)
