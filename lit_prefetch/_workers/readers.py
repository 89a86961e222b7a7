"""The ``BatchReader``s for data in memory, and the one for any other dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lit_prefetch._core.batch_reader import PartialBatch, ReadCost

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

    def __init__(self, container: Any) -> None:
        self._container = container

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        container = self._container
        try:
            samples = [container[index] for index in batch.indices[rows.start : rows.stop]]
        except Exception:
            return rows
        batch.samples[rows.start : rows.stop] = samples
        return ()


class TensorGather(OneByOne):
    """Makes a batch of a ``TensorDataset`` with one indexing operation for each tensor."""

    def __init__(self, dataset: TensorDataset, device: torch.device | None) -> None:
        self._dataset = dataset
        self._device = device

    def cost(self) -> ReadCost:
        for tensor in self._dataset.tensors:
            if tensor.layout != torch.strided:
                return ReadCost.PYTHON
        return ReadCost.GATHER

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        if self.cost() is not ReadCost.GATHER:
            return rows
        indices = torch.tensor(batch.indices, device="cpu")
        batch.collated = [self._gather(tensor, indices) for tensor in self._dataset.tensors]
        return ()

    def _gather(self, tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor[indices]
        if tensor.is_cuda:
            # Indexing a GPU tensor with pageable memory would make the host wait for the GPU.
            indices = indices.pin_memory().to(tensor.device, non_blocking=True)
        return tensor[indices].to(self._device or tensor.device)
