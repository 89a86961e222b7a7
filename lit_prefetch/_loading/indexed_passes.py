"""Passes over a dataset with an index, in a sampler's order."""

import itertools
from collections.abc import Generator, Iterator, Sized
from typing import Any

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.settings import Settings
from lit_prefetch._loading.source import Cursor, Gather, Item, PassRequest
from lit_prefetch._workers.engine import Engine
from lit_prefetch._workers.fetch import BatchTask
from lit_prefetch.samplers import Mixture
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order, plan_epoch


class IndexedPasses:
    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        self._settings, self._coordinates = settings, coordinates
        self._memo: dict[Any, Any] = {}
        self._planned: tuple[object, Order, EpochSpec] | None = None

    def _plan(self, cursor: Cursor) -> tuple[Order, EpochSpec]:
        if not self._settings.order.is_pure() or isinstance(self._settings.dataset, Sized):
            size = len(self._settings.dataset) if isinstance(self._settings.dataset, Sized) else None
        else:
            raise TypeError(f"{type(self._settings.dataset).__name__} has no __len__; add one, or pass a torch sampler")
        batch = self._settings.batch_size or 1
        spec = EpochSpec(
            self._settings.dataset,
            self._coordinates.seed_of(cursor),
            cursor.epoch,
            batch,
            *self._coordinates.ranks,
            self._settings.drop_last,
            self._memo,
        )
        key = (
            id(self._settings.dataset),
            size,
            spec.seed,
            spec.epoch,
            batch,
            spec.rank,
            spec.world_size,
            spec.drop_last,
        )
        planned = self._planned
        # A user's sampler is drawn in full, which is too slow to do again for each len().
        if planned is None or planned[0] != key or self._settings.order.is_pure() or planned[1].steps is None:
            planned = self._planned = (key, *plan_epoch(self._settings.order, spec))
        return planned[1:]

    def steps(self, epoch: int) -> int | None:
        return self._plan(Cursor(epoch))[0].steps

    def step_at(self, cursor: Cursor) -> int | None:
        return None if cursor.position is None else self._plan(cursor)[0].step_at(cursor.position)

    def describe(self, cursor: Cursor) -> tuple[str, int]:
        ranks, name = self._plan(cursor)[1].world_size, repr(self._settings.order)
        if ranks < self._coordinates.world_size and not self._settings.order.is_pure():
            name += f" on {self._coordinates.world_size} ranks"  # It shards by itself, so a position is one rank's.
        return name, ranks

    def order_mark(self, cursor: Cursor) -> int | None:
        if self._settings.order.is_pure():
            return None
        order, spec = self._plan(cursor)
        if spec.world_size < self._coordinates.world_size or isinstance(self._settings.order, Mixture):
            return None  # These orders may differ by rank.
        indices = (index for span in order.walk() for index in span.take(span.start, span.stop).tolist())
        return derive(*map(str, itertools.islice(indices, 16)))

    def items(self, engine: Engine, request: PassRequest) -> Generator[Item | None, None, None]:
        cursor = request.cursor
        order, spec = self._plan(cursor)
        spans: Iterator[GlobalBatch] = itertools.islice(order.walk(cursor.step, cursor.position), request.limit)
        if request.gather and spec.world_size > 1 and not self._settings.order.is_pure():
            spans = self._agreed(spans, request.gather)
        # Where a user's sampler does the sharding, every rank counts positions from 0.
        own_shard = spec.world_size < self._coordinates.world_size and not self._settings.order.is_pure()
        key = derive(
            spec.seed, "sample", cursor.epoch, request.training, self._coordinates.rank if own_shard else "all"
        )
        allowed = self._settings.max_bad_samples if request.training else 0
        advice = "fix it or set max_bad_samples" if request.training else "evaluation samples are never replaced"
        for_tasks, for_items = itertools.tee((span, span.share(spec.rank, spec.world_size)) for span in spans)
        results = engine.run(
            BatchTask(draw, key, cursor.epoch, allowed, advice, request.converts) for _, draw in for_tasks
        )
        try:
            yield None
            for step, (fetched, (span, draw)) in enumerate(zip(results, for_items, strict=False), cursor.step + 1):
                after = cursor._replace(step=step, position=span.after)
                seed = derive(key, "device", draw.position)
                yield Item(fetched.data, seed, after, len(draw.indices), fetched.indices, draw.padding, fetched.bad)
        finally:
            close(results)

    def _agreed(self, spans: Iterator[GlobalBatch], gather: Gather) -> Iterator[GlobalBatch]:
        first = list(itertools.islice(spans, 4))
        if len(set(gather(derive(*(str(span.take(span.start, span.stop).tolist()) for span in first))))) > 1:
            raise ValueError(
                f"{self._settings.order!r} gives each rank another order, so it cannot be sharded. Let it draw from "
                "torch, numpy or random, or from one seed; if it shards by itself, give it a `num_replicas`."
            )
        return itertools.chain(first, spans)
