"""``Reader``: open the pipelines of one source, and keep its passes out of each other's way."""

import logging
import math
import weakref
from dataclasses import replace
from typing import Protocol

from lit_prefetch._core.deferred import Receiver
from lit_prefetch._core.draw_watch import DRAWS, DrawWatch
from lit_prefetch._core.errors import log
from lit_prefetch._core.producer import Producer
from lit_prefetch._loading.pipeline import Pipeline, PipelineOptions
from lit_prefetch._sources.base import BatchSource, PassRequest, release_wrappers
from lit_prefetch._sources.item import Item
from lit_prefetch._sources.loading_code import may_draw


class _OpenPass(Protocol):
    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class Reader:
    """There is one for each loader that a ``Prefetcher`` or a trainer reads."""

    def __init__(self, source: BatchSource, options: PipelineOptions, receiver: Receiver) -> None:
        self.source = source
        self.options = options
        self.receiver = receiver
        # As of the first batch of the latest pass.
        self.capabilities = source.capabilities()
        # A one-shot source has one pipeline for all passes, so that what was read ahead is not lost.
        self.shared_pipeline: Pipeline | None = None
        self._passes: weakref.WeakSet[_OpenPass] = weakref.WeakSet()
        self._latest_host: weakref.ref[Producer[Item]] | None = None

    def add_pass(self, new: _OpenPass) -> None:
        """Call before ``iter(loader)``, which may reset the iterator that earlier passes are reading."""
        if self.capabilities.shares_iterator:
            for earlier in list(self._passes):
                earlier.interrupt()
            # Closing gives up on a slow read. That read must end before the iterator is reset under it.
            host = None if self._latest_host is None else self._latest_host()
            if host is not None and not host.join(self.options.depths.timeout):
                raise TimeoutError(f"{self.source.name} is still stuck in a read from its last pass")
        self._passes.add(new)

    def open(self, request: PassRequest, budget: float = math.inf) -> Pipeline:
        """Return a pipeline for the pass. Its threads read at most ``budget`` batches."""
        if self.shared_pipeline is not None:
            self.shared_pipeline.allow(budget)
            return self.shared_pipeline
        self.capabilities = self.source.capabilities()
        draws = self._new_draw_watch()
        items = self.source.open(request._replace(receiver=self.receiver))
        pipeline = Pipeline(items, self.options, self.capabilities, budget, draws)
        self._latest_host = weakref.ref(pipeline.host)
        if self.capabilities.one_shot:
            self.shared_pipeline = pipeline
            weakref.finalize(self, pipeline.close).atexit = False
        return pipeline

    @property
    def is_inline(self) -> bool:
        return self.options.depths.host == 0

    def stay_inline(self, reason: str) -> None:
        """Read no later pass ahead, and say why."""
        if self.is_inline:
            return
        self.options = replace(self.options, depths=replace(self.options.depths, host=0))
        if self.capabilities.has_processes:  # They load ahead all the same.
            level, advice = logging.INFO, ""
        else:
            level, advice = logging.WARNING, " Worker processes (num_workers) would load it ahead."
        log.log(level, "lit_prefetch: %s is read on the training thread, as %s.%s", self.source.name, reason, advice)

    def _new_draw_watch(self) -> DrawWatch | None:
        source = self.capabilities
        if self.is_inline or source.reads_ahead or not source.shares_generators:
            return None
        if may_draw(source.user_code):
            self.stay_inline(DRAWS)
            return None
        options = self.options
        is_first_pass = self._latest_host is None
        return DrawWatch(options.lock, options.device, with_torch=not source.has_cursor, is_first_pass=is_first_pass)

    def refresh_capabilities(self) -> None:
        self.capabilities = self.source.capabilities()

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        for running in list(self._passes):
            running.close()
        shared = self.shared_pipeline
        self.shared_pipeline = None
        if shared is not None:
            shared.close()
        release_wrappers(self.source)
