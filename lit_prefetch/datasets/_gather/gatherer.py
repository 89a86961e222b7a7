"""``Gatherer``: the collated batch of data that can be indexed with many rows at once, also inside torch's containers.

The containers are walked for each batch, so a change to any of them shows at once.
"""

import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from lit_prefetch._adapters.datasets_internals import ArrowDataset
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._utils.batch_reader import CannotGather
from lit_prefetch._utils.dataset_parts import items_at, reads_as
from lit_prefetch._utils.keys import Indices
from lit_prefetch._utils.shares import Parts, batch_order
from lit_prefetch.datasets._gather import hugging_face
from lit_prefetch.datasets._gather.columns import Applied
from lit_prefetch.datasets._gather.tracing import Tracer, trace
from lit_prefetch.datasets.parquet import ParquetRecords
from lit_prefetch.datasets.token_files import TokenFiles

_KNOWN_CLASSES = (Subset, ConcatDataset, StackDataset, TensorDataset, TokenFiles, ParquetRecords)
# Indices as contiguous int64 in any buffer. Between two steps, even one call into numpy is a large part of a gather.
_Buffer = Any


def can_gather(dataset: Any, with_users_classes: bool = True) -> bool:
    """A user's class counts if its ``__getitem__`` only looks up rows of arrays, converts them and does arithmetic."""
    kind = _known_class(dataset)
    if kind is ParquetRecords:
        return dataset.transform is None and bool(dataset._parquet_rows().can_gather)
    if kind is TokenFiles or _is_plain_tensor(dataset) or _is_plain_array(dataset):
        return True
    if kind is not None:
        return all(can_gather(part, with_users_classes) for part in _inner_datasets(dataset, kind))
    if ArrowDataset.is_one(dataset):
        return hugging_face.can_gather(ArrowDataset(dataset))
    traced = trace(dataset) if with_users_classes else None
    return traced is not None and traced.columns is not None


def _known_class(dataset: object) -> type | None:
    """Return the one of ``_KNOWN_CLASSES`` whose own code reads the dataset's samples."""
    for kind in type(dataset).__mro__:
        if kind in _KNOWN_CLASSES and reads_as(dataset, kind):
            return kind
    return None


def _inner_datasets(dataset: Any, kind: type) -> Iterable[object]:
    if kind is Subset:
        return [dataset.dataset]
    parts = dataset.tensors if kind is TensorDataset else dataset.datasets
    return list(parts.values() if isinstance(parts, dict) else parts)


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_nested


def _is_plain_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc"


class Gatherer:
    """For a dataset that passes ``can_gather``. Tensors that are on some device are gathered to ``device``."""

    def __init__(self, dataset: object, device: torch.device | None) -> None:
        self._dataset = dataset
        self._device = device
        self._from_hugging_face = hugging_face.HuggingFaceGather()
        self._trace = Tracer()

    def __call__(self, indices: list[Any]) -> object:
        """Return the batch, or ``None`` if its samples must be loaded one by one."""
        try:
            return self._gather(self._dataset, _as_buffer(indices))
        except StorageError:
            raise
        except Exception:
            return None

    def _gather(self, dataset: Any, rows: _Buffer, by_row: bool = False) -> object:
        """``by_row`` holds inside a ``ConcatDataset``, which never calls the ``__getitems__`` of its parts."""
        if _is_plain_tensor(dataset):
            return self._gather_tensor(dataset, rows)
        if _is_plain_array(dataset):
            # Indexing keeps the order of the source's dimensions in memory, and stacking does not.
            return torch.from_numpy(np.ascontiguousarray(dataset[_as_array(rows)]))
        if type(dataset) is Applied:
            if not torch.empty(0).is_cpu:  # Some conversions would move their row to the default device.
                raise CannotGather
            return dataset.batch(rows, self._gather)
        kind = _known_class(dataset)
        if kind is TensorDataset:
            return self._gather_each(dataset.tensors, rows, by_row)
        if kind is StackDataset:
            return self._gather_each(dataset.datasets, rows, by_row)
        if kind is Subset:
            return self._gather(dataset.dataset, _looked_up(dataset.indices, _as_array(rows)), by_row)
        if kind is ConcatDataset:
            shares = Parts(np.diff([0, *dataset.cumulative_sizes])).shares(_as_array(rows))
            batches = [self._gather(dataset.datasets[share.part], share.indices, by_row=True) for share in shares]
            return _joined(batches, batch_order(shares))
        if kind is TokenFiles:
            return dataset._token_windows().gather(_as_array(rows))
        if kind is ParquetRecords and can_gather(dataset):
            return dataset._parquet_rows().gather(_as_array(rows))
        traced = self._trace(dataset)
        if traced is None and ArrowDataset.is_one(dataset):
            return self._from_hugging_face(dataset, _as_array(rows), by_row)
        if traced is None or traced.columns is None:
            raise CannotGather
        if isinstance(traced.columns, tuple | dict):
            return self._gather_each(traced.columns, rows, by_row)
        return self._gather(traced.columns, rows, by_row)

    def _gather_each(self, parts: Any, rows: _Buffer, by_row: bool) -> object:
        if isinstance(parts, dict):
            return {key: self._gather(part, rows, by_row) for key, part in parts.items()}
        return [self._gather(part, rows, by_row) for part in parts]

    def _gather_tensor(self, tensor: torch.Tensor, rows: _Buffer) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor.index_select(0, torch.frombuffer(rows, dtype=torch.int64))
        indices = _as_array(rows)
        if indices.max() >= len(tensor):  # On a GPU that would be a failed assertion.
            raise CannotGather
        return _select(tensor, indices).to(self._device or tensor.device)


def _select(tensor: torch.Tensor, indices: Indices) -> torch.Tensor:
    rows = torch.from_numpy(indices)
    if tensor.is_cuda:
        # Indexing a GPU tensor with pageable memory would make the host wait for the GPU.
        rows = rows.pin_memory()
    return tensor.index_select(0, rows.to(tensor.device, non_blocking=tensor.is_cuda))


def _as_buffer(values: Sequence[Any] | NDArray[Any]) -> _Buffer:
    """Only the dataset can make sense of any other key than a row's number."""
    if type(values) is list and type(values[0]) is int:
        return array.array("Q", values)  # It is unsigned, so a negative index or any other key raises.
    indices = np.asarray(values)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or indices.min() < 0:
        raise CannotGather
    return indices.astype(np.int64)


def _as_array(rows: _Buffer) -> Indices:
    return np.frombuffer(rows, np.int64)


def _looked_up(subset_indices: Any, indices: Indices) -> _Buffer:
    if isinstance(subset_indices, torch.Tensor):
        return _as_buffer(subset_indices[torch.from_numpy(indices)].cpu().numpy())
    if isinstance(subset_indices, np.ndarray):
        return _as_buffer(subset_indices[indices])
    return _as_buffer(items_at(subset_indices, indices.tolist()))


def _joined(batches: list[Any], order: Indices) -> object:
    """Join the batches of a ``ConcatDataset``'s parts, if they have the same structure and types."""
    first = batches[0]
    if len({type(batch) for batch in batches}) > 1:
        raise CannotGather
    if isinstance(first, torch.Tensor):
        if len({(batch.dtype, batch.shape[1:]) for batch in batches}) > 1:
            raise CannotGather
        return _select(torch.cat(batches), order)
    if isinstance(first, dict):
        if len({tuple(batch) for batch in batches}) > 1:
            raise CannotGather
        return {key: _joined([batch[key] for batch in batches], order) for key in first}
    if not isinstance(first, list):
        raise CannotGather
    if all(isinstance(batch[0], str | bytes) for batch in batches):
        texts = [text for batch in batches for text in batch]
        return [texts[row] for row in order.tolist()]
    return [_joined(list(fields), order) for fields in zip(*batches, strict=True)]
