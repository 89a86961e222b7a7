"""What a run still needs when we cannot get into Lightning's loops: its ``device_transform``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lit_prefetch._lightning.options import Owner, Owners
from lit_prefetch._prefetcher import Prefetcher

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

_STAGES = {"sanity_check": "val", "validate": "val", "test": "test", "predict": "predict"}


class TransformsOnly:
    """Stands for the strategy's ``process_dataloader``. No hook tells it that a run has ended, so it stays."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._stock = trainer.strategy.process_dataloader
        self._owners = Owners()
        self._run = trainer.state.fn

    @classmethod
    def join(cls, trainer: Trainer, owner: Owner, is_datamodule: bool) -> None:
        present = vars(trainer.strategy).get("process_dataloader")
        if not isinstance(present, cls):
            present = cls(trainer)
            vars(trainer.strategy)["process_dataloader"] = present
        if present._run != trainer.state.fn:
            present._run = trainer.state.fn
            present._owners = Owners()
        present._owners.add(owner, is_datamodule)

    def __call__(self, loader: Iterable[Any]) -> object:
        trainer = self._trainer
        processed: Any = self._stock(loader)
        stage = _STAGES.get(getattr(trainer.state.stage, "value", ""), "train")
        transform = self._owners.options().transform_for(stage)
        if transform is None or trainer.state.fn != self._run:
            return processed
        return Prefetcher(processed, trainer.strategy.root_device, depth=0, device_transform=transform, stage=stage)
