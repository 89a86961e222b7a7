"""The source behind a ``Loader``: its workers, its identity, and its count of bad samples."""

import copy
import os
import warnings
import weakref
from collections.abc import Generator, Iterator, Sized
from contextlib import closing
from dataclasses import fields
from typing import Any

import torch
from torch.utils.data import TensorDataset

from lit_prefetch._core import dataset_parts
from lit_prefetch._core.errors import DataError, log
from lit_prefetch._core.traits import BUILT_IN, TRAITS, has_trait
from lit_prefetch._core.transfer import pin_batch
from lit_prefetch._loading.batch_readers import entries_of
from lit_prefetch._loading.cache_keys import attributes_key, dataset_key
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.indexed_passes import IndexedPasses
from lit_prefetch._loading.settings import Passes, Settings
from lit_prefetch._loading.source import Cursor, Item, PassRequest
from lit_prefetch._loading.stream_passes import StreamPasses
from lit_prefetch._workers.fetch import Fetcher
from lit_prefetch._workers.pool import WorkerOptions, WorkerPool
from lit_prefetch.datasets.base import BuiltIn
from lit_prefetch.datasets.identity import fingerprint
from lit_prefetch.images._fusing.loader_fusing import Fusing
from lit_prefetch.samplers.foreign import Foreign
from lit_prefetch.samplers.planner import Planner


class DatasetSource(CursorSource):
    def __init__(self, settings: Settings, coordinates: Coordinates) -> None:
        super().__init__(coordinates)
        self.settings, self.replaced_samples = settings, 0
        self.name = f"Loader({type(settings.dataset).__name__})"
        self._epoch_watches = settings.order.watch_epochs() if isinstance(settings.order, Foreign) else []
        self._bad: set[tuple[str | None, str]] = set()
        self._has_warned_of_draws = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._indexed = IndexedPasses(self.settings, self.coordinates)
        self._streamed = StreamPasses(self.settings, self.coordinates)
        self._fusing = Fusing()
        self._engine: WorkerPool | None = None
        self._engine_made_for: object = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._last_look: object = None
        self._fingerprint: tuple[object, str] = (None, "")

    def __getstate__(self) -> dict[str, Any]:
        running = dict.fromkeys(("_indexed", "_streamed", "_engine", "_engine_made_for", "_finalizer", "_last_look"))
        return {**super().__getstate__(), **running, "settings": copy.copy(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    @property
    def _passes(self) -> Passes:
        return self._streamed if self.is_stream() else self._indexed

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        for watch in self._epoch_watches:
            watch.forget()

    def pinned_epoch(self) -> int | None:
        return next((watch.chosen for watch in self._epoch_watches if watch.chosen is not None), super().pinned_epoch())

    def needs_inline(self) -> bool:
        """Such a sampler is drawn with the process's numpy and ``random`` seeded, which only this thread may do."""
        return Planner(self.settings.order).is_lazy()

    def user_code(self) -> list[object]:
        return [self.settings.dataset, self.settings.collate_fn] if self.runs_user_code_in_process() else []

    def is_settled(self) -> bool:
        """Whether any change to the data between two passes would show in ``_look``, or the user says there is none."""
        settings = self.settings
        if settings.persistent_workers is True:
            return True
        datasets = list(settings.datasets().values())
        # A tensor may share its memory with an array, through which it can change unseen.
        tensors = any(isinstance(part, TensorDataset) for dataset in datasets for part in dataset_parts.parts(dataset))
        hooks = settings.collate_fn or any(dataset_parts.hooks(dataset, "collate_fn") for dataset in datasets)
        return not (tensors or hooks) and all(dataset_parts.all_parts_have(dataset, BUILT_IN) for dataset in datasets)

    def is_stream(self) -> bool:
        return dataset_parts.is_stream(self.settings.dataset)

    def steps(self, epoch: int) -> int | None:
        return self._passes.steps(epoch)

    def step_at(self, cursor: Cursor) -> int | None:
        return self._passes.step_at(cursor)

    def batches_of_indices(self) -> Iterator[list[Any]]:
        return super().batches_of_indices() if self.is_stream() else self._indexed.indices(self.upcoming())

    def order_mark(self, cursor: Cursor) -> int | None:
        return self._passes.order_mark(cursor)

    def identity(self) -> dict[str, Any]:
        datasets = self.settings.datasets()
        key = [(id(dataset), isinstance(dataset, Sized) and len(dataset)) for dataset in datasets.values()]
        if key != self._fingerprint[0]:
            names = sorted(datasets, key=str)
            marks = (f"{f'{name}: ' if name else ''}{fingerprint(datasets[name])}" for name in names)
            self._fingerprint = (key, ", ".join(marks))
        sampler, ranks = self._passes.describe(self.cursor)
        batch = (self.settings.batch_size or 1) * ranks
        return {"dataset": self._fingerprint[1], "sampler": sampler, "global_batch_size": batch}

    def divided_data(self) -> str | None:
        parts = (part for dataset in self.settings.datasets().values() for part in dataset_parts.parts(dataset))
        if any(isinstance(part, BuiltIn) for part in parts) and self._passes.describe(self.cursor)[1] > 1:
            return str(self.identity()["dataset"])
        return None

    def changes_by_epoch(self) -> bool:
        return any(dataset_parts.hooks(dataset, "set_epoch") for dataset in self.settings.datasets().values())

    def runs_user_code_in_process(self) -> bool:
        engine = self._engine or self.engine()
        return bool(engine.fetcher.user_code()) and (engine.worker_type == "thread" or not engine.count)

    def fusings(self) -> list[Fusing]:
        return [self._fusing]

    def appearance(self, transform: object) -> object:
        settings = self.settings
        if self.prefetches or self.is_stream() or self.changes_by_epoch() or not Planner(settings.order).is_pure():
            return None
        if not self.is_settled() or not (settings.persistent_workers is True or has_trait(transform, BUILT_IN)):
            return None
        order = Planner(settings.order).cache_key(settings.dataset), attributes_key(settings.order)
        return (
            self._look(),
            attributes_key(transform),
            order,
            settings.batch_size,
            settings.drop_last,
            self.coordinates.seed,
        )

    def _look(self) -> object:
        parts = (*self.settings.datasets().values(), self.settings.collate_fn)
        return [dataset_key(part) for part in parts]

    def engine(self) -> WorkerPool:
        settings, binding, datasets = self.settings, self.coordinates.binding, self.settings.datasets()
        device = settings.device or binding.device
        pin = (settings.pin_memory and torch.cuda.is_available()) or (device is not None and device.type == "cuda")
        traits = [dataset_parts.all_parts_have(d, trait) for d in datasets.values() for trait in TRAITS]
        workers = [getattr(settings, field.name) for field in fields(WorkerOptions)]
        keeps = settings.persistent_workers is not False and self.is_settled()
        objects = [id(thing) for thing in (*datasets.values(), settings.collate_fn)]
        fuse = settings.fuse and binding.fuse is not False
        made_for = (
            os.getpid(),
            device,
            pin,
            objects,
            traits,
            workers,
            keeps,
            fuse,
            settings.batch_size is None,
        )
        if self._engine is None or made_for != self._engine_made_for:
            self._replace_engine()
            self._fusing.enabled = fuse
            batched = settings.batch_size is not None
            fetcher = Fetcher(
                entries_of(datasets, settings.collate_fn, batched, device),
                self._fusing,
                batched=batched,
                device=device,
                pin=pin,
            )
            self._engine, self._engine_made_for = (
                WorkerPool(fetcher, copy.copy(settings), keeps, binding.local_ranks),
                made_for,
            )
            self._finalizer = weakref.finalize(self, self._engine.close)
            self._finalizer.atexit = False
        return self._engine

    def _replace_engine(self) -> None:
        """A pass that is still running keeps the old one."""
        if self._engine is not None and self._finalizer is not None:
            self._finalizer.detach()
            self._engine.retire()
        self._engine, self._last_look = None, None

    def _fresh_engine(self, epoch: int) -> WorkerPool:
        """The engine, less any processes whose copy of the dataset has gone stale."""
        engine = self.engine()
        keeps_copies = engine.worker_type == "process" and engine.count and self.is_settled()
        if keeps_copies and self._last_look not in (None, self._look()):
            self._replace_engine()
            engine = self.engine()
        engine.fetcher.set_epoch(epoch)
        self._last_look = self._look() if keeps_copies else None
        return engine

    def open(self, request: PassRequest) -> Iterator[Item]:
        self._fusing.begin()
        items = self._items(self._fresh_engine(request.cursor.epoch), request)
        next(items)  # Plans the epoch and starts the workers now, on this thread.
        return items

    def _items(self, engine: WorkerPool, request: PassRequest) -> Generator[Any, None, None]:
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
        if item is not None and item.used_copied_generator:
            self._warn_of_repeated_draws()
        super().deliver(item)

    def _warn_of_repeated_draws(self) -> None:
        pool = self._engine
        if self._has_warned_of_draws or pool is None or (pool.persistent and pool.count == 1):
            return
        self._has_warned_of_draws = True
        warnings.warn(
            f"{self.name} draws from a random generator of its own, and each worker process starts with a copy of "
            "it. Unless it is seeded for each sample, workers and epochs repeat each other's numbers. Draw from "
            "lit_prefetch.sample_rng(), which is new for each sample and epoch.",
            stacklevel=2,
        )

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self.release_wrappers()
