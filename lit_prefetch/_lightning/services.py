"""The helpers that a run has one of each."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._lightning.feeding.dataset_locks import DatasetLocks
from lit_prefetch._lightning.feeding.notices import Notices
from lit_prefetch._lightning.meter import Meter
from lit_prefetch._lightning.trainer_view import TrainerView

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Services(NamedTuple):
    """Only for passing them on together. A stage is given just those that it uses."""

    view: TrainerView
    meter: Meter
    ranks: Collectives
    notices: Notices
    locks: DatasetLocks

    @classmethod
    def of(cls, trainer: Trainer) -> Services:
        ranks = Collectives(trainer.strategy.root_device, is_alone=trainer.world_size == 1)
        return cls(TrainerView(trainer), Meter(trainer), ranks, Notices(trainer), DatasetLocks())
