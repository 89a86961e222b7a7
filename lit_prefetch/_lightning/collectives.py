"""Small exchanges between ranks.

They use the job's own process group: a second one, over gloo, fails to connect on many NCCL clusters.
"""

import math
import uuid
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from lit_prefetch._adapters.torch_internals import JOB_STORE, has, job_store
from lit_prefetch._core import rank_exchange

_YES = 1 << 24


def check_shapes_for_all_gather(tensor: torch.Tensor, group: "dist.ProcessGroup | None") -> None:
    """With unequal shapes, the backends return junk or abort the process. A collective."""
    shapes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shapes, list(tensor.shape), group)
    sizes = [math.prod(shape) for shape in shapes]
    if len(set(sizes)) > 1:
        other = next(rank for rank, size in enumerate(sizes) if size != sizes[0])
        raise ValueError(
            f"all_gather needs tensors of one size, but rank 0 has {shapes[0]} and rank {other} has {shapes[other]}. "
            "lit_prefetch serves each sample once, so the ranks' shares of a dataset can differ. Pass pad_ranks=True "
            "to the PrefetchDataModule or the Loader to repeat samples as DistributedSampler does, or gather with "
            "torchmetrics' CatMetric or torch.distributed.all_gather_object."
        )


class Collectives:
    def __init__(self, device: torch.device, is_alone: bool = False) -> None:
        """``is_alone`` is for a trainer on one device, which may well run on one rank of a larger job."""
        self._is_alone = is_alone
        self._device = device
        self._votes = 0
        self._last_topic: str | None = None

    @property
    def available(self) -> bool:
        return not self._is_alone and rank_exchange.has_several_ranks()

    def gather(self, value: Any) -> list[Any]:
        return rank_exchange.gather(value) if self.available else [value]

    def prepare_last_gather(self) -> None:
        """A collective."""
        if self.available and has(JOB_STORE):
            self._last_topic = f"{self._key_prefix}/last"

    def last_gather(self, value: object) -> list[Any]:
        """Gather on rank 0 alone, and not through the process group, as the process may be about to exit.

        Gloo's thread needs the GIL to free a collective's tensors. Asking for it during the exit aborts the process.
        """
        return [value] if self._last_topic is None else rank_exchange.gather_through_store(self._last_topic, value)

    def vote(self, yes: bool) -> tuple[bool, bool]:
        """Whether any rank says yes, and whether all do."""
        if self._device.type == "cpu" or not has(JOB_STORE):
            count = torch.tensor([int(yes)], device=self._device)
            dist.all_reduce(count)
            total = int(count.item())
        else:
            total = self._count_on_hosts(yes)
        return total > 0, total == dist.get_world_size()

    def _count_on_hosts(self, yes: bool) -> int:
        """Count the votes in the job's store. Reading a sum from the device would wait for all its queued work."""
        self._votes += 1
        store = job_store()
        key = f"{self._key_prefix}/{self._votes}"
        # One counter holds two sums: the voters in its low bits, and the yes votes above them.
        yes_votes, voters = divmod(store.add(key, 1 + _YES if yes else 1), _YES)
        if voters == dist.get_world_size():
            store.set(f"{key}/sum", str(yes_votes))
            if self._votes > 1:  # Every rank has read the vote before this one.
                previous = f"{self._key_prefix}/{self._votes - 1}"
                store.delete_key(previous)
                store.delete_key(f"{previous}/sum")
        return int(store.get(f"{key}/sum"))

    @cached_property
    def _key_prefix(self) -> str:
        """The start of our keys in the store, which is the same on all ranks. The first use is a collective."""
        return str(self.gather(f"lit_prefetch/{uuid.uuid4()}")[0])

    def first_proposal(self, topic: str, value: int) -> int:
        """Return the value of whichever rank asked first, without waiting for any other."""
        if not has(JOB_STORE):
            return value
        return int(job_store().compare_set(f"lit_prefetch/{topic}", "", str(value)))
