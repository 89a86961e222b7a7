"""Where a loader's batches are moved and transformed: early on a thread, or late in Lightning's own transfer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._lightning.feeding.sharing import Step
from lit_prefetch._lightning.options import Options
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.source import BatchSource, Item
from lit_prefetch._prefetch.transfer import Transfer, apply_transform
from lit_prefetch._utils.nesting import leaves
from lit_prefetch._utils.object_graph import is_dense
from lit_prefetch._utils.traits import BUILT_IN, has_trait
from lit_prefetch.images._datasets import choose_reception

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


class Placement:
    def __init__(self, trainer: Trainer, options: Options, stage: str, step: Step, source: BatchSource) -> None:
        device = trainer.strategy.root_device
        self.transform = options.transform_for(stage)
        self._precision = trainer.precision_plugin
        step_moves_batches = lightning_internals.takes_dataloader_iter(trainer, stage)
        if step_moves_batches:
            # Lightning will not touch the batch, so there is no later point for a transform, or for the cast.
            moves_early = self.transform is not None
        else:
            may_move = options.transfer and device.type in ("cuda", "cpu")
            moves_early = may_move and not lightning_internals.expects_host_batches(trainer)
        self._casts = step_moves_batches and moves_early
        self.reception = choose_reception(source, device, options.decode, moves_early)
        self.transfer = None
        if moves_early and (self.transform is not None or self.reception.receiver is not Receiver.HOST):
            self.transfer = Transfer(
                device,
                self.transform,
                stage,
                receiver=self.reception.receiver,
                transforms_late=step.shared_with([self.transform]) is not None,
                caller_finishes=not step_moves_batches,
            )
        elif isinstance(self.transform, torch.nn.Module):
            self.transform.to(device)
        # For each batch that Lightning has yet to move: the seed of its transform, or `None` if that has run.
        self._pending_seeds: deque[int | None] = deque()

    @property
    def runs_user_code_on_a_thread(self) -> bool:
        return self.transfer is not None and not has_trait(self.transform, BUILT_IN)

    @property
    def has_pending_transform(self) -> bool:
        return bool(self._pending_seeds)

    def begin_round(self) -> None:
        self._pending_seeds.clear()

    def hand_over(self, item: Item) -> Item:
        """The last stage, if there is a transform."""
        if item.error is not None:
            return item
        if self._casts:
            return replace(item, data=self._precision.convert_input(item.data))
        self._pending_seeds.append(None if item.is_finished else item.seed)
        return item

    def finish(self, batch: object) -> Any:
        """Run a pending transform on the batch that Lightning has just moved."""
        seed = self._pending_seeds.popleft() if self._pending_seeds else None
        return batch if self.transform is None or seed is None else apply_transform(self.transform, batch, seed)


def holding_spare_batches(items: Iterator[Item], transfer: Transfer, count: int) -> Iterator[Item]:
    """The stage that holds the memory of ``count`` more batches, and that for decoding one.

    A trial is too short for the queues to fill, or for a decode to meet the step's peak.
    """
    device = transfer.device
    spares: list[torch.Tensor] = []

    def hold(item: Item) -> Item:
        if not spares and device.type == "cuda":
            tensors = [value for value in leaves(item.data) if is_dense(value) and value.device == device]
            spares.extend(tensor.new_empty(tensor.shape) for tensor in tensors * count)
            if transfer.scratch_bytes:
                spares.append(torch.empty(transfer.scratch_bytes, dtype=torch.uint8, device=device))
        return item

    return map(hold, items)
