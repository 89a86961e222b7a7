"""What ``self.log`` has gathered, which Lightning's checkpoints leave out. Plateau schedulers go by it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lit_prefetch._adapters.features import Feature
from lit_prefetch._adapters.libraries import metric_defaults
from lit_prefetch._adapters.lightning_internals import package
from lit_prefetch._adapters.patching import StandIn

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

LOGGED_VALUES = Feature(
    "restoring logged values",
    """trainer._logger_connector._callback_metrics trainer._logger_connector._first_loop_iter
    trainer.fit_loop.epoch_loop._results.update_metrics result._Metadata result._Sync result._ResultMetric
    metric._defaults metric._update_count""",
)
_RESULT = ".trainer.connectors.logger_connector.result"
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")

# What one `self.log(..., on_epoch=True)` of a train epoch has summed: its `options` and its `states`.
Sum = dict[str, Any]


def _copied(state: Any) -> Any:
    return state.clone() if isinstance(state, torch.Tensor) else list(state)


def _options_of(meta: Any) -> dict[str, Any]:
    options = {name: getattr(meta, name) for name in _OPTIONS}
    return options | {"reduce_fx": meta.reduce_fx.__name__, "sync": (meta.sync.should, meta.sync.rank_zero_only)}


def _load(metric: Any, states: dict[str, Any]) -> None:
    for name, state in states.items():
        setattr(metric, name, state)


class LoggedValues:
    """The latest value of each name, and the sums of the train epoch under way."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        # By key. Lightning has no place for a restored sum until it is logged again.
        self._waiting: dict[str, Sum] = {}
        self._options: dict[str, dict[str, Any]] = {}
        self._stand_in_keys: list[str] = []

    def capture(self) -> dict[str, Any]:
        """It is cheap enough for each step. Lightning replaces these tensors, and never writes to them."""
        sums = dict(self._waiting)
        for key, entry in self._results.items():
            if entry.meta.on_epoch and not entry.has_reset and (states := self._states_of(entry)):
                if key not in self._options:
                    self._options[key] = _options_of(entry.meta)
                sums[key] = {"options": self._options[key], "states": states}
        return {"latest": dict(self._trainer._logger_connector._callback_metrics), "sums": sums}

    def read_this_step(self) -> None:
        """Lightning counts a step's values among the latest only after the step's last hook."""
        if self._trainer.training and self._trainer._logger_connector._first_loop_iter is not None:
            _ = self._trainer.callback_metrics

    def _states_of(self, entry: Any) -> dict[str, Any]:
        if entry.is_tensor:
            return {name: getattr(entry, name) for name in metric_defaults(entry)}
        # A torchmetrics object may hold every prediction of the epoch, and changes its tensors in place.
        metric = entry.value
        if not self._is_monitored(entry.meta.name) or entry.meta.metric_attribute is None:
            return {}
        states = {name: _copied(getattr(metric, name)) for name in metric_defaults(metric)}
        return states | {"_update_count": metric._update_count}

    def _is_monitored(self, name: str) -> bool:
        watchers = (*self._trainer.lr_scheduler_configs, *self._trainer.callbacks)
        return any(getattr(watcher, "monitor", None) in (name, f"{name}_epoch") for watcher in watchers)

    def restore_latest(self, captured: dict[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(captured["latest"])

    def restore_sums(self, captured: dict[str, Any]) -> None:
        """``before_epoch_end`` and ``after_epoch_end`` must follow."""
        modules = dict(self._trainer.lightning_module.named_modules(remove_duplicate=False))
        for key, stored in captured["sums"].items():
            attribute = stored["options"]["metric_attribute"]
            if attribute in modules:
                _load(modules[attribute], stored["states"])
            if attribute is None or attribute in modules:
                self._waiting[key] = stored
        if self._waiting:
            self._results.update_metrics = StandIn(self._update, self._results.update_metrics)

    def _update(self, stock: Any, key: str, *args: object) -> None:
        stored = self._waiting.pop(key, None)
        if stored is not None and self._results[key].is_tensor:
            _load(self._results[key], stored["states"])
        stock(key, *args)

    def before_epoch_end(self) -> None:
        """Give a place to the restored sums that no later step has added to."""
        vars(self._results).pop("update_metrics", None)
        while self._waiting:
            key, stored = self._waiting.popitem()
            self._results[key] = self._entry_for(stored)
            self._stand_in_keys.append(key)

    def after_epoch_end(self) -> None:
        """The script may by now log those names with other options, which Lightning would refuse."""
        while self._stand_in_keys:
            self._results.pop(self._stand_in_keys.pop()).reset()

    def _entry_for(self, stored: Sum) -> Any:
        result = package(self._trainer, _RESULT)
        options = dict(stored["options"])
        should_sync, rank_zero_only = options.pop("sync")
        meta = result._Metadata(**options)
        meta.sync = result._Sync(self._trainer.strategy.reduce, should_sync, rank_zero_only)
        entry = result._ResultMetric(meta, is_tensor=meta.metric_attribute is None)
        entry._update_count = 1
        if entry.is_tensor:
            _load(entry, stored["states"])
        else:
            entry.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return entry
