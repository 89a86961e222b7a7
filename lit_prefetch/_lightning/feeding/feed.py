"""``Feed``: one loader in one of the trainer's loops. It builds the chain of stages for each pass."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from lit_prefetch._adapters import lightning_internals, xla
from lit_prefetch._adapters.lightning_internals import PREDICTION_INDICES, LoopSlot
from lit_prefetch._core.draw_watch import OTHERS_DRAW
from lit_prefetch._lightning.checkpoints.trained_state import StateSlot, TrainedState
from lit_prefetch._lightning.feeding.backoff import Backoff, BackOffToInline
from lit_prefetch._lightning.feeding.early_pass import EarlyPass, PrefetchNextEpoch, PrefetchValidation
from lit_prefetch._lightning.feeding.epoch_length import EpochLength, WatchLength
from lit_prefetch._lightning.feeding.lockstep import Lockstep
from lit_prefetch._lightning.feeding.pass_plan import PassPlan
from lit_prefetch._lightning.feeding.peek import Peek
from lit_prefetch._lightning.feeding.placement import Placement
from lit_prefetch._lightning.feeding.sharing import Step
from lit_prefetch._lightning.feeding.tuning import holding_spare_batches
from lit_prefetch._lightning.meter import Timed
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.report import innermost
from lit_prefetch._lightning.services import Services
from lit_prefetch._loading.passes import Chain, Pass
from lit_prefetch._loading.pipeline import Depths, PipelineOptions
from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import BatchSource, Binding, PassRequest
from lit_prefetch._sources.cursor_source import CursorSource
from lit_prefetch._sources.item import Cursor, Item
from lit_prefetch._sources.own_iterator import OwnIterator


class _LoopPass(NamedTuple):
    """The latest pass that the loop itself made, as opposed to a user's peek."""

    iterator: "weakref.ref[Pass]"
    # See `LoopSlot.round`.
    round: object
    cursor: Cursor


def _depths(loader: object, options: Options) -> Depths:
    """Return the depths that were asked for. XLA's loader must be read on the training thread."""
    return replace(options.depths(), host=0, timeout=None) if xla.is_device_loader(loader) else options.depths()


class Feed:
    """Making one is a collective on several ranks."""

    def __init__(
        self,
        loader: Iterable[Any],
        source: BatchSource,
        slot: LoopSlot,
        state_slot: StateSlot,
        options: Options,
        services: Services,
    ) -> None:
        trainer = services.view.trainer
        self.slot = slot
        self._options = options
        self._services = services
        self._training = slot.stage == "train"
        self._has_workers = bool(getattr(innermost(loader), "num_workers", 0))
        self._loop_pass: _LoopPass | None = None

        step = Step(trainer, slot.stage, loader)
        self.placement = Placement(trainer, options, slot.stage, step, source)
        receiver = self.placement.reception.receiver
        services.notices.check_reception(self.placement.reception)
        pipeline_options = PipelineOptions(
            source.name,
            _depths(loader, options),
            self.placement.transfer,
            lock=services.locks.for_loader(loader),
            trace=services.meter.trace,
            lane=f"{slot.stage} {slot.number}",
            device=trainer.strategy.root_device,
        )
        self.reader = Reader(source, pipeline_options, receiver)
        source.bind(Binding(receiver=receiver))
        self._keep_inline_if_shared(step)
        self._early = EarlyPass(self.reader, self.placement.transform)
        self._epoch_length = EpochLength(trainer, services.notices, source.name)
        self._backoff = Backoff() if self._may_back_off() else None

        has_cursor = self.reader.capabilities.has_cursor
        if isinstance(source, CursorSource) and source.coordinates.world_size > 1:
            services.notices.check_sharding(source.name)
        self.trained = (
            TrainedState(source.resumable(), has_cursor, services.view, state_slot) if self._training else None
        )
        # What a prediction writer takes its indices from.
        self.index_record = None
        if slot.stage == "predict" and has_cursor and lightning_internals.has(trainer, PREDICTION_INDICES):
            self.index_record = lightning_internals.batch_index_record(trainer)
        # The steps of this round that only repeat another rank's batch.
        self.padded_steps: set[int] = set()
        # Whether the ranks' batches may differ in size at the latest step, and this rank's has one sample.
        self.is_uneven = False
        self.has_lone_sample = False

        # A user's own evaluation loader is left as Lightning has it.
        ranks_agree = (
            services.ranks.available and slot.alone and (self._training or has_cursor or options.has_datamodule)
        )
        self.lockstep = Lockstep(loader, self.reader, services.ranks if ranks_agree else None, self._training)

    @property
    def runs_user_code_on_threads(self) -> bool:
        return self.reader.capabilities.runs_user_code or self.placement.runs_user_code_on_a_thread

    @property
    def length(self) -> int | None:
        """The length to claim, if that may not be the loader's own."""
        if self.lockstep.length is None and not self._training and self.reader.capabilities.has_cursor:
            return self.reader.source.length(self._epoch())  # Lightning has told the sampler another epoch.
        return self.lockstep.length

    def new_pass(self, prefetch_validation: Callable[[], None]) -> Pass:
        return _TrainerPass(self, prefetch_validation, defer_iter=self._must_defer_iter())

    def _must_defer_iter(self) -> bool:
        """On resume, ``set_epoch`` and the stored state must reach the loader before its ``iter()``."""
        resume = self._services.view.resume
        if resume is None or not self._training:
            return False
        if self.reader.capabilities.stateful or resume.awaits_replays:
            return True
        return not resume.has_replays and not resume.is_from_tuner

    def build_chain(
        self, iterator: Pass, own_iterator: OwnIterator | None, prefetch_validation: Callable[[], None]
    ) -> Chain:
        """Return the stages of a pass, from the source to the step."""
        view = self._services.view
        meter = self._services.meter
        slot = self.slot
        if view.is_closed or not slot.owns(iterator):
            request = PassRequest(Cursor(self._epoch()), training=self._training, iterator=own_iterator)
            return Chain(Peek(self.reader, request))
        if self._training and view.resume is not None and view.resume.awaits_replays:
            return Chain(iter(()))  # Lightning reads an unsized loader early. The loop starts over once it is restored.

        plan = self._begin_loop_pass(iterator, own_iterator)
        read_ahead = self._read_ahead(plan, own_iterator)
        items: Iterator[Item] = read_ahead
        if self._training and view.resume is not None and not plan.limit:
            items = iter(())  # The checkpoint is from after this epoch's last batch.
        elif self._backoff is not None and not self.reader.is_inline:
            warn = partial(self._services.notices.backed_off, self.reader.source.name, self._has_workers)
            items = BackOffToInline(read_ahead, self._backoff, meter, warn)
        items = self.lockstep.wrap(items)
        if self._training and self._options.overlaps_epochs and not self.reader.is_inline:
            items = PrefetchValidation(items, prefetch_validation)
            if slot.alone and self.reader.capabilities.has_cursor:
                items = PrefetchNextEpoch(items, read_ahead, plan, slot.limit, self._early, view)
        if view.is_tuning_batch_size and self.placement.transfer is not None:
            items = holding_spare_batches(items, self.placement.transfer, self._most_batches_on_device())
        items = Timed(items, meter, slot)
        if self._training and slot.alone:
            items = WatchLength(items, read_ahead, plan.limit, self._epoch_length)
        return Chain(map(self._hand_over, items), read_ahead)

    def prefetch_validation(self) -> None:
        if not self._early.is_waiting and self.slot.sequential and not self.reader.is_inline:
            with torch.no_grad():
                self._early.start(PassPlan(Cursor(), training=False, limit=self.slot.epoch_limit))

    def update_length(self) -> None:
        """Call before each round of a fit's loop."""
        if self.lockstep.length is None:
            length = self.reader.source.length(self._epoch())
            self._epoch_length.follow(self.slot, length, is_ours=self.reader.capabilities.has_cursor)

    def end_epoch(self) -> None:
        self._end_loop_pass()
        self._epoch_length.restore()

    def close(self) -> None:
        self._early.close()
        self.reader.close()

    def _keep_inline_if_shared(self, step: Step) -> None:
        capabilities = self.reader.capabilities
        if self.reader.is_inline or capabilities.reads_ahead:
            return
        shared = step.shared_with((*capabilities.user_code, *capabilities.samplers))
        if shared is not None:
            self.reader.stay_inline(f"it uses {shared}, which the step may change")
        elif capabilities.shares_generators and step.may_draw():
            self.reader.stay_inline(OTHERS_DRAW)

    def _most_batches_on_device(self) -> int:
        """Return how many batches can wait on the device, beside the step's own."""
        # The early passes of the next epoch and of validation have queues too.
        queues = 3 if self._options.overlaps_epochs else 1
        return queues * self._options.device_depth + 1

    def _may_back_off(self) -> bool:
        capabilities = self.reader.capabilities
        is_read_on_our_thread = not (self.reader.is_inline or capabilities.has_cursor or capabilities.reads_ahead)
        # A timeout needs the thread.
        return self._training and is_read_on_our_thread and self._options.timeout is None

    def _epoch(self) -> int:
        view = self._services.view
        if view.overfits:
            return 0
        # Evaluation is the same each time, unless its dataset asks for the epoch.
        return view.epoch() if self._training or self.reader.source.capabilities().changes_by_epoch else 0

    def _begin_loop_pass(self, iterator: Pass, own_iterator: OwnIterator | None) -> PassPlan:
        previous = self._loop_pass
        self._end_loop_pass()
        if previous is not None and previous.round is self.slot.round:  # The loop is cycling a short loader.
            cursor = Cursor(previous.cursor.epoch, lap=previous.cursor.lap + 1)
        else:
            cursor = self._begin_round(own_iterator)
        self._loop_pass = _LoopPass(weakref.ref(iterator), self.slot.round, cursor)
        limit = self._limit()
        budget = min(limit, self._services.view.batches_left()) if self._training else limit
        return PassPlan(cursor, self._training, limit, budget)

    def _begin_round(self, own_iterator: OwnIterator | None) -> Cursor:
        self.padded_steps.clear()
        self.placement.begin_round()
        if self.index_record is not None:
            self.index_record.seen_batch_indices = []
        cursor = Cursor(self._epoch())
        return cursor if self.trained is None else self.trained.begin_epoch(own_iterator, cursor)

    def _limit(self) -> float:
        """Return how many more batches the loop takes in this round."""
        done = self.slot.fetched
        resume = self._services.view.resume
        if self._training and resume is not None and resume.is_aligned:
            if resume.progress.is_over:
                return 0
            done += resume.step
        return max(0, self.slot.limit - done)

    def _read_ahead(self, plan: PassPlan, own_iterator: OwnIterator | None) -> ReadAhead:
        ranks = self._services.ranks
        data_rank, _ = lightning_internals.data_ranks(self._services.view.trainer)
        request = plan.request()._replace(
            gather=ranks.gather if ranks.available else None,
            iterator=own_iterator,
            rank=data_rank,
        )
        budget = plan.thread_budget(self.reader)
        return ReadAhead(self.reader, request, budget, self._early.claim(plan), self._batches_until_break())

    def _batches_until_break(self) -> Callable[[], float] | None:
        """A validation draws random numbers, and its hooks may change the data. So no user's code reads past one."""
        trainer = self._services.view.trainer
        capabilities = self.reader.capabilities
        if not self._training:
            return None
        # A source with a cursor stops at the end of the epoch by itself.
        has_breaks = capabilities.runs_user_code and lightning_internals.validates_in_mid_epoch(trainer)
        if capabilities.has_cursor and not has_breaks:
            return None
        if has_breaks and lightning_internals.validates_by_time(trainer):
            return lambda: 0  # Any step may be the last before one.
        return partial(lightning_internals.batches_until_validation, trainer)

    def _hand_over(self, item: Item) -> Item:
        """The last stage: record what the loop is about to get."""
        if item.error is not None:
            return item
        if self.trained is not None:
            self.trained.note(item.state)
        if self.index_record is not None and item.indices is not None:
            self.index_record.seen_batch_indices.append(item.indices)
        self.is_uneven = item.is_uneven
        self.has_lone_sample = item.is_uneven and item.samples == 1
        if item.padding:
            self.padded_steps.add(self.slot.fetched)
            self._services.notices.padding(self.reader.source.name, self.slot)
        return self.placement.hand_over(item)

    def _end_loop_pass(self) -> None:
        iterator = None if self._loop_pass is None else self._loop_pass.iterator()
        if iterator is not None:
            iterator.close()


class _TrainerPass(Pass):
    """Only at its first ``next`` is it known whether the loop made this pass, or the user."""

    def __init__(self, feed: Feed, prefetch_validation: Callable[[], None], *, defer_iter: bool) -> None:
        self._feed = feed
        self._prefetch_validation = prefetch_validation
        super().__init__(feed.reader, defer_iter=defer_iter)

    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain:
        return self._feed.build_chain(self, own_iterator, self._prefetch_validation)
