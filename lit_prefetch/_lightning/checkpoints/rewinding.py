"""What batches change before their optimizer step. A resumed run serves them again, so that must be undone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lit_prefetch._adapters import lightning_callbacks

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer


def running_statistics(module: nn.Module) -> list[list[torch.Tensor]]:
    """Return the buffers of batch norm and its like, in groups that can be joined into one tensor."""
    groups: dict[object, list[torch.Tensor]] = {}
    for part in module.modules():
        if vars(part).get("track_running_stats"):
            for buffer in part.buffers(recurse=False):
                groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
    return list(groups.values())


class Rewinding:
    """It is for one epoch. Capturing takes one copy for each dtype, so only runs that accumulate do it at each step."""

    def __init__(self, trainer: Trainer) -> None:
        self._statistics = [
            [buffer.view(-1) for buffer in group] for group in running_statistics(trainer.lightning_module)
        ]
        # A validation may come between two optimizer steps.
        self._stoppers = lightning_callbacks.of_class(trainer, "EarlyStopping")

    def capture(self) -> dict[str, Any]:
        return {
            "statistics": [torch.cat(group) for group in self._statistics],
            "stoppers": {stopper.state_key: stopper.state_dict() for stopper in self._stoppers},
        }

    def restore(self, captured: dict[str, Any]) -> None:
        for group, joined in zip(self._statistics, captured["statistics"], strict=False):
            sizes = list(map(len, group))
            if sum(sizes) == len(joined):
                for buffer, values in zip(group, joined.split(sizes), strict=True):
                    buffer.copy_(values)
        for stopper in self._stoppers:
            if stopper.state_key in captured["stoppers"]:
                stopper.load_state_dict(captured["stoppers"][stopper.state_key])
