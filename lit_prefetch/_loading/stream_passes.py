"""Passes over an iterable dataset."""

import itertools
from collections.abc import Generator, Sized

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._loading import ranks
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.settings import Settings
from lit_prefetch._loading.source import Cursor, Item, PassRequest
from lit_prefetch._workers.engine import Engine
from lit_prefetch._workers.stream import stream_batches, stream_tasks


class StreamPasses:
    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        self._settings, self._coordinates, self._shard_stream = settings, coordinates, settings.shard_stream

    def steps(self, epoch: int) -> int | None:
        if not isinstance(self._settings.dataset, Sized) or self._coordinates.world_size > 1:
            return None  # On several ranks, a stream's length may be that of the whole or of a share.
        full, rest = divmod(len(self._settings.dataset), self._settings.batch_size or 1)
        return full + bool(rest and not self._settings.drop_last)

    def step_at(self, cursor: Cursor) -> None:
        return None

    order_mark = step_at

    def describe(self, cursor: Cursor) -> tuple[str, int]:
        return "an iterable dataset", self._coordinates.world_size

    def items(self, engine: Engine, request: PassRequest) -> Generator[Item | None, None, None]:
        cursor, batch, workers = request.cursor, self._settings.batch_size or 1, max(1, engine.count)
        # The same on every rank: a stream that shuffles before it is sharded must shuffle alike.
        key = derive(self._coordinates.seed_of(cursor), "stream", cursor.epoch, request.training)
        pieces = engine.run(stream_tasks(key, cursor.epoch, batch, workers), stream=True)
        try:
            yield None
            batches = stream_batches(
                pieces,
                workers,
                batch,
                self._settings.drop_last,
                lambda rest, n: engine.fetcher.collate(None, rest, key, n),
            )
            stop = None if request.limit is None else cursor.step + request.limit
            wanted = itertools.islice(self._own_share(batches, request), cursor.step, stop)
            for step, (data, count) in enumerate(wanted, cursor.step + 1):
                seed = derive(key, "device", step, self._coordinates.rank)
                yield Item(data, seed, cursor._replace(step=step), count or 1, padding=int(not count))
        finally:
            close(pieces)

    def _own_share(self, batches: ranks.Batches, request: PassRequest) -> ranks.Batches:
        shard, name = self._shard_stream, f"Loader({type(self._settings.dataset).__name__})"
        if self._coordinates.world_size > 1 and shard is None:
            if request.gather is not None:
                shard, batches = ranks.looks_unsharded(batches, request.gather, name)
                self._shard_stream = shard
            else:
                raise ValueError(
                    f"{name} is iterable, and every rank would get duplicates unless it shards itself. "
                    "Pass shard_stream=True to shard it here, or shard_stream=False if it does."
                )
        return ranks.every_nth(batches, *self._coordinates.ranks, pad=not request.training) if shard else batches
