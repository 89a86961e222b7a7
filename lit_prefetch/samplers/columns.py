"""Per-sample values that samplers need, read without loading the samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lit_prefetch._core.keys import Indices
from lit_prefetch._core.sample import Indexed


def column(dataset: object, read: Callable[[Any], Any]) -> NDArray[Any] | None:
    """What ``read`` finds on the dataset, or on those inside a ``Subset`` or ``ConcatDataset``."""
    if (values := read(dataset)) is not None:
        return np.asarray(values)
    if isinstance(dataset, Subset):
        inner = column(dataset.dataset, read)
        return None if inner is None else inner[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        columns = [column(inner, read) for inner in dataset.datasets]
        parts = [part for part in columns if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    return None


def one_each(name: str, values: NDArray[Any], dataset: Indexed) -> NDArray[Any]:
    if len(values) != len(dataset):
        raise ValueError(f"{name} has {len(values)} entries, but the dataset has {len(dataset)} samples")
    return values


def _labels(dataset: Indexed) -> Any:
    if isinstance(dataset, TensorDataset) and not dataset.tensors[-1].is_floating_point():
        return dataset.tensors[-1].cpu()
    targets = getattr(dataset, "targets", None)
    return getattr(dataset, "labels", None) if targets is None else targets


def labels_of(dataset: object) -> NDArray[Any] | None:
    return column(dataset, _labels)


def class_numbers(dataset: Indexed, labels: NDArray[Any] | None, sampler: object) -> Indices:
    """Each sample's class, numbered from 0."""
    labels = labels_of(dataset) if labels is None else np.asarray(labels)
    if labels is None or labels.ndim != 1:
        raise ValueError(
            f"{type(sampler).__name__} needs one label a sample: pass labels=, "
            f"or give {type(dataset).__name__} a `targets` attribute"
        )
    return np.unique(one_each("labels", labels, dataset), return_inverse=True)[1].astype(np.int64)
