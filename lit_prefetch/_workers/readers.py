"""The ``BatchReader`` for a list or an array of samples, and the one for any other dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_prefetch._core.batch_reader import PartialBatch, ReadCost
from lit_prefetch._core.dataset_parts import items_at

# Indexing one of these runs no user's code.
CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor)


class OneByOne:
    """Leaves every row to ``dataset[index]``."""

    def cost(self) -> ReadCost:
        return ReadCost.PYTHON

    def prefetch(self, indices: Sequence[Any]) -> None:
        pass

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        return rows


class ContainerReader(OneByOne):
    """Indexes one of ``CONTAINERS``. That draws no random numbers, so it saves the seeding of each sample."""

    def __init__(self, container: Any, default_collation: bool) -> None:
        self._container = container
        self._default_collation = default_collation

    def cost(self) -> ReadCost:
        return ReadCost.GATHER if self._default_collation else ReadCost.PYTHON

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        try:
            samples = items_at(self._container, batch.indices[rows.start : rows.stop])
        except Exception:
            return rows
        batch.samples[rows.start : rows.stop] = samples
        return ()
