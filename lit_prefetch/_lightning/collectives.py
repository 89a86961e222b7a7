"""Small exchanges between ranks.

They use the job's own process group: a second one, over gloo, fails to connect on many NCCL clusters.
"""

from typing import Any

import torch
import torch.distributed as dist


class Collectives:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def available(self) -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def gather(self, value: Any) -> list[Any]:
        if not self.available:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def vote(self, yes: bool) -> tuple[bool, bool]:
        """Whether any rank says yes, and whether all do."""
        count = torch.tensor([int(yes)], device=self._device)
        dist.all_reduce(count)
        total = int(count.item())
        return total > 0, total == dist.get_world_size()
