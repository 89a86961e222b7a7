"""The wrapper that the trainer gets in place of each loader."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from lit_prefetch._core.errors import describe, log
from lit_prefetch._core.transfer import Transfer
from lit_prefetch._lightning import internals, lockstep
from lit_prefetch._lightning.bookmark import Bookmark
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.internals import Place
from lit_prefetch._lightning.standby import Standby
from lit_prefetch._loading import foreign
from lit_prefetch._loading.backoff import Backoff
from lit_prefetch._loading.epochs import Cursor, Item, Request
from lit_prefetch._loading.loader import Loader
from lit_prefetch._loading.pipeline import Pipeline
from lit_prefetch._loading.reader import Pass, Reader
from lit_prefetch.images import Normalize


@dataclass
class _Run:
    """The loop's own pass, as opposed to a peek by the user."""

    of: "weakref.ref[Pass]"
    round: Any
    # The most batches that the loop will take, and the fewer that max_steps may leave.
    limit: float
    budget: float
    cursor: Cursor
    previous: Item | None = None


def _itself(loader: Any) -> Any:
    return loader


class Feed(Reader):
    """To Lightning and to the user it is the loader: attributes and ``isinstance`` go through to it."""

    def __init__(self, loader: Any, context: Context) -> None:
        super().__init__(loader, context.depths)
        self._context = context
        self._place: Place | None = None
        self._run: _Run | None = None
        self._standby: Standby | None = None
        self._length: int | None = None
        self._in_lockstep = self._converts = False
        self._indices: Any = None
        self._bookmark: Bookmark | None = None
        # Seeds of batches that were handed over with their device transform still to run.
        self._late: deque[int] | None = None
        self._turns: AbstractContextManager[Any] = nullcontext()
        self._padded: set[int] = set()
        self._built = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_built" in vars(self) and name not in vars(self):
            setattr(self._loader, name, value)
        else:
            vars(self)[name] = value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _itself, (self._loader,)

    def __len__(self) -> int:
        return len(self._loader) if self._length is None else self._length

    @property
    def batch_sampler(self) -> Any:
        return self._loader.batch_sampler if self._indices is None else self._indices

    def __iter__(self) -> Pass:
        self._find_place()
        return super().__iter__()

    def _find_place(self) -> None:
        # Not known at wrapping: the Tuner sets up validation loaders while the trainer says "train".
        if not self._context.closed and (place := self._context.locate(self)) is not None:
            first, self._place = self._place is None, place
            if first:
                self._set_up(place)

    def _set_up(self, place: Place) -> None:
        context, trainer = self._context, self._context.trainer
        transform, device = context.transforms[place.stage], trainer.strategy.root_device
        if internals.takes_dataloader_iter(trainer, place.stage):
            # The step moves its own batches, so no later point is left for a transform.
            early = self._converts = transform is not None
        else:
            known = device.type in ("cuda", "cpu")
            early = context.options.transfer and known and not internals.expects_host_batches(trainer)
        if early and (transform is not None or device.type == "cuda"):
            self._transfer = Transfer(device, transform)
        elif transform is not None:
            self._late = deque()
            if isinstance(transform, torch.nn.Module):
                transform.to(device)
        if place.stage == "predict" and self._native is not None:
            self._indices = internals.batch_index_record(trainer)
        if place.stage == "train" and self._native is None and self._threaded and self._depths.timeout is None:
            self._backoff = Backoff()
        self._turns = context.turns_at(self._loader)
        if context.ranks.available and place.alone and (place.stage == "train" or self._native or context.managed):
            self._length, self._in_lockstep = lockstep.agree(self._loader, context.ranks, place.stage == "train")
        if self._native is not None:
            self._standby = Standby(self._native, transform, place.stage == "train", self._pipeline)
        if place.stage == "train":
            stateful = [feed for feed in place.combined.flattened if type(feed) is StatefulFeed]
            number = next((number for number, feed in enumerate(stateful) if feed is self), None)
            self._bookmark = Bookmark(self._loader, context, number, len(stateful))

    def _runs_users_code_on_threads(self) -> bool:
        transform = None if self._transfer is None else self._transfer.transform
        if transform is not None and not isinstance(transform, Normalize):
            return True
        if isinstance(self._loader, Loader):
            engine = self._loader._workers()
            return not engine.fetcher.is_known_code() and (engine.kind == "thread" or not engine.count)
        return not getattr(self._loader, "num_workers", 0)

    def _early_iterator(self) -> Iterator[Any] | None:
        # On resume, set_epoch and the stored state must reach the loader before its iter().
        training = self._place is not None and self._place.stage == "train"
        return None if training and self._context.resume is not None else super()._early_iterator()

    def _next(self, current: Pass) -> Any:
        place, run = self._place, self._run
        if run is not None and run.of() is not current:
            run = None
        if place is None or (run is None and (self._context.closed or not place.owns(current))):
            return self._peek(current)
        meter = self._context.meter
        meter.begin_wait(place)
        item, fill = None, 0.0
        try:
            run = run or self._begin(current, place)
            fill = 0.0 if current.pipeline is None else current.pipeline.fill
            item = self._step(current, run, place)
        finally:
            meter.end_wait(place, item, fill)
        if item is None:
            raise StopIteration
        return self._context.trainer.precision_plugin.convert_input(item.data) if self._converts else item.data

    def _peek(self, current: Pass) -> Any:
        """A pass of the user's own gets what it would get without us, and leaves the loop's alone."""
        if self._shared is not None:
            return self._shared.get().data
        if current.iterator is None:
            if self._native is None:
                current.iterator = foreign.open_iterator(self._loader)
            else:
                training = self._place is None or self._place.stage == "train"
                request = Request(Cursor(self._epoch(training)), training=training)
                current.iterator = (item.data for item in self._native._open(request))
        with self._turns:
            return next(current.iterator)

    def _epoch(self, training: bool) -> int:
        if self._context.trainer.overfit_batches:
            return 0
        # Evaluation is the same each time, unless its dataset asks for the epoch.
        return self._context.epoch() if training or self._native is None or self._native._changes_by_epoch() else 0

    def _begin(self, current: Pass, place: Place) -> _Run:
        context, before, training = self._context, self._run, place.stage == "train"
        self._end_run()
        cursor, done = Cursor(self._epoch(training)), place.fetched
        resume = context.resume if training else None
        if resume is not None and resume.aligned:
            done += context.resume_step
        if before is not None and before.round is place.round:  # The loop is cycling a short loader.
            cursor = before.cursor._replace(lap=before.cursor.lap + 1, step=0, position=None)
        else:
            self._padded.clear()
            if self._late is not None:
                self._late.clear()
            if self._indices is not None:
                self._indices.seen_batch_indices = []
            if self._bookmark is not None:
                cursor = self._bookmark.begin_epoch(current, cursor)
        limit = 0 if resume is not None and resume.aligned and resume.position.over else max(0, place.limit - done)
        budget = min(limit, context.batches_left()) if training else limit
        self._run = _Run(weakref.ref(current), place.round, limit, budget, cursor)
        if self._backoff is not None:
            self._backoff.interrupt()
        return self._run

    def _step(self, current: Pass, run: _Run, place: Place) -> Item | None:
        def take() -> Item | None:
            if not run.limit and place.stage == "train" and self._context.resume is not None:
                return None
            try:
                return self._take(current, current.pipeline or self._start(current, run, place))
            except StopIteration:
                return None

        if self._backoff is not None and current.pipeline is not None:
            self._adapt(self._backoff, current.pipeline)
        if not self._in_lockstep:
            item = take()
        elif place.stage == "train":
            item = lockstep.end_with_the_first(take, self._context.ranks, describe(self._loader), current.taken)
        else:
            item = lockstep.end_with_the_last(take, self._context.ranks, describe(self._loader), run.previous)
            run.previous = item
        if item is not None:
            self._note(item, place)
            if place.stage == "train" and self._context.overlaps:
                self._overlap(current, run, place)
        return item

    def _note(self, item: Item, place: Place) -> None:
        if self._bookmark is not None:
            self._bookmark.note(item.after)
        if self._late is not None:
            self._late.append(item.seed)
        if self._indices is not None and item.indices is not None:
            self._indices.seen_batch_indices.append(item.indices)
        if item.padding:
            self._padded.add(place.fetched)
            self._context.warn_of_padding(place, describe(self._loader))

    def _adapt(self, backoff: Backoff, pipeline: Pipeline) -> None:
        if self._context.meter.was_interrupted():
            backoff.interrupt()
        backoff.step(pipeline.queued)
        pipeline.set_inline(backoff.inline)
        if backoff.backed_off and self._context.first_time("back off"):
            log.warning(
                "lit_prefetch: reading %s ahead gains nothing, as it competes with the step for the CPU, so it is "
                "now loaded inline. Give it process workers (num_workers) to overlap them.",
                describe(self._loader),
            )

    def _start(self, current: Pass, run: _Run, place: Place) -> Pipeline:
        ranks = self._context.ranks
        if self._standby is not None:
            gather = ranks.gather if ranks.available else None
            current.pipeline = current.own(self._standby.open(run.cursor, run.limit, run.budget, gather))
        else:
            snapshots = place.stage == "train" and foreign.is_stateful(self._loader)
            budget = run.budget - current.taken
            current.pipeline = self._open_foreign(current, budget, snapshots, self._context.trainer.global_rank)
            current.pipeline.set_inline(self._backoff is not None and self._backoff.inline)
        return current.pipeline

    def _pipeline(self, items: Iterator[Item], budget: float = math.inf) -> Pipeline:
        assert self._place is not None
        return Pipeline(
            items,
            describe(self._loader),
            self._depths,
            self._transfer,
            budget=budget,
            turns=self._turns,
            trace=self._context.meter.trace,
            lane=f"{self._place.stage} {self._place.number}",
        )

    def _overlap(self, current: Pass, run: _Run, place: Place) -> None:
        """Have the first batches of the next epoch, and of validation, ready before they are asked for."""
        context = self._context
        for feed in context.feeds_of("val"):
            feed._prepare_validation()
        pipeline = current.pipeline
        if self._standby is None or self._standby.waiting or pipeline is None or not place.alone:
            return
        left = run.limit - current.taken
        if (pipeline.host.ended or left <= 0) and (budget := context.batches_after_this_epoch(left)) > 0:
            if left <= 0:
                pipeline.close()  # Frees its workers for the next pass.
            self._standby.prepare(Cursor(run.cursor.epoch + (not context.trainer.overfit_batches)), place.limit, budget)

    def _prepare_validation(self) -> None:
        if self._place is None:
            self._find_place()
        if self._standby is not None and not self._standby.waiting and self._place and self._place.sequential:
            with torch.no_grad():
                self._standby.prepare(Cursor(), self._place.validation_limit)

    def _end_run(self) -> None:
        if self._run is not None:
            self._run.previous = None
            if (current := self._run.of()) is not None:
                current.close()

    def _release(self, keep_workers: bool = False) -> None:
        self._end_run()
        if self._standby is not None:
            self._standby.close()
        Reader.close(self)
        if self._native is not None and not keep_workers:
            self._native.close()

    def close(self) -> Any:
        return self._loader.close()


class StatefulFeed(Feed):
    """Lightning looks for these two on the class, and a stateless loader must not seem to have them."""

    def state_dict(self) -> Any:
        return (self._bookmark or self._loader).state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


def wrap(loader: Any, context: Context) -> Feed:
    return (StatefulFeed if foreign.is_stateful(loader) else Feed)(loader, context)


def unwrap(loader: Any) -> Any:
    return loader._loader if issubclass(type(loader), Feed) else loader
