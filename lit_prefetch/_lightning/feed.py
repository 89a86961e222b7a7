"""One loader in one of the trainer's loops: its passes, and the steps that are taken from them."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import LoopSlot
from lit_prefetch._core.errors import log
from lit_prefetch._lightning import report
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.lockstep import Lockstep
from lit_prefetch._lightning.node_cache import share_caches
from lit_prefetch._lightning.placement import Placement
from lit_prefetch._lightning.standby import Standby
from lit_prefetch._lightning.trained_state import TrainedState
from lit_prefetch._loading.backoff import Backoff
from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.reader import Pass, Reader
from lit_prefetch._loading.source import BatchSource, Cursor, Item, PassRequest


@dataclass
class _Run:
    """The loop's own pass, as opposed to a peek by the user."""

    of: "weakref.ref[Pass]"
    round: object
    # The most batches that the loop will take, and the fewer that max_steps may leave.
    limit: float
    budget: float
    cursor: Cursor


class Feed:
    """``number`` is the loader's place among the ``count`` train loaders that have a state, if it has one."""

    def __init__(
        self,
        loader: Iterable[Any],
        source: BatchSource,
        slot: LoopSlot,
        context: Context,
        number: int | None,
        count: int,
    ) -> None:
        self.source, self.slot, self._context, self._training = source, slot, context, slot.stage == "train"
        self.placement = Placement(context, slot.stage)
        self.trained = TrainedState(source, context, number, count) if self._training else None
        self.indices = (
            lightning_internals.batch_index_record(context.trainer)
            if slot.stage == "predict" and source.exact
            else None
        )
        # The steps of this round that only repeat another rank's batch.
        self.padded: set[int] = set()
        self._depths = context.depths_for(loader, source)
        self._reader = Reader(source, self._depths.timeout, self.placement.expands)
        self._standby = Standby(source, self.placement, self._training, self._pipeline)
        self._inline = self._depths.host == 0
        may_back_off = (
            self._training
            and not self._inline
            and not source.exact
            and not source.prefetches
            and context.depths.timeout is None
        )
        self._backoff = Backoff() if may_back_off else None
        self._has_workers = bool(getattr(report.innermost(loader), "num_workers", 0))
        self._turns = context.turns_at(loader)
        together = context.ranks.available and slot.alone and (self._training or source.exact or context.managed)
        self.lockstep = Lockstep(loader, source, context.ranks if together else None, self._training)
        if together:
            share_caches(loader, context.ranks)
        self._run: _Run | None = None

    def new_pass(self, slot: LoopSlot, on_train_batch: Callable[[], None]) -> Pass:
        self.slot = slot
        # On resume, set_epoch and the stored state must reach the loader before its iter().
        deferred = self._training and self._context.resume is not None
        return self._reader.new_pass(lambda current: self._serve(current, on_train_batch), deferred=deferred)

    def _serve(self, current: Pass, on_train_batch: Callable[[], None]) -> Any:
        context, slot = self._context, self.slot
        run = self._run if self._run is not None and self._run.of() is current else None
        if run is None and (context.closed or not slot.owns(current)):
            return self._peek(current)
        context.meter.begin_wait(slot)
        item, fill = None, 0.0
        try:
            run = run or self._begin(current)
            fill = 0.0 if current.pipeline is None else current.pipeline.fill
            item = self.lockstep.step(lambda: self._take(current, run), current.taken)
            if item is not None and self._training and context.overlaps and not self._inline:
                on_train_batch()
                self._prepare_next_epoch(current, run)
        finally:
            context.meter.end_wait(slot, item, fill)
        if item is None:
            if self._training and slot.alone and current.taken < run.limit < math.inf:
                context.warn_of_short_epoch(self.source.name, current.taken)
            raise StopIteration
        self._note(item)
        return self.placement.hand_over(item)

    def _peek(self, current: Pass) -> Any:
        """A pass of the user's own gets what it would get without us, and leaves the loop's alone."""
        if self._reader.shared is not None:
            return self._reader.shared.get().data
        with self._turns:
            return current.peek(PassRequest(Cursor(self._epoch()), training=self._training))

    def _epoch(self) -> int:
        # Evaluation is the same each time, unless its dataset asks for the epoch.
        counts = not self._context.overfits and (self._training or self.source.changes_by_epoch())
        return self._context.epoch() if counts else 0

    def _begin(self, current: Pass) -> _Run:
        context, slot, before = self._context, self.slot, self._run
        self.end_run()
        cursor, done = Cursor(self._epoch()), slot.fetched
        resume = context.resume if self._training and context.resume is not None and context.resume.aligned else None
        if before is not None and before.round is slot.round:  # The loop is cycling a short loader.
            cursor = before.cursor._replace(lap=before.cursor.lap + 1, step=0, position=None, stream=None)
        else:
            self.padded.clear()
            self.placement.begin_round()
            if self.indices is not None:
                self.indices.seen_batch_indices = []
            if self.trained is not None:
                cursor = self.trained.begin_epoch(current.iterator, cursor)
        done += 0 if resume is None else context.resume_step
        limit = 0 if resume is not None and resume.progress.over else max(0, slot.limit - done)
        budget = min(limit, context.batches_left()) if self._training else limit
        self._run = _Run(weakref.ref(current), slot.round, limit, budget, cursor)
        if self._backoff is not None:
            self._backoff.interrupt()
        return self._run

    def _take(self, current: Pass, run: _Run) -> Item | None:
        if not run.limit and self._training and self._context.resume is not None:
            return None
        if self._backoff is not None and current.pipeline is not None:
            self._adapt(self._backoff, current.pipeline)
        try:
            return current.take(current.pipeline or self._start(current, run))
        except StopIteration:
            return None

    def _start(self, current: Pass, run: _Run) -> Pipeline:
        request, budget = self._standby.request(run.cursor, run.limit, run.budget - current.taken)
        if (early := self._standby.claim(request, budget)) is not None:
            return current.use(early)
        ranks = self._context.ranks
        request = request._replace(
            gather=ranks.gather if ranks.available else None,
            rank=lightning_internals.data_ranks(self._context.trainer)[0],
            inline=self._inline,
        )
        pipeline = self._reader.start(current, request, self._pipeline, budget)
        pipeline.set_inline(self._backoff is not None and self._backoff.inline)
        return pipeline

    def _pipeline(self, items: Iterator[Item], budget: float = math.inf) -> Pipeline:
        context, name, lane = self._context, self.source.name, f"{self.slot.stage} {self.slot.number}"
        depths, transfer, trace = self._depths, self.placement.transfer, context.meter.trace
        return Pipeline(items, name, depths, transfer, budget=budget, turns=self._turns, trace=trace, lane=lane)

    def _note(self, item: Item) -> None:
        if self.trained is not None:
            self.trained.note(item.after)
        if self._backoff is not None:
            self._backoff.note_load(item.cpu_seconds)
        if self.indices is not None and item.indices is not None:
            self.indices.seen_batch_indices.append(item.indices)
        if item.last and self.slot.alone:
            self._context.end_epoch_at_this_batch()
        if item.padding:
            self.padded.add(self.slot.fetched)
            self._context.warn_of_padding(self.slot, self.source.name)

    def _adapt(self, backoff: Backoff, pipeline: Pipeline) -> None:
        if self._context.meter.was_interrupted():
            backoff.interrupt()
        backoff.step(pipeline.queued)
        pipeline.set_inline(backoff.inline)
        if backoff.backed_off and self._context.first_time("back off"):
            log.warning(
                "lit_prefetch: reading %s ahead gains nothing, as it competes with the step for the CPU, so it is "
                "now loaded inline.%s",
                self.source.name,
                "" if self._has_workers else " Give it process workers (num_workers) to overlap them.",
            )

    def _prepare_next_epoch(self, current: Pass, run: _Run) -> None:
        pipeline, left = current.pipeline, run.limit - current.taken
        if not self.source.exact or self._standby.waiting or pipeline is None or not self.slot.alone:
            return
        if (pipeline.host.ended or left <= 0) and (budget := self._context.batches_after_this_epoch(left)) > 0:
            if left <= 0:
                pipeline.close()  # Frees its workers for the next pass.
            self._standby.prepare(Cursor(run.cursor.epoch + (not self._context.overfits)), self.slot.limit, budget)

    def prepare_validation(self) -> None:
        if not self._standby.waiting and self.slot.sequential and not self._inline:
            with torch.no_grad():
                self._standby.prepare(Cursor(), self.slot.validation_limit)

    def end_run(self) -> None:
        self.lockstep.forget()
        if self._run is not None and (current := self._run.of()) is not None:
            current.close()

    def close(self) -> None:
        self.end_run()
        self._standby.close()
        self._reader.close()
