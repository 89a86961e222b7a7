"""A ``Loader``'s arguments, which the user may change between passes, and the two kinds of pass over them."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from lit_prefetch._loading.source import Cursor, Item, PassRequest
from lit_prefetch._workers.pool import WorkerOptions, WorkerPool
from lit_prefetch.samplers import Mixture, Sampler


@dataclass
class Settings(WorkerOptions):
    dataset: Any
    batch_size: int | None
    order: Sampler
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    max_bad_samples: int
    device: torch.device | None
    shard_stream: bool | None
    fuse: bool

    def datasets(self) -> dict[str | None, Any]:
        mixed = isinstance(self.order, Mixture) and isinstance(self.dataset, Mapping)
        return dict(self.dataset) if mixed else {None: self.dataset}


class Passes(Protocol):
    """What differs between a dataset with an index and a stream."""

    def steps(self, epoch: int) -> int | None: ...

    def step_at(self, cursor: Cursor) -> int | None: ...

    def order_mark(self, cursor: Cursor) -> int | None: ...

    def describe(self, cursor: Cursor) -> tuple[str, int]:
        """The order's name in a checkpoint, and how many ranks divide it."""

    def items(self, engine: WorkerPool, request: PassRequest) -> Generator[Item | None, None, None]:
        """First ``None``, once the workers have started, and then the batches."""
