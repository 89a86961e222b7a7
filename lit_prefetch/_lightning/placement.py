"""Where a loader's batches are moved and transformed: early on a thread, or late in Lightning's own transfer."""

from collections import deque
from typing import Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._core.traits import BUILT_IN, has_trait
from lit_prefetch._core.transfer import Transfer, apply_transform
from lit_prefetch._lightning.context import Context
from lit_prefetch._loading.source import Item
from lit_prefetch.images._fusing.packing import expand


class Placement:
    def __init__(self, context: Context, stage: str) -> None:
        trainer, self.transform = context.trainer, context.transforms[stage]
        self._precision, device = trainer.precision_plugin, trainer.strategy.root_device
        # A step that moves its own batches leaves no later point for a transform.
        moves_its_own = lightning_internals.takes_dataloader_iter(trainer, stage)
        self._casts = moves_its_own and self.transform is not None
        wanted = context.options.transfer and device.type in ("cuda", "cpu")
        early = self._casts if moves_its_own else wanted and not lightning_internals.expects_host_batches(trainer)
        # Whether images may travel to the device as bytes, and become floats there.
        self.expands = context.options.fuse and device.type == "cuda" and early and not moves_its_own
        has_work = self.transform is not None or device.type == "cuda"
        self.transfer = None
        if early and has_work:
            self.transfer = Transfer(device, self.transform, expand if self.expands else None, stage)
        # Seeds of batches that were handed over with their transform still to run.
        self.late: deque[int] = deque()
        if self.transfer is None and isinstance(self.transform, torch.nn.Module):
            self.transform.to(device)

    @property
    def runs_user_code_on_a_thread(self) -> bool:
        return self.transfer is not None and not has_trait(self.transform, BUILT_IN)

    def begin_round(self) -> None:
        self.late.clear()

    def hand_over(self, item: Item) -> Any:
        if self.transfer is None and self.transform is not None:
            self.late.append(item.seed)
        return self._precision.convert_input(item.data) if self._casts else item.data

    def finish(self, batch: object) -> Any:
        """Run a late transform on the batch that Lightning has just moved."""
        return (
            apply_transform(self.transform, batch, self.late.popleft())
            if self.transform is not None and self.late
            else batch
        )
