"""Small exchanges between ranks, over gloo so that they never wait for a GPU."""

from typing import Any

import torch
import torch.distributed as dist


class Collectives:
    def __init__(self) -> None:
        self._group: Any = None

    @property
    def available(self) -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def _cpu_group(self) -> Any:
        if self._group is None and "gloo" not in str(dist.get_backend()):
            self._group = dist.new_group(backend="gloo")
        return self._group

    def gather(self, value: Any) -> list[Any]:
        if not self.available:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._cpu_group())
        return values

    def vote(self, yes: bool) -> tuple[bool, bool]:
        """Whether any rank says yes, and whether all do."""
        count = torch.tensor([int(yes)], device="cpu")
        dist.all_reduce(count, group=self._cpu_group())
        return bool(count.item()), int(count.item()) == dist.get_world_size()
