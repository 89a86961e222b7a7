"""Leave out of the results an evaluation step that a rank took only to keep pace with the others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.libraries import metric_defaults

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
