"""Per-sample values that samplers need, read without loading the samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.dataset_parts import UNLABELLED, parts
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.keys import Indices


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


def _has_no_label(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Find the nulls and each -1. Some data has -1 as a class: beside 1 alone, or beside other negative labels."""
    if labels.dtype.kind == "O":
        return np.array([label is None or label == UNLABELLED for label in labels], bool)
    if labels.dtype.kind == "U":  # An index file's labels are text.
        is_a_class = "-2" in labels or np.isin(labels, ("-1", "1", "+1")).all()
        return np.zeros(len(labels), bool) if is_a_class else np.asarray(labels == str(UNLABELLED))
    if labels.dtype.kind not in "if":
        return np.zeros(len(labels), bool)
    is_null = np.isnan(labels)
    known = labels[~is_null]
    is_a_class = known.min(initial=0) < UNLABELLED or np.isin(known, (-1, 1)).all()
    return np.asarray(is_null if is_a_class else is_null | (labels == UNLABELLED))


def has_unlabelled_samples(dataset: object, labels: NDArray[Any] | None) -> bool:
    labels = labels_of(dataset) if labels is None else np.asarray(labels)
    return labels is not None and labels.ndim == 1 and bool(_has_no_label(labels).any())


def class_numbers(dataset: Indexed, labels: NDArray[Any] | None, sampler: object) -> Indices:
    """Each sample's class, numbered from 0. An unlabelled sample has -1."""
    name = type(sampler).__name__
    if labels is None and any(getattr(part, "target_transform", None) is not None for part in parts(dataset)):
        warn(
            f"{name} reads the dataset's labels as they are before its target_transform; "
            "if that merges or changes classes, pass the final ones as labels="
        )
    labels = labels_of(dataset) if labels is None else np.asarray(labels)
    if labels is None or labels.ndim != 1:
        raise ValueError(
            f"{name} needs one label a sample: pass labels=, or give {type(dataset).__name__} a `targets` attribute"
        )
    is_labelled = ~_has_no_label(one_each("labels", labels, dataset))
    numbers = np.full(len(labels), UNLABELLED, np.int64)
    numbers[is_labelled] = np.unique(labels[is_labelled], return_inverse=True)[1]
    return numbers
