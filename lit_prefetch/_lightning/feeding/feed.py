"""``Feed``: one loader in one of the trainer's loops. It builds the chain of stages for each pass."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.lightning_internals import PREDICTION_INDICES, LoopSlot
from lit_prefetch._lightning.checkpoints.trained_state import StateSlot, TrainedState
from lit_prefetch._lightning.feeding.early_pass import EarlyPass, NextEpoch, PassPlan
from lit_prefetch._lightning.feeding.epoch_length import EpochLength
from lit_prefetch._lightning.feeding.lockstep import Lockstep
from lit_prefetch._lightning.feeding.placement import Placement, holding_spare_batches
from lit_prefetch._lightning.feeding.sharing import Step
from lit_prefetch._lightning.options import Options
from lit_prefetch._lightning.run import Run
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._prefetch.draw_watch import OTHERS_DRAW
from lit_prefetch._prefetch.pipeline import PipelineOptions
from lit_prefetch._prefetch.reader import Chain, Pass, Peek, ReadAhead, Reader
from lit_prefetch._prefetch.source import BatchSource, Binding, Cursor, Item, OwnIterator, PassRequest
from lit_prefetch._utils.iterators import followed_by


class _LoopPass(NamedTuple):
    """The latest pass that the loop itself made, as opposed to a user's peek."""

    iterator: "weakref.ref[Pass]"
    # See `LoopSlot.round`.
    round: object
    cursor: Cursor


def _start_early_passes(prefetch_validation: Callable[[], None], next_epoch: NextEpoch | None, item: Item) -> Item:
    if item.error is None:
        prefetch_validation()
        if next_epoch is not None:
            next_epoch.start_if_loaded()
    return item


class Feed:
    """Making one is a collective on several ranks."""

    def __init__(
        self,
        loader: Iterable[Any],
        source: BatchSource,
        slot: LoopSlot,
        state_slot: StateSlot,
        options: Options,
        run: Run,
    ) -> None:
        trainer = run.trainer
        self.slot = slot
        self._options = options
        self._run = run
        self._training = slot.stage == "train"
        self._loop_pass: _LoopPass | None = None

        step = Step(trainer, slot.stage, loader)
        self.placement = Placement(trainer, options, slot.stage, step, source)
        receiver = self.placement.reception.receiver
        run.notices.check_reception(self.placement.reception)
        pipeline_options = PipelineOptions(
            source.name,
            options.depths(),
            self.placement.transfer,
            lock=run.locks.for_loader(loader),
            trace=run.meter.trace,
            lane=f"{slot.stage} {slot.number}",
            device=trainer.strategy.root_device,
        )
        self.reader = Reader(source, pipeline_options, receiver)
        source.bind(Binding(receiver=receiver))
        self._keep_inline_if_shared(step)
        self._early = EarlyPass(self.reader, self.placement.transform)
        self._epoch_length = EpochLength(trainer, run.notices, source.name)

        has_cursor = self.reader.capabilities.has_cursor
        if isinstance(source, CursorSource) and source.seed_and_ranks.world_size > 1:
            run.notices.check_sharding(source.name)
        self.trained = TrainedState(source.resumable(), has_cursor, run, state_slot) if self._training else None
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
        ranks_agree = run.ranks.available and slot.alone and (self._training or has_cursor or options.has_datamodule)
        self.lockstep = Lockstep(loader, self.reader, run.ranks if ranks_agree else None, self._training)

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
        resume = self._run.resume
        if resume is None or not self._training:
            return False
        if self.reader.capabilities.stateful or resume.awaits_restore:
            return True
        return not resume.has_replays and not resume.is_from_tuner

    def build_chain(
        self, iterator: Pass, own_iterator: OwnIterator | None, prefetch_validation: Callable[[], None]
    ) -> Chain:
        """Return the stages of a pass, from the source to the step."""
        run = self._run
        slot = self.slot
        if run.is_closed or not slot.owns(iterator):
            request = PassRequest(Cursor(self._epoch()), training=self._training, iterator=own_iterator)
            return Chain(Peek(self.reader, request))
        if self._training and run.resume is not None and run.resume.awaits_restore:
            return Chain(iter(()))  # Lightning reads an unsized loader early. The loop starts over once it is restored.

        plan = self._begin_loop_pass(iterator, own_iterator)
        read_ahead = self._read_ahead(plan, own_iterator)
        items: Iterator[Item] = read_ahead
        if self._training and run.resume is not None and not plan.limit:
            items = iter(())  # The checkpoint is from after this epoch's last batch.
        # Each stage costs every step some time, so a pass gets only those that it needs.
        items = self.lockstep.wrap(items)
        capabilities = self.reader.capabilities
        if self._training and self._options.overlaps_epochs and self.reader.inline_reason is None:
            has_next = slot.alone and capabilities.has_cursor
            next_epoch = NextEpoch(read_ahead, plan, slot.limit, self._early, run) if has_next else None
            items = map(partial(_start_early_passes, prefetch_validation, next_epoch), items)
        if run.is_tuning_batch_size and self.placement.transfer is not None:
            items = holding_spare_batches(items, self.placement.transfer, self._most_batches_on_device())
        items = run.meter.timed(items, slot)
        if self._training and slot.alone:
            items = followed_by(items, partial(self._epoch_length.check_end, read_ahead, plan.limit))
        if capabilities.has_cursor or capabilities.stateful or run.ranks.available:
            items = map(self._record, items)
        if self.trained is not None and capabilities.stateful and not capabilities.has_cursor:
            items = followed_by(items, self.trained.record_end)
        if self.placement.transform is not None:
            items = map(self.placement.hand_over, items)
        return Chain(items, read_ahead)

    def prefetch_validation(self) -> None:
        if not self._early.is_waiting and self.slot.sequential and self.reader.inline_reason is None:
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
        if self.reader.inline_reason is not None:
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

    def _epoch(self) -> int:
        run = self._run
        if run.overfits:
            return 0
        # Evaluation is the same each time, unless its dataset asks for the epoch.
        return run.epoch() if self._training or self.reader.source.capabilities().changes_by_epoch else 0

    def _begin_loop_pass(self, iterator: Pass, own_iterator: OwnIterator | None) -> PassPlan:
        previous = self._loop_pass
        self._end_loop_pass()
        if previous is not None and previous.round is self.slot.round:  # The loop is cycling a short loader.
            cursor = Cursor(previous.cursor.epoch, lap=previous.cursor.lap + 1)
        else:
            cursor = self._begin_round(own_iterator)
        self._loop_pass = _LoopPass(weakref.ref(iterator), self.slot.round, cursor)
        limit = self._limit()
        budget = min(limit, self._run.batches_left()) if self._training else limit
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
        resume = self._run.resume
        if self._training and resume is not None and resume.is_aligned:
            if resume.progress.is_over:
                return 0
            done += resume.step
        return max(0, self.slot.limit - done)

    def _read_ahead(self, plan: PassPlan, own_iterator: OwnIterator | None) -> ReadAhead:
        ranks = self._run.ranks
        data_rank, _ = lightning_internals.data_ranks(self._run.trainer)
        request = plan.request()._replace(
            gather=ranks.gather if ranks.available else None,
            iterator=own_iterator,
            rank=data_rank,
            has_transform=self.placement.transform is not None,
        )
        budget = plan.thread_budget(self.reader)
        return ReadAhead(self.reader, request, budget, self._early.claim(plan), self._batches_until_break())

    def _batches_until_break(self) -> Callable[[], float] | None:
        """A validation draws random numbers, and its hooks may change the data. So no user's code reads past one."""
        trainer = self._run.trainer
        capabilities = self.reader.capabilities
        if not self._training or not lightning_internals.validates_in_mid_epoch(trainer):
            return None
        if not capabilities.runs_user_code:
            return None if capabilities.has_cursor else partial(lightning_internals.batches_until_validation, trainer)
        if lightning_internals.validates_by_time(trainer):
            return lambda: 0  # Any step may be the last before one.
        return partial(lightning_internals.batches_until_validation, trainer)

    def _record(self, item: Item) -> Item:
        """The stage that records what the loop is about to get."""
        if item.error is not None:
            return item
        if item.is_last and self._training and self.slot.alone:
            self._epoch_length.end_at_this_batch()
        if self.trained is not None:
            self.trained.record(item.state)
        if self.index_record is not None and item.indices is not None:
            self.index_record.seen_batch_indices.append(item.indices)
        self.is_uneven = item.is_uneven
        self.has_lone_sample = item.is_uneven and item.samples == 1
        if item.padding:
            self.padded_steps.add(self.slot.fetched)
            self._run.notices.padding(self.reader.source.name, self.slot)
        return item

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
