"""The callback through which a session hears from the loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.libraries import metric_defaults
from lit_prefetch._lightning.checkpoints.checkpointing import Checkpointing
from lit_prefetch._lightning.feeding.feeds import Feeds
from lit_prefetch._lightning.feeding.proxy import feed_behind
from lit_prefetch._lightning.report import RunReport
from lit_prefetch._lightning.run import Run

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else list(value)


class Rollback:
    """Saves ``self.log``'s values, the module's metrics and the predictions before a step, to restore them after it."""

    def __init__(self, trainer: Trainer, dataloader_idx: int) -> None:
        self._trainer = trainer
        self._dataloader_idx = dataloader_idx
        self._states = {
            id(metric): {name: _copy(getattr(metric, name)) for name in metric_defaults(metric)}
            for metric in self._metrics()
        }
        self._counts = lightning_internals.prediction_counts(trainer, dataloader_idx, 1) if trainer.predicting else None

    def _metrics(self) -> list[Any]:
        owned = [module for module in self._trainer.lightning_module.modules() if isinstance(module, Metric)]
        return owned + [entry for entry in lightning_internals.logged_values(self._trainer) if entry.meta.on_epoch]

    def apply(self) -> None:
        for metric in self._metrics():
            # A metric that this step has made goes back to its defaults.
            state = self._states.get(id(metric)) or metric_defaults(metric)
            for name, before in state.items():
                now = getattr(metric, name)
                if isinstance(before, torch.Tensor):
                    setattr(metric, name, before.to(now.device, copy=True))
                else:  # Gathering a list needs its dtype and shape even from a rank that has nothing.
                    empty = [part[:0] for part in now[:1] if isinstance(part, torch.Tensor) and part.ndim]
                    setattr(metric, name, list(before) or empty)
        if self._counts is not None:
            lightning_internals.drop_last_prediction(self._trainer, self._dataloader_idx, self._counts)


_TRAIN_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
STEP_HOOKS = (
    *_TRAIN_STEP_HOOKS,
    *(f"on_{stage}_batch_{end}" for stage in ("validation", "test", "predict") for end in ("start", "end")),
)


class Hooks:
    """``new_hooks`` adds the base class: the ``Callback`` of the package that made the trainer."""

    def __init__(self, run: Run, feeds: Feeds, checkpointing: Checkpointing, close: Callable[..., None]) -> None:
        self._run = run
        self._trainer = run.trainer
        self._meter = run.meter
        self._ranks = run.ranks
        self._feeds = feeds
        self._checkpointing = checkpointing
        self._close_session = close
        self._rollback: Rollback | None = None
        self._report = RunReport(run, feeds)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the trainer's callbacks gets one that does nothing.
        return lightning_internals.package(self._trainer).Callback, ()

    def choose_step_hooks(self) -> None:
        """Even an empty hook costs each step some microseconds. Lightning skips one that is ``None``."""
        hooks: dict[str, Callable[..., None] | None] = dict.fromkeys(STEP_HOOKS)
        if self._feeds.options.logs_waits and self._trainer.loggers:
            hooks["on_train_batch_end"] = self._after_train_step
        if self._trainer.world_size > 1:
            for stage in ("validation", "test", "predict"):
                hooks[f"on_{stage}_batch_start"] = self._before_evaluation_step
        vars(self).update(hooks)

    # Training, in the order of the calls

    def on_train_start(self, *_: object) -> None:
        if self._run.resume is not None:
            self._feeds.update_lengths("train", of_users_loaders=False)
        self._checkpointing.align_loop()
        self._run.record_train_start()
        self._report.begin()

    def on_train_epoch_start(self, *_: object) -> None:
        self._feeds.update_lengths("train", of_users_loaders=False)  # For progress bars.

    def before_first_step(self) -> None:
        self._feeds.update_lengths("train")
        self._checkpointing.before_first_step()

    def _after_train_step(self, *_: object) -> None:
        every = self._trainer.log_every_n_steps
        if every and (lightning_internals.logger_step(self._trainer) + 1) % every == 0:
            self._log("train")

    def on_train_epoch_end(self, *_: object) -> None:
        self._end_epoch("train")
        self._run.resume = None
        self._feeds.cache_use.record_epoch_end()

    def on_train_end(self, *_: object) -> None:
        self._run.record_stop()
        self._report.end()

    def on_fit_end(self, *_: object) -> None:
        self._checkpointing.finish_skipped_fit()

    # Evaluation

    def on_validation_start(self, *_: object) -> None:
        if not self._trainer.sanity_checking:
            self._checkpointing.record_validation_start()
        if self._trainer.state.fn != "fit":
            self._report.begin()

    def on_test_start(self, *_: object) -> None:
        self._report.begin()

    def on_predict_start(self, *_: object) -> None:
        self._report.begin()

    def _before_evaluation_step(
        self, trainer: Trainer, module: object, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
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

    def on_predict_epoch_end(self, *_: object) -> None:
        self._roll_back()

    def before_results(self) -> None:
        """Make what was logged come out as on one rank. The session calls this before Lightning reduces it."""
        self._roll_back()
        has_our_loader = any(wrapped.capabilities.has_cursor for wrapped in self._feeds.wrapped)
        if self._ranks.available and (has_our_loader or self._feeds.options.has_datamodule):
            lightning_internals.count_in_floats(self._trainer)

    def on_validation_end(self, *_: object) -> None:
        if not self._trainer.sanity_checking:
            self._checkpointing.record_validation_end()
        self._end_epoch("val")

    def on_test_end(self, *_: object) -> None:
        self._end_epoch("test")

    def on_predict_end(self, *_: object) -> None:
        self._end_epoch("predict")

    # Any stage

    def _end_epoch(self, stage: str) -> None:
        self._meter.end_epoch(stage)
        if not self._trainer.sanity_checking:
            self._log(stage)
        for feed in self._feeds.running(stage):
            feed.end_epoch()
        if self._trainer.state.fn != "fit":
            self._report.end()

    def _log(self, stage: str) -> None:
        if self._feeds.options.logs_waits and not self._trainer.barebones:
            self._meter.log(stage)

    def on_exception(self, trainer: Trainer, module: object, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit):  # Ctrl-C, or another signal.
            # The signal may have closed a pipe that we print to, and later callbacks have yet to save.
            with suppress(Exception):
                self._report.end(on_all_ranks=False)
                self._report.show()
        self._close_session(failed=True)

    def teardown(self, *_: object, stage: str) -> None:
        self._report.show()
        self._close_session()


@cache
def _hooks_class(callback: type) -> type[Hooks]:
    return type("PrefetchHooks", (Hooks, callback), {})


def new_hooks(run: Run, feeds: Feeds, checkpointing: Checkpointing, close: Callable[..., None]) -> Any:
    return _hooks_class(lightning_internals.package(run.trainer).Callback)(run, feeds, checkpointing, close)
