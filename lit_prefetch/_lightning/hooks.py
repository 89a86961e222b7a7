"""The callback through which a session hears from the loop. It is in the trainer for one run only."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.cpus import auto_workers
from lit_prefetch._lightning import progress, report, resume
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.feeds import Feeds
from lit_prefetch._lightning.padding import Rollback
from lit_prefetch._lightning.proxy import behind
from lit_prefetch._lightning.requeue import Requeue
from lit_prefetch._loading.source import Cursor

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Hooks:
    # Lightning skips a hook that is not callable, which saves its profiler's cost at every step.
    on_train_batch_start = on_before_backward = on_after_backward = None
    on_before_optimizer_step = on_before_zero_grad = None

    def __init__(self, context: Context, feeds: Feeds, requeue: Requeue, close: Callable[..., None]) -> None:
        self._context, self._feeds, self._requeue, self._close = context, feeds, requeue, close
        self._rollback: Rollback | None = None
        self._opened_early = False
        # How many train batches there had been at the end of the latest validation.
        self._validated_after: int | None = None
        self._report: list[str] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # One that an error left in a trainer is pickled with it, as a callback that does nothing.
        return type(self).__bases__[1], ()

    def on_load_checkpoint(self, trainer: Trainer, _: object, checkpoint: dict[str, Any]) -> None:
        context = self._context
        if not context.closed and trainer.state.fn == "fit" and (state := resume.fit_state(checkpoint)):
            context.resume_from(resume.Resume(checkpoint, state, context.managed))
            self._validated_after = progress.validated_after(state)
            self._opened_early = bool(self._feeds.of("train"))

    def on_save_checkpoint(self, trainer: Trainer, _: object, checkpoint: dict[str, Any]) -> None:
        marks = [feed.trained for feed in self._feeds.running("train") if feed.trained and feed.source.stateful]
        if marks and (state := resume.fit_state(checkpoint)):
            due = self._validated_after != lightning_internals.batches_processed(
                trainer
            ) and lightning_internals.validation_follows(trainer)
            if not (back := progress.rewind_to_optimizer_step(state, trainer.accumulate_grad_batches)) and due:
                progress.mark_validation_due(state)
            resume.store(checkpoint, [mark.state_dict(back) for mark in marks], self._context.managed)

    def on_train_start(self, trainer: Trainer, _: object) -> None:
        resumed, step = self._context.resume, 0
        if resumed is not None and resumed.aligned:
            step = resumed.progress.step
            marks = [feed.trained.restored(resumed) for feed in self._feeds.running("train") if feed.trained]
            if not step:
                lightning_internals.begin_epoch_afresh(trainer)
            elif len(marks) == 1 and isinstance(marks[0], Cursor) and not resumed.progress.over:
                # At another global batch size, the same sample has another step number.
                step = int(min(marks[0].step, trainer.num_training_batches))
                lightning_internals.shift_batch_index(trainer, step - resumed.progress.step)
            if self._opened_early or step != resumed.progress.step:
                self._context.resume_at(step)
                lightning_internals.restart_train_iterator(trainer)
        self._context.start_training()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        every = trainer.log_every_n_steps
        if every and (lightning_internals.logger_step(trainer) + 1) % every == 0:
            self._log("train")
        self._requeue.after_step()

    def on_validation_start(self, *_: object) -> None:
        self._requeue.release()

    def on_train_epoch_end(self, trainer: Trainer, _: object) -> None:
        self._end("train")
        self._context.end_epoch()

    def on_train_end(self, trainer: Trainer, _: object) -> None:
        context = self._context
        self._requeue.release()
        context.stop(close=False)
        feeds, stats = self._feeds.of("train"), context.meter.stats
        if context.options.report and not context.closed and not trainer.barebones:
            change, work = "", []
            if feeds and "train" in stats:
                cpus = auto_workers(trainer.num_devices)
                loader, fusings = feeds[0].loader, feeds[0].source.fusings()
                change = report.advice(stats["train"], loader, cpus, context.overlaps, fusings)
                work = report.work_done(stats["train"], loader, fusings) if trainer.is_global_zero else []
            stats_by_rank, changes = zip(*context.ranks.gather((stats, change)), strict=True)
            self._report = report.lines(list(stats_by_rank), list(changes), work)

    def on_fit_end(self, trainer: Trainer, _: object) -> None:
        if self._report and trainer.is_global_zero:
            print("\n".join(self._report), flush=True)

    def settle_results(self, trainer: Trainer) -> None:
        """Make what was logged come out as on one rank."""
        self._roll_back()
        context = self._context
        if context.ranks.available and (context.managed or any(w.source.exact for w in self._feeds.wrapped)):
            lightning_internals.count_in_floats(trainer)

    def _before_step(self, trainer: Trainer, _: object, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._roll_back()
        slot = self._context.meter.slot
        if slot is not None and slot.alone and not self._context.closed:
            wrapped = behind(slot.combined.flattened[dataloader_idx])
            if wrapped is not None and wrapped.feed is not None and batch_idx in wrapped.feed.padded:
                self._rollback = Rollback(trainer, dataloader_idx)

    def _roll_back(self, *_: object) -> None:
        # Not at the step's end, for the module's own hook there comes after ours.
        rollback, self._rollback = self._rollback, None
        if rollback is not None:
            rollback.apply()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_step
    on_predict_epoch_end = _roll_back

    def _log(self, stage: str) -> None:
        if self._context.options.logs_waits and not self._context.trainer.barebones:
            self._context.meter.log(stage)

    def _end(self, stage: str) -> None:
        self._context.meter.end_epoch(stage)
        if not self._context.trainer.sanity_checking:
            self._log(stage)
        for feed in self._feeds.running(stage):
            feed.end_run()

    def on_validation_end(self, trainer: Trainer, _: object) -> None:
        if not trainer.sanity_checking:
            self._validated_after = lightning_internals.batches_processed(trainer)
        self._end("val")

    def on_test_end(self, *_: object) -> None:
        self._end("test")

    def on_predict_end(self, *_: object) -> None:
        self._end("predict")

    def on_exception(self, *_: object) -> None:
        self._close(failed=True)

    def teardown(self, *_: object, **__: object) -> None:
        self._close()


@cache
def hooks_class(callback: type) -> type:
    return type("PrefetchHooks", (Hooks, callback), {"__module__": __name__})
