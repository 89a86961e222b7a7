"""Passes over one loader, ours or foreign, each with a pipeline of its own."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

from lit_prefetch._core.errors import describe
from lit_prefetch._core.transfer import Transfer
from lit_prefetch._loading import foreign
from lit_prefetch._loading.backoff import Backoff
from lit_prefetch._loading.epochs import EpochLoader, Item
from lit_prefetch._loading.pipeline import Depths, Pipeline


class Pass(Iterator[Any]):
    """One iterator over a reader. It starts at its first ``next``, and ends when it is dropped."""

    def __init__(self, reader: "Reader", iterator: Iterator[Any] | None) -> None:
        self.reader, self.iterator = reader, iterator
        self.pipeline: Pipeline | None = None
        self.taken = 0
        self.ended = False
        self._finalizer: weakref.finalize[Any, Any] | None = None

    def own(self, pipeline: Pipeline) -> Pipeline:
        self._finalizer = weakref.finalize(self, pipeline.close)
        self._finalizer.atexit = False
        return pipeline

    def __next__(self) -> Any:
        if self.ended:
            raise StopIteration
        try:
            return self.reader._next(self)
        except TimeoutError:
            raise  # Still waiting: the caller may ask again.
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self.pipeline is not None:
                self.pipeline.stop()
            self.close()
            raise

    def interrupt(self) -> None:
        """Drop what was read ahead. A later ``next`` goes on with the same inner iterator."""
        self.pipeline = None
        if self._finalizer is not None:
            self._finalizer()

    def close(self) -> None:
        self.interrupt()
        self.ended, self.iterator = True, None


class Reader:
    """Passes over one loader: what ``Prefetcher`` and the trainer's wrapper share.

    Attributes that it lacks are the loader's.
    """

    _prefetches = True

    def __init__(self, loader: Any, depths: Depths) -> None:
        self._loader, self._depths = loader, depths
        self._native: EpochLoader | None = loader if isinstance(loader, EpochLoader) else None
        self._threaded = not foreign.prefetches_itself(loader)
        self._transfer: Transfer | None = None
        self._backoff: Backoff | None = None
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._opened = 0
        # A one-shot source has one pipeline for all passes, so that what was read ahead is not lost.
        self._shared: Pipeline | None = None
        self._latest: weakref.ref[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Pass:
        if foreign.shares_its_iterator(self._loader) and not self._native and not foreign.is_one_shot(self._loader):
            for running in list(self._passes):
                running.interrupt()
            # A slow read that closing gave up on must end before the iterator is reset under it.
            host = None if self._latest is None else self._latest()
            if host is not None and not host.join(self._depths.timeout):
                raise TimeoutError(f"{describe(self._loader)} is still stuck in a read from its last pass")
        current = Pass(self, self._early_iterator())
        self._passes.add(current)
        return current

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        for running in list(self._passes):
            running.close()
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.close()

    def _early_iterator(self) -> Iterator[Any] | None:
        return None if self._native else foreign.open_iterator(self._loader)

    def _pipeline(self, items: Iterator[Item], budget: float = math.inf) -> Pipeline:
        return Pipeline(items, describe(self._loader), self._depths, self._transfer, budget=budget)

    def _open_foreign(self, current: Pass, budget: float, snapshots: bool, salt: int = 0) -> Pipeline:
        if self._shared is not None:
            self._shared.allow(budget)
            return self._shared
        if current.iterator is None:
            current.iterator = foreign.open_iterator(self._loader)
        self._opened += 1
        items = foreign.foreign_items(self._loader, current.iterator, (self._opened, salt), snapshots, self._backoff)
        pipeline = self._pipeline(items, budget)
        self._latest = weakref.ref(pipeline.host)
        if not foreign.is_one_shot(self._loader):
            return current.own(pipeline)
        self._shared = pipeline
        weakref.finalize(self, pipeline.close).atexit = False
        return pipeline

    def _take(self, current: Pass, pipeline: Pipeline) -> Item:
        item = pipeline.get()
        if self._threaded:
            pipeline.start()
        current.taken += 1
        if self._native is not None:
            self._native._deliver(item)
        return item

    def _next(self, current: Pass) -> Any:
        raise NotImplementedError
