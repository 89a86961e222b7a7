"""The hooks through which a session hears from the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.cpus import auto_workers
from lit_prefetch._core.deferred import Receiver
from lit_prefetch._core.stats import StageStats
from lit_prefetch._lightning import report
from lit_prefetch._lightning.checkpoints.checkpointing import Checkpointing
from lit_prefetch._lightning.checkpoints.requeue import Requeue
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import Wrapped, feed_behind
from lit_prefetch._lightning.padding import Rollback
from lit_prefetch._lightning.services import Services
from lit_prefetch._loading.receivers import Reception

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Hooks:
    """A method that has the name of a callback's hook is called as that hook, without the trainer and the module."""

    def __init__(
        self,
        services: Services,
        feeds: Feeds,
        checkpointing: Checkpointing,
        requeue: Requeue,
        close: Callable[..., None],
    ) -> None:
        self._view = services.view
        self._trainer = services.view.trainer
        self._meter = services.meter
        self._ranks = services.ranks
        self._feeds = feeds
        self._checkpointing = checkpointing
        self._requeue = requeue
        self._close_session = close
        self._rollback: Rollback | None = None
        self._report: list[str] = []

    # Training, in the order of the calls

    def load_checkpoint(self, checkpoint: dict[str, Any], is_from_tuner: bool) -> None:
        if self._trainer.state.fn == "fit":
            self._checkpointing.load(checkpoint, is_from_tuner)

    def on_train_start(self) -> None:
        if self._view.resume is not None:
            self._feeds.update_lengths("train", of_users_loaders=False)
        self._checkpointing.align_loop()
        self._view.note_train_start()
        if self._feeds.options.report:
            self._ranks.prepare_last_gather()

    def before_epoch(self) -> None:
        self._checkpointing.before_epoch()

    def on_train_epoch_start(self) -> None:
        self._feeds.update_lengths("train", of_users_loaders=False)  # For progress bars.

    def before_first_step(self) -> None:
        self._feeds.update_lengths("train")
        self._checkpointing.before_first_step()

    def on_train_batch_end(self, *_: object) -> None:
        every = self._trainer.log_every_n_steps
        if every and (lightning_internals.logger_step(self._trainer) + 1) % every == 0:
            self._log("train")
        self._requeue.after_step()

    def after_step(self) -> None:
        self._checkpointing.after_step()

    def after_step_and_validation(self) -> None:
        self._checkpointing.after_step_and_validation()

    def on_train_epoch_end(self) -> None:
        self._end_epoch("train")
        self._view.note_train_epoch_end()
        self._feeds.cache_use.note_epoch_end()

    def after_epoch(self) -> None:
        self._checkpointing.after_epoch()

    def on_train_end(self) -> None:
        self._requeue.release()
        self._view.note_stop()
        self._meter.pause()
        if self._feeds.options.report and not self._trainer.barebones:
            self._report = self._make_report(self._trainer)

    def on_fit_end(self) -> None:
        if self._report and self._trainer.is_global_zero:
            print("\n".join(self._report), flush=True)

    def _make_report(self, trainer: Trainer) -> list[str]:
        """All ranks must call it."""
        train_loaders = self._feeds.of("train")
        stats = self._meter.stats
        advice = ""
        work: list[str] = []
        if train_loaders and "train" in stats:
            advice, work = self._describe_loading(trainer, train_loaders[0], stats["train"])
        stats_by_rank, advice_by_rank = zip(*self._ranks.last_gather((stats, advice)), strict=True)
        return report.lines(list(stats_by_rank), list(advice_by_rank), work)

    def _describe_loading(self, trainer: Trainer, train: Wrapped, stats: StageStats) -> tuple[str, list[str]]:
        """Return this rank's advice, and on rank 0 the lines on its work."""
        loader = train.loader
        fusings = train.source.fusings
        reception = Reception(Receiver.HOST) if train.feed is None else train.feed.placement.reception
        on_cache = report.cache_advice(stats, loader, fusings, trainer.world_size)
        on_decode = report.decode_advice(stats, loader, train.source, reception)
        cpus = auto_workers(trainer.num_devices)
        advice = report.advice(stats, loader, cpus, self._feeds.options.overlaps_epochs, fusings, on_cache, on_decode)
        if not trainer.is_global_zero:
            return advice, []
        work = report.work_done(stats, loader, fusings, reception) + self._feeds.cache_use.lines(stats.epochs)
        for change in (on_decode, on_cache):
            if change not in (None, advice):
                work.append(f"  Decoding is a large part of loading: {change}.")
        return advice, work

    # Evaluation

    def before_validation(self) -> None:
        self._feeds.update_lengths("val")

    def on_validation_start(self) -> None:
        self._requeue.release()

    def _before_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Get ready to undo a step that is only padding."""
        self._roll_back()
        slot = self._meter.slot
        if slot is not None and slot.alone:
            feed = feed_behind(slot.combined.flattened[dataloader_idx])
            if feed is not None and batch_idx in feed.padded_steps and self._can_roll_back():
                self._rollback = Rollback(self._trainer, dataloader_idx)

    def _can_roll_back(self) -> bool:
        return lightning_internals.has(self._trainer, lightning_internals.EXACT_METRICS)

    def _roll_back(self) -> None:
        """This cannot run at the step's end, because the module's own hook there comes after ours."""
        rollback = self._rollback
        self._rollback = None
        if rollback is not None:
            rollback.apply()

    on_validation_batch_start = _before_step
    on_test_batch_start = _before_step
    on_predict_batch_start = _before_step
    on_predict_epoch_end = _roll_back

    def before_results(self) -> None:
        """Make what was logged come out as on one rank. The session calls this before Lightning reduces it."""
        self._roll_back()
        has_our_loader = any(wrapped.capabilities.has_cursor for wrapped in self._feeds.wrapped)
        if self._ranks.available and (has_our_loader or self._feeds.options.has_datamodule):
            lightning_internals.count_in_floats(self._trainer)

    def on_validation_end(self) -> None:
        if not self._trainer.sanity_checking:
            self._checkpointing.note_validation_end()
        self._end_epoch("val")

    def on_test_end(self) -> None:
        self._end_epoch("test")

    def on_predict_end(self) -> None:
        self._end_epoch("predict")

    # Any stage

    def _end_epoch(self, stage: str) -> None:
        self._meter.end_epoch(stage)
        if not self._trainer.sanity_checking:
            self._log(stage)
        for feed in self._feeds.running(stage):
            feed.end_epoch()

    def _log(self, stage: str) -> None:
        if self._feeds.options.logs_waits and not self._trainer.barebones:
            self._meter.log(stage)

    def on_exception(self, exception: BaseException) -> None:
        self._close_session(failed=True)

    def teardown(self, stage: str) -> None:
        self._close_session()
