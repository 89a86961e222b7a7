"""The callback through which a session hears from the loop. It is in the trainer for one run only."""

from collections.abc import Callable
from functools import cache
from typing import Any

from lit_prefetch._core.cpus import usable_cpus
from lit_prefetch._lightning import internals, progress, report, resume
from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.feed import StatefulFeed
from lit_prefetch._lightning.padding import Rollback
from lit_prefetch._loading.epochs import Cursor


class Hooks:
    # Lightning skips a hook that is not callable, which saves its profiler's cost at every step.
    on_train_batch_start = on_before_backward = on_after_backward = None
    on_before_optimizer_step = on_before_zero_grad = None

    def __init__(self, context: Context, close: Callable[..., None]) -> None:
        self._context, self._close = context, close
        self._rollback: Rollback | None = None
        self._opened_early = False
        self._report: list[str] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # One that an error left in a trainer is pickled with it, as a callback that does nothing.
        return type(self).__bases__[1], ()

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        context = self._context
        if not context.closed and trainer.state.fn == "fit" and (state := resume.fit_state(checkpoint)):
            context.resume = resume.Resume(checkpoint, state, context.managed)
            context.resume_step, context.before_first_epoch = context.resume.position.step, True
            self._opened_early = bool(context.feeds_of("train"))

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        feeds = [feed for feed in self._context.feeds_of("train") if type(feed) is StatefulFeed]
        marks = [feed._bookmark for feed in feeds if feed._bookmark is not None]
        if marks and (state := resume.fit_state(checkpoint)):
            back = progress.rewind_to_optimizer_step(state, trainer.accumulate_grad_batches)
            resume.store(checkpoint, [mark.state_dict(back) for mark in marks], self._context.managed)

    def on_train_start(self, trainer: Any, _: Any) -> None:
        context = self._context
        context.untrained_when_stopped = None
        if context.resume is not None and context.resume.aligned:
            position, feeds = context.resume.position, context.feeds_of("train")
            states = [feed._bookmark.stored(context.resume) for feed in feeds]
            if not position.step:
                internals.begin_epoch_afresh(trainer)
            elif len(feeds) == 1 and isinstance(states[0], Cursor) and not position.over:
                # At another global batch size, the same sample has another step number.
                context.resume_step = int(min(states[0].step, trainer.num_training_batches))
                internals.shift_batch_index(trainer, context.resume_step - position.step)
            if self._opened_early or context.resume_step != position.step:
                internals.restart_train_iterator(trainer)
        context.before_first_epoch = False

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        every = trainer.log_every_n_steps
        if every and (internals.logger_step(trainer) + 1) % every == 0:
            self._context.meter.log("train")

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self._end("train")
        self._context.resume = None

    def on_train_end(self, trainer: Any, _: Any) -> None:
        context = self._context
        context.meter.pause()
        feeds, stats = context.feeds_of("train"), context.meter.stats
        if context.options.report and not context.closed:
            change = ""
            if feeds and "train" in stats:
                cpus = usable_cpus(trainer.num_devices)
                change = report.advice(stats["train"], feeds[0]._loader, cpus, context.overlaps)
            stats_by_rank, changes = zip(*context.ranks.gather((stats, change)), strict=True)
            self._report = report.lines(list(stats_by_rank), list(changes))
        context.untrained_when_stopped = context.untrained()

    def on_fit_end(self, trainer: Any, _: Any) -> None:
        if self._report and trainer.is_global_zero:
            print("\n".join(self._report), flush=True)

    def settle_results(self, trainer: Any) -> None:
        """Make what was logged come out as on one rank."""
        self._roll_back()
        context = self._context
        if context.ranks.available and (context.managed or any(feed._native for feed in context.feeds)):
            internals.count_in_floats(trainer)

    def _before_step(self, trainer: Any, _: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._roll_back()
        place = self._context.meter.place
        if place is not None and place.alone and not self._context.closed:
            feed = place.combined.flattened[dataloader_idx]
            if batch_idx in feed._padded:
                self._rollback = Rollback(trainer, dataloader_idx)

    def _roll_back(self, *_: Any) -> None:
        # Not at the step's end, for the module's own hook there comes after ours.
        rollback, self._rollback = self._rollback, None
        if rollback is not None:
            rollback.apply()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_step
    on_predict_epoch_end = _roll_back

    def _end(self, stage: str) -> None:
        self._context.meter.end_epoch(stage)
        for feed in self._context.feeds_of(stage):
            feed._end_run()

    def on_validation_end(self, *_: Any) -> None:
        self._end("val")

    def on_test_end(self, *_: Any) -> None:
        self._end("test")

    def on_predict_end(self, *_: Any) -> None:
        self._end("predict")

    def on_exception(self, *_: Any) -> None:
        self._close(failed=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._close()


@cache
def hooks_class(callback: type) -> type:
    return type("PrefetchHooks", (Hooks, callback), {"__module__": __name__})
