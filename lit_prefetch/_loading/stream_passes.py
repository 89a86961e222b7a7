"""Passes over an iterable dataset."""

import itertools
import math
from collections.abc import Generator, Iterator

from lit_prefetch._adapters import hugging_face
from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._core.reach import reachable
from lit_prefetch._loading import ranks
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.dealer import Dealer
from lit_prefetch._loading.settings import Settings
from lit_prefetch._loading.source import Cursor, Item, PassRequest, is_stateful, length_of
from lit_prefetch._workers.pool import WorkerPool
from lit_prefetch._workers.stream import StreamTask


class StreamPasses:
    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        self._settings, self._coordinates, self._shard_stream = settings, coordinates, settings.shard_stream

    def steps(self, epoch: int) -> int | None:
        if (length := length_of(self._settings.dataset)) is None or self._coordinates.world_size > 1:
            return None  # On several ranks, a stream's length may be that of the whole or of a share.
        full, rest = divmod(length, self._settings.batch_size or 1)
        return full + bool(rest and not self._settings.drop_last)

    def step_at(self, cursor: Cursor) -> None:
        return None

    order_mark = step_at

    def describe(self, cursor: Cursor) -> tuple[str, int]:
        return "an iterable dataset", self._coordinates.world_size

    def _keeps_state(self) -> bool:
        """Only rank 0's state is saved, and Hugging Face's leaves out the samples in a shuffle buffer."""
        dataset = self._settings.dataset
        if self._coordinates.world_size > 1 or not is_stateful(dataset):
            return False
        return not any(hugging_face.is_shuffle_buffer(part) for part in reachable([dataset]))

    def items(self, engine: WorkerPool, request: PassRequest) -> Generator[Item | None, None, None]:
        cursor, settings, rank = request.cursor, self._settings, self._coordinates.rank
        # The same on every rank: a stream that shuffles before it is sharded must shuffle alike.
        key = derive(self._coordinates.seed_of(cursor), "stream", cursor.epoch, request.training)
        first = StreamTask(
            key, cursor.epoch, settings.batch_size or 1, stateful=request.training and self._keeps_state()
        )
        dealer = Dealer(first, max(1, engine.count), engine.has_init, cursor.stream if cursor.step else None)
        pieces = engine.run(dealer.tasks(), key, stream=True)
        try:
            yield None
            dealt = dealer.items(
                pieces,
                settings.drop_last,
                lambda rest, n: engine.fetcher.collate(engine.fetcher.entries[None], rest, key, n),
            )
            items, step = self._own_share(dealt, request), cursor.step if dealer.seeks else 0
            stop = math.inf if request.limit is None else cursor.step + request.limit
            # Lightning goes by the length, so it must be told of an end that comes earlier.
            length, held = self.steps(cursor.epoch) if request.training else None, list[Item]()
            while step < stop and (item := held.pop() if held else next(items, None)) is not None:
                if item.error is None:
                    step += 1
                    item.seed, item.after = (
                        derive(key, "device", step, rank),
                        cursor._replace(step=step, stream=item.after),
                    )
                if step > cursor.step or item.error is not None:
                    if length is not None and step < min(length, stop):
                        held = list(itertools.islice(items, 1))
                        item.last = not held
                    yield item
        finally:
            close(pieces)

    def _own_share(self, items: Iterator[Item], request: PassRequest) -> Iterator[Item]:
        name, (rank, world_size) = f"Loader({type(self._settings.dataset).__name__})", self._coordinates.ranks
        if world_size > 1 and self._shard_stream is None:
            if request.gather is None:
                raise ValueError(
                    f"{name} is iterable, and every rank would get duplicates unless it shards itself. "
                    "Pass shard_stream=True to shard it here, or shard_stream=False if it does."
                )
            self._shard_stream, items = ranks.looks_unsharded(items, request.gather, name, rank)
        return ranks.every_nth(items, rank, world_size, pad=not request.training) if self._shard_stream else items
