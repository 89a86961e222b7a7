"""``ReadAhead``: the stage that runs a pass's pipeline, and tells the source what was handed over."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import PassRequest, release_wrappers
from lit_prefetch._sources.item import Item


class ReadAhead(Iterator[Item]):
    """Opens its pipeline at the first ``next``, unless it is given one. Its threads end when it is dropped.

    The first batch is read on the consumer's thread, and the threads start after it. So that batch uses torch's
    generator, and any collective, exactly when stock code would.
    """

    def __init__(
        self,
        reader: Reader,
        request: PassRequest,
        budget: float = math.inf,
        pipeline: Pipeline | None = None,
        batches_until_break: Callable[[], float] | None = None,
    ) -> None:
        """``batches_until_break`` is called after each batch. No thread reads more batches than it says."""
        self.pipeline: Pipeline | None = None
        # How many items were taken, failed ones included.
        self.taken = 0
        self._reader = reader
        self._request = request
        self._budget = budget
        self._is_inline = False
        self._batches_until_break = batches_until_break
        self._finalizer: weakref.finalize[Any, Any] | None = None
        if pipeline is not None:
            self._use(pipeline)

    def __next__(self) -> Item:
        reader = self._reader
        pipeline = self.pipeline
        if pipeline is None:
            pipeline = reader.open(self._request, self._budget - self.taken)
            self._use(pipeline)
        queue_fill = pipeline.fill
        try:
            item = next(pipeline)
        except StopIteration:
            reader.source.deliver(None)
            release_wrappers(reader.source)
            raise
        if not self.taken:
            reader.refresh_capabilities()
        self.taken += 1
        if item.inline_reason is not None:
            reader.stay_inline(item.inline_reason)
        if self._batches_until_break is not None:
            pipeline.allow(min(self._batches_until_break(), self._budget - self.taken))
        needs_inline = reader.capabilities.needs_inline
        pipeline.set_inline(self._is_inline or needs_inline)
        if not needs_inline and not reader.capabilities.reads_ahead:
            pipeline.start()
        item.queue_fill = queue_fill
        if item.error is None:
            try:
                reader.source.deliver(item)
            except Exception as error:  # Such as one bad sample too many. Only this batch fails.
                return Item(None, error=error)
        return item

    def set_inline(self, inline: bool) -> None:
        self._is_inline = inline
        if self.pipeline is not None:
            self.pipeline.set_inline(inline)

    def stop(self) -> None:
        """Ask the threads to end, without waiting for them."""
        if self.pipeline is not None:
            self.pipeline.stop()

    def drop_pipeline(self) -> None:
        """End the threads, and drop what they read ahead. A later ``next`` opens the request again."""
        self.pipeline = None
        if self._finalizer is not None:
            self._finalizer()

    def _use(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        pipeline.set_inline(self._is_inline)
        if pipeline is not self._reader.shared_pipeline:
            self._finalizer = weakref.finalize(self, pipeline.close)
            self._finalizer.atexit = False
