"""Passes over an iterable dataset."""

import math
from collections.abc import Iterator
from functools import partial

from lit_prefetch._adapters import libraries
from lit_prefetch._loader import stream_sharding
from lit_prefetch._loader.position import SeedAndRanks
from lit_prefetch._loader.round_robin import RoundRobin
from lit_prefetch._loader.settings import Settings
from lit_prefetch._loader.workers.pool import WorkerPool
from lit_prefetch._loader.workers.stream import StreamTask
from lit_prefetch._prefetch.source import Cursor, Item, PassRequest, is_stateful
from lit_prefetch._rng.generators import Generators, changed
from lit_prefetch._utils.iterators import close, length_of, started
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.object_graph import reachable
from lit_prefetch.samplers.order import count_batches


class IterableStylePasses:
    def __init__(self, settings: Settings, seed_and_ranks: SeedAndRanks) -> None:
        self._settings = settings
        self._seed_and_ranks = seed_and_ranks
        # If the user did not say, the first pass on several ranks finds out.
        self._shard_stream = settings.shard_stream

    def length(self, epoch: int) -> int | None:
        samples = length_of(self._settings.dataset)
        if samples is None or self._seed_and_ranks.world_size > 1:
            return None  # On several ranks, a stream's length may be that of the whole or of a share.
        return count_batches(samples, self._settings.batch_size or 1, self._settings.drop_last)

    def describe_order(self, cursor: Cursor) -> tuple[str, int]:
        return "an iterable dataset", self._seed_and_ranks.world_size

    def open(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item]:
        return started(self._items(pool, request))

    def _items(self, pool: WorkerPool, request: PassRequest) -> Iterator[Item | None]:
        cursor = request.cursor
        # The key is the same on every rank: a stream that shuffles before it is sharded must shuffle alike.
        key = derive(self._seed_and_ranks.seed_of(cursor), "stream", cursor.epoch, request.training)
        stateful = request.training and self._has_usable_state()
        is_first_pass = not cursor.epoch and not cursor.lap
        task = StreamTask(key, cursor.epoch, self._settings.batch_size or 1, stateful, is_first_pass, request.receiver)
        round_robin = RoundRobin(task, max(1, pool.count), pool.has_init, cursor.stream if cursor.step else None)
        pieces = pool.run(round_robin.tasks(), key, stream=True)
        try:
            yield None
            collate = partial(pool.fetcher.collate, pool.fetcher.entries[None], key=key)
            items = self._own_share(round_robin.items(pieces, self._settings.drop_last, collate), request)
            items = self._numbered(items, request, key, cursor.step if round_robin.seeks else 0)
            if request.training and not pool.count and not stateful:
                items = self._with_start_of_draws(items, cursor)
            yield from items
        finally:
            close(pieces)

    def _numbered(self, items: Iterator[Item], request: PassRequest, key: int, step: int) -> Iterator[Item]:
        """Give each item its step. ``step`` is where the stream starts, so any steps up to the cursor are skipped."""
        cursor = request.cursor
        stop = math.inf if request.limit is None else cursor.step + request.limit
        length = self.length(cursor.epoch) if request.training else None
        following: Item | None = None
        while step < stop:
            item = following or next(items, None)
            following = None
            if item is None:
                return
            if item.error is None:
                step += 1
                item.seed = derive(key, "device", step, self._seed_and_ranks.rank)
                item.is_uneven = self._seed_and_ranks.world_size > 1
                item.state = cursor._replace(step=step, stream=item.state)
                if step <= cursor.step:
                    continue
            if length is not None and step < min(length, stop):
                # Lightning goes by the length, so look ahead to tell it of an end that comes earlier.
                following = next(items, None)
                item.is_last = following is None
            yield item

    def _with_start_of_draws(self, items: Iterator[Item], cursor: Cursor) -> Iterator[Item]:
        """A stream that shuffles with numpy or ``random`` can be read again only from the states that they had."""
        generators = Generators.of_numpy_and_random()
        before = generators.capture()
        draws = cursor.draws if cursor.step else None
        generators.restore(draws or {})
        item = next(items, None)
        if draws is None:
            draws = {name: before[name] for name in changed(before, generators.capture())} or None
        while item is not None:
            if draws is not None and item.error is None:
                item.state = item.state._replace(draws=draws)
            yield item
            del item
            item = next(items, None)

    def _has_usable_state(self) -> bool:
        """Only rank 0's state is saved, so a stream's own state is of use on a single rank alone."""
        dataset = self._settings.dataset
        if self._seed_and_ranks.world_size > 1 or not is_stateful(dataset):
            return False
        return not any(map(libraries.is_shuffle_buffer, reachable([dataset])))

    def _own_share(self, items: Iterator[Item], request: PassRequest) -> Iterator[Item]:
        rank, world_size = self._seed_and_ranks.ranks
        if world_size > 1 and self._shard_stream is None:
            name = f"Loader({type(self._settings.dataset).__name__})"
            if request.gather is None:
                raise ValueError(
                    f"{name} is iterable, and every rank would get duplicates unless it shards itself. "
                    "Pass shard_stream=True to shard it here, or shard_stream=False if it does."
                )
            self._shard_stream, items = stream_sharding.looks_unsharded(items, request.gather, name, rank)
        if self._shard_stream:
            return stream_sharding.every_nth(items, rank, world_size, pad=not request.training)
        return items
