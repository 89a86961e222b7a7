"""The source behind a ``Loader``: its workers, its identity, and its count of bad samples."""

import copy
import weakref
from collections.abc import Generator, Iterator, Sized
from contextlib import closing
from typing import Any

import torch

from lit_prefetch._core.errors import DataError, log
from lit_prefetch._core.keys import derive
from lit_prefetch._core.traits import TRAITS
from lit_prefetch._core.transfer import pin_batch
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.indexed_passes import IndexedPasses
from lit_prefetch._loading.settings import Passes, Settings
from lit_prefetch._loading.source import Cursor, Item, PassRequest
from lit_prefetch._loading.stream_passes import StreamPasses
from lit_prefetch._workers import inspection
from lit_prefetch._workers.engine import Engine, set_epoch
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.fusion import Summary, summaries


class DatasetSource(CursorSource):
    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        super().__init__(coordinates)
        self.settings, self.replaced_samples = settings, 0
        self.name = f"Loader({type(settings.dataset).__name__})"
        self._bad: set[tuple[str | None, str]] = set()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._indexed = IndexedPasses(self.settings, self.coordinates)
        self._streamed = StreamPasses(self.settings, self.coordinates)
        self._engine: Engine | None = None
        self._engine_made_for: object = None
        self._fingerprint: tuple[object, str] = (None, "")

    def __getstate__(self) -> dict[str, Any]:
        running = dict.fromkeys(("_indexed", "_streamed", "_engine", "_engine_made_for"))
        return {**super().__getstate__(), **running, "settings": copy.copy(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    @property
    def _passes(self) -> Passes:
        return self._streamed if self.is_stream() else self._indexed

    def is_stream(self) -> bool:
        return inspection.is_stream(self.settings.dataset)

    def steps(self, epoch: int) -> int | None:
        return self._passes.steps(epoch)

    def step_at(self, cursor: Cursor) -> int | None:
        return self._passes.step_at(cursor)

    def order_mark(self, cursor: Cursor) -> int | None:
        return self._passes.order_mark(cursor)

    def identity(self) -> dict[str, Any]:
        datasets = self.settings.datasets()
        key = [(id(dataset), isinstance(dataset, Sized) and len(dataset)) for dataset in datasets.values()]
        if key != self._fingerprint[0]:
            names = sorted(datasets, key=str)
            marks = (f"{f'{name}: ' if name else ''}{inspection.fingerprint(datasets[name])}" for name in names)
            self._fingerprint = (key, ", ".join(marks))
        sampler, ranks = self._passes.describe(self.cursor)
        batch = (self.settings.batch_size or 1) * ranks
        return {"dataset": self._fingerprint[1], "sampler": sampler, "global_batch_size": batch}

    def changes_by_epoch(self) -> bool:
        return any(inspection.hooks(dataset, "set_epoch") for dataset in self.settings.datasets().values())

    def runs_user_code_in_process(self) -> bool:
        engine = self._engine or self.engine()
        return not engine.fetcher.is_known_code() and (engine.kind == "thread" or not engine.count)

    def fused(self) -> list[Summary]:
        found = [summary for dataset in self.settings.datasets().values() for summary in summaries(dataset)]
        return found if self.coordinates.binding.fuse and not self.is_stream() else []

    def appearance(self) -> object:
        settings = self.settings
        if self.prefetches or self.is_stream() or self.changes_by_epoch() or not settings.order.is_pure():
            return None
        return self._look(), settings.batch_size, settings.drop_last, self.coordinates.seed, repr(settings.order)

    def _look(self) -> object:
        parts = (*self.settings.datasets().values(), self.settings.collate_fn)
        return [(inspection.appearance(part), isinstance(part, Sized) and len(part)) for part in parts]

    def engine(self) -> Engine:
        settings, binding, datasets = self.settings, self.coordinates.binding, self.settings.datasets()
        device = settings.device or binding.device
        pin = (settings.pin_memory and torch.cuda.is_available()) or (device is not None and device.type == "cuda")
        traits = [inspection.all_parts_have(d, trait) for d in datasets.values() for trait in TRAITS]
        workers = (settings.num_workers, settings.worker_type)
        made_for = (device, pin, id(settings.dataset), id(settings.collate_fn), traits, workers, binding.fuse)
        if self._engine is None or made_for != self._engine_made_for:
            self.close()
            self.fused()  # Makes the proofs, for workers to inherit.
            fetcher = Fetcher(
                datasets,
                settings.collate_fn,
                batched=settings.batch_size is not None,
                device=device,
                pin=pin,
                fuse=bool(binding.fuse),
            )
            seed = derive(self.coordinates.given_seed or 0, self.coordinates.rank)
            self._engine = Engine(fetcher, settings, seed, binding.local_ranks)
            self._engine_made_for = made_for
            self._last_look: object = None
            weakref.finalize(self, self._engine.close).atexit = False
        return self._engine

    def _fresh_engine(self, epoch: int) -> Engine:
        """The engine, less any processes whose copy of the dataset has gone stale."""
        engine = self.engine()
        if engine.kind == "process" and self._last_look not in (None, self._look()):
            self._engine = None  # A pass that is still running keeps the old one.
            engine.retire()
            engine = self.engine()
        set_epoch(engine.fetcher, epoch)
        self._last_look = self._look()
        return engine

    def open(self, request: PassRequest) -> Iterator[Item]:
        items = self._items(self._fresh_engine(request.cursor.epoch), request)
        next(items)  # Plans the epoch and starts the workers now, on this thread.
        return items

    def _items(self, engine: Engine, request: PassRequest) -> Generator[Any, None, None]:
        with closing(self._passes.items(engine, request)) as items:
            for item in items:
                if item is not None and self.settings.pin_memory and torch.cuda.is_available():
                    item.data = pin_batch(item.data)
                yield item

    def deliver(self, item: Item | None) -> None:
        for source, index, reason in [] if item is None else item.bad:
            if (source, str(index)) not in self._bad:
                if len(self._bad) >= (most := self.settings.max_bad_samples):
                    raise DataError(f"{reason}: that is more than max_bad_samples={most} bad samples")
                self._bad.add((source, str(index)))
                log.warning("replaced a bad sample: %s", reason)
            self.replaced_samples += 1
        super().deliver(item)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
