"""Passes over one source, each with a pipeline of its own."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lit_prefetch._core.producer import Producer
from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.source import BatchSource, Item, LazyIterator, PassRequest

# Makes a pipeline from its items and the most of them that it may read ahead.
PipelineFactory = Callable[[Iterator[Item], float], Pipeline]


class Pass(Iterator[Any]):
    """One iterator over a source. It starts at its first ``next``, and ends when it is dropped."""

    def __init__(self, serve: Callable[["Pass"], Any], source: BatchSource, iterator: LazyIterator) -> None:
        self._serve, self._source, self.iterator = serve, source, iterator
        self.pipeline: Pipeline | None = None
        self.taken = 0
        self._ended = self._can_go_on = False
        self._peeked: Iterator[Any] | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None

    def use(self, pipeline: Pipeline) -> Pipeline:
        self.pipeline = pipeline
        if not self._source.one_shot:
            self._finalizer = weakref.finalize(self, pipeline.close)
            self._finalizer.atexit = False
        return pipeline

    def take(self, pipeline: Pipeline) -> Item:
        try:
            item = pipeline.get()
        except StopIteration:
            self._source.deliver(None)
            self._source.release_wrappers()
            raise
        if self._source.needs_inline():
            pipeline.set_inline(True)
        elif not self._source.prefetches:
            pipeline.start()
        self.taken += 1
        self._can_go_on = True
        item.check()
        self._source.deliver(item)
        self._can_go_on = False
        return item

    def peek(self, request: PassRequest) -> Any:
        """The next batch, without reading ahead."""
        if self._peeked is None:
            self._peeked = self._source.peek(request._replace(iterator=self.iterator))
        self._can_go_on = True
        batch, self._can_go_on = next(self._peeked), False
        return batch

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        self._can_go_on = False
        try:
            return self._serve(self)
        except TimeoutError:
            raise  # Still waiting: the caller may ask again.
        except BaseException as error:
            if self._can_go_on and isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise  # One batch has failed, and the caller may want the next.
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
        self._ended, self._peeked, self.iterator = True, None, LazyIterator(())


class Reader:
    """Keeps the passes over a source from getting in each other's way."""

    def __init__(self, source: BatchSource, timeout: float | None, expands: bool = False) -> None:
        self._source, self._timeout, self._expands = source, timeout, expands
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        # A one-shot source has one pipeline for all passes, so that what was read ahead is not lost.
        self.shared: Pipeline | None = None
        self._latest: weakref.ref[Producer[Item]] | None = None

    def new_pass(self, serve: Callable[[Pass], Any], *, deferred: bool = False) -> Pass:
        """With ``deferred``, even what the loader does in ``iter()`` waits for the first batch."""
        if self._source.shares_iterator:
            for running in list(self._passes):
                running.interrupt()
            # A slow read that closing gave up on must end before the iterator is reset under it.
            host = None if self._latest is None else self._latest()
            if host is not None and not host.join(self._timeout):
                raise TimeoutError(f"{self._source.name} is still stuck in a read from its last pass")
        self._passes.add(current := Pass(serve, self._source, self._source.iterator(self._expands)))
        if not deferred:
            self._source.on_iter(current.iterator)
        return current

    def start(self, current: Pass, request: PassRequest, make: PipelineFactory, budget: float = math.inf) -> Pipeline:
        if self.shared is not None:
            self.shared.allow(budget)
            return current.use(self.shared)
        pipeline = make(self._source.open(request._replace(iterator=current.iterator)), budget)
        self._latest = weakref.ref(pipeline.host)
        if self._source.one_shot:
            self.shared = pipeline
            weakref.finalize(self, pipeline.close).atexit = False
        return current.use(pipeline)

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        for running in list(self._passes):
            running.close()
        shared, self.shared = self.shared, None
        if shared is not None:
            shared.close()
        self._source.release_wrappers()
