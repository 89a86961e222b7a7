"""What a ``Prefetcher`` takes from Lightning Fabric, with every use of its private parts."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from lit_prefetch._adapters.libraries import has_base_named
from lit_prefetch._adapters.lightning_internals import ranks_from

T = TypeVar("T")


class Fabric(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def global_rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def strategy(self) -> Any: ...

    def broadcast(self, obj: T, src: int = 0) -> T: ...

    def setup_dataloaders(self, *dataloaders: DataLoader[Any], move_to_device: bool = True) -> Any: ...


def check(fabric: Fabric) -> None:
    if not has_base_named(fabric, "Fabric"):
        raise TypeError(f"fabric must be a lightning.Fabric, not {type(fabric).__name__}")
    # Before the launch, every process takes itself for rank 0.
    getattr(fabric, "_validate_launched", lambda: None)()


def set_up(fabric: Fabric, loader: Any) -> Iterable[Any]:
    """Return a ``DataLoader`` as ``setup_dataloaders`` shards and seeds it, without Fabric's wrapper around it."""
    if isinstance(loader, DataLoader):
        loader = fabric.setup_dataloaders(loader, move_to_device=False)
    inner: Iterable[Any] = (
        getattr(loader, "_dataloader", loader) if has_base_named(loader, "_FabricDataLoader") else loader
    )
    return inner


def data_ranks(fabric: Fabric) -> tuple[int, int]:
    """Return the rank and the world size by which data is sharded."""
    return ranks_from(getattr(fabric.strategy, "distributed_sampler_kwargs", None))


def local_ranks(fabric: Fabric) -> int:
    return len(getattr(fabric.strategy, "parallel_devices", None) or [fabric.device])
