"""The callback through which a session hears from the loop. It is in the trainer for one run only."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.cpus import auto_workers
from lit_prefetch._lightning import report
from lit_prefetch._lightning.checkpoints.checkpointing import Checkpointing
from lit_prefetch._lightning.checkpoints.requeue import Requeue
from lit_prefetch._lightning.checkpoints.trained_state import TrainedState
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import feed_behind
from lit_prefetch._lightning.padding import Rollback
from lit_prefetch._lightning.services import Services

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Hooks:
    # Lightning skips a hook that is not callable, which saves its profiler's cost at every step.
    on_train_batch_start = None
    on_before_backward = None
    on_after_backward = None
    on_before_optimizer_step = None
    on_before_zero_grad = None

    def __init__(self, services: Services, feeds: Feeds, requeue: Requeue, close: Callable[..., None]) -> None:
        self._view = services.view
        self._meter = services.meter
        self._ranks = services.ranks
        self._feeds = feeds
        self._requeue = requeue
        self._close_session = close
        self._checkpointing = Checkpointing(services.view)
        self._rollback: Rollback | None = None
        self._report: list[str] = []

    # Checkpoints

    def on_load_checkpoint(self, trainer: Trainer, _: object, checkpoint: dict[str, Any]) -> None:
        if not self._view.is_closed and trainer.state.fn == "fit":
            self._checkpointing.load(checkpoint, self._feeds.options.has_datamodule, bool(self._feeds.of("train")))

    def on_save_checkpoint(self, trainer: Trainer, _: object, checkpoint: dict[str, Any]) -> None:
        self._checkpointing.save(checkpoint, self._trained_states(), self._feeds.options.has_datamodule)

    def _trained_states(self) -> list[TrainedState]:
        return [feed.trained for feed in self._feeds.running("train") if feed.trained is not None]

    # Training

    def on_train_start(self, *_: object) -> None:
        self._checkpointing.align_loop(self._trained_states())
        self._view.note_train_start()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        every = trainer.log_every_n_steps
        if every and (lightning_internals.logger_step(trainer) + 1) % every == 0:
            self._log("train")
        self._requeue.after_step()

    def on_train_epoch_end(self, *_: object) -> None:
        self._end_epoch("train")
        self._view.note_train_epoch_end()
        self._feeds.cache_use.note_epoch_end()

    def on_train_end(self, trainer: Trainer, _: object) -> None:
        self._requeue.release()
        self._view.note_stop()
        self._meter.pause()
        if self._feeds.options.report and not self._view.is_closed and not trainer.barebones:
            self._report = self._make_report(trainer)

    def on_fit_end(self, trainer: Trainer, _: object) -> None:
        if self._report and trainer.is_global_zero:
            print("\n".join(self._report), flush=True)

    def _make_report(self, trainer: Trainer) -> list[str]:
        """A collective."""
        train_loaders = self._feeds.of("train")
        stats = self._meter.stats
        advice = ""
        work = []
        if train_loaders and "train" in stats:
            loader = train_loaders[0].loader
            fusings = train_loaders[0].source.fusings
            cpus = auto_workers(trainer.num_devices)
            on_cache = report.cache_advice(stats["train"], loader, fusings, trainer.world_size)
            advice = report.advice(stats["train"], loader, cpus, self._feeds.options.overlaps_epochs, fusings, on_cache)
            if trainer.is_global_zero:
                work = report.work_done(stats["train"], loader, fusings)
                work += self._feeds.cache_use.lines(stats["train"].epochs)
                if on_cache not in (None, advice):
                    work.append(f"  Decoding is a large part of loading: {on_cache}.")
        stats_by_rank, advice_by_rank = zip(*self._ranks.gather((stats, advice)), strict=True)
        return report.lines(list(stats_by_rank), list(advice_by_rank), work)

    # Evaluation

    def on_validation_start(self, *_: object) -> None:
        self._requeue.release()

    def _before_step(self, trainer: Trainer, _: object, batch: object, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Get ready to undo a step that is only padding."""
        self._roll_back()
        slot = self._meter.slot
        if slot is not None and slot.alone and not self._view.is_closed:
            feed = feed_behind(slot.combined.flattened[dataloader_idx])
            if feed is not None and batch_idx in feed.padded_steps:
                self._rollback = Rollback(trainer, dataloader_idx)

    def _roll_back(self, *_: object) -> None:
        """This cannot run at the step's end, because the module's own hook there comes after ours."""
        rollback = self._rollback
        self._rollback = None
        if rollback is not None:
            rollback.apply()

    on_validation_batch_start = _before_step
    on_test_batch_start = _before_step
    on_predict_batch_start = _before_step
    on_predict_epoch_end = _roll_back

    def before_results(self, trainer: Trainer) -> None:
        """Make what was logged come out as on one rank. The session calls this before Lightning reduces it."""
        self._roll_back()
        has_our_loader = any(wrapped.capabilities.has_cursor for wrapped in self._feeds.wrapped)
        if self._ranks.available and (has_our_loader or self._feeds.options.has_datamodule):
            lightning_internals.count_in_floats(trainer)

    def on_validation_end(self, trainer: Trainer, _: object) -> None:
        if not trainer.sanity_checking:
            self._checkpointing.note_validation_end()
        self._end_epoch("val")

    def on_test_end(self, *_: object) -> None:
        self._end_epoch("test")

    def on_predict_end(self, *_: object) -> None:
        self._end_epoch("predict")

    # Any stage

    def _end_epoch(self, stage: str) -> None:
        self._meter.end_epoch(stage)
        if not self._view.trainer.sanity_checking:
            self._log(stage)
        for feed in self._feeds.running(stage):
            feed.end_epoch()

    def _log(self, stage: str) -> None:
        if self._feeds.options.logs_waits and not self._view.trainer.barebones:
            self._meter.log(stage)

    def on_exception(self, *_: object) -> None:
        self._close_session(failed=True)

    def teardown(self, *_: object, **__: object) -> None:
        self._close_session()


@cache
def hooks_class(callback_class: type) -> type[Hooks]:
    """``lightning`` and ``pytorch_lightning`` each accept only callbacks of their own base class."""

    class PrefetchHooks(Hooks, callback_class):  # type: ignore[misc]
        __qualname__ = "PrefetchHooks"  # Lightning's profiler shows it.

        def __reduce__(self) -> tuple[Any, ...]:
            # An error can leave these hooks in a trainer. They are then pickled as a callback that does nothing.
            return callback_class, ()

    return PrefetchHooks
