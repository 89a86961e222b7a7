"""A ``Loader``'s arguments, which the user may change between passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import TensorDataset

from lit_prefetch._loader.workers.pool import WorkerOptions
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.traits import BUILT_IN
from lit_prefetch.samplers import Mixture, Sampler


@dataclass
class Settings(WorkerOptions):
    dataset: Any
    batch_size: int | None
    sampler: Sampler
    drop_last: bool
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    max_bad_samples: int
    device: torch.device | None
    shard_stream: bool | None
    fuse: bool
    pad_ranks: bool = False
    # For the command's prediction, which drops the stand-ins' rows: replace any number of samples, and say nothing.
    replaces_any_sample: bool = False

    def datasets(self) -> dict[str | None, Any]:
        """Return a ``Mixture``'s datasets by name, or else the one dataset under ``None``."""
        if isinstance(self.sampler, Mixture) and isinstance(self.dataset, Mapping):
            return dict(self.dataset)
        return {None: self.dataset}

    def parts(self) -> list[Any]:
        """Return all datasets, and those inside them."""
        return [part for dataset in self.datasets().values() for part in dataset_parts.parts(dataset)]

    def has_hook(self, name: str) -> bool:
        return any(dataset_parts.hooks(dataset, name) for dataset in self.datasets().values())

    def changes_are_visible(self) -> bool:
        """Whether any change to the data between passes shows in its cache key, or the user says that there is none."""
        if self.persistent_workers is True:
            return True
        if self.collate_fn or self.has_hook("collate_fn"):
            return False
        # A tensor may share its memory with an array, through which it can change unseen.
        if any(isinstance(part, TensorDataset) for part in self.parts()):
            return False
        return all(dataset_parts.all_parts_have(dataset, BUILT_IN) for dataset in self.datasets().values())
