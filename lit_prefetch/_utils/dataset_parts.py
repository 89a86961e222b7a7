"""Look inside a dataset without loading from it: through ``Subset`` and ``ConcatDataset``, down to its parts."""

import bisect
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset, TensorDataset

from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.traits import has_trait

UNLABELLED = -1
# Indexing one of these runs no user's code.
CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor)


# Where datasets usually keep their file names.
_PATH_LISTS = ("samples", "imgs", "paths", "files", "filenames")
_INTEGERS = (int, np.integer)


def is_stream(dataset: object) -> bool:
    """Whether the dataset is iterable-style, and not map-style."""
    has_index = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or not has_index


def parts(dataset: object) -> Iterator[Any]:
    """Yield the dataset, and all those inside it if it is a ``Subset`` or a ``ConcatDataset``."""
    yield dataset
    if isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from parts(inner)
    elif isinstance(dataset, Subset):
        yield from parts(dataset.dataset)


def open_parts(dataset: Any) -> list[Any]:
    """Return the datasets that ``locate`` can give. It does not look into a subclass of torch's containers."""
    if type(dataset) is ConcatDataset:
        return [part for inner in dataset.datasets for part in open_parts(inner)]
    return open_parts(dataset.dataset) if type(dataset) is Subset else [dataset]


def hooks(dataset: object, name: str) -> list[Any]:
    """Return the methods of that name on the dataset and on its parts."""
    found = [getattr(part, name, None) for part in parts(dataset)]
    return [hook for hook in found if callable(hook)]


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Return the innermost dataset that holds a sample, and its index there."""
    # Only the dataset can make sense of any other kind of index.
    while isinstance(index, _INTEGERS) and index >= 0:
        if type(dataset) is Subset:
            index = dataset.indices[index]  # type: ignore[index]
            if isinstance(index, torch.Tensor) and not index.ndim:
                index = int(index)
            dataset = dataset.dataset
        elif type(dataset) is ConcatDataset:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            if part:
                index = index - dataset.cumulative_sizes[part - 1]
            dataset = dataset.datasets[part]
        else:
            break
    return dataset, index


def items_at(container: Any, indices: Sequence[Any]) -> Sequence[Any]:
    """Look them up in one loop in C. The processor then waits for several places in memory at once."""
    found = operator.itemgetter(*indices)(container)
    return found if len(indices) > 1 else [found]


def getter(dataset: Any) -> Callable[[Any], Any]:
    """Return a function that loads the sample of an index."""
    if type(dataset) not in (Subset, ConcatDataset):
        return partial(operator.getitem, dataset)

    def get_from_part(index: object) -> object:
        part, inner_index = locate(dataset, index)
        return part[inner_index]

    return get_from_part


def group_by_part(dataset: object, rows: range, indices: Sequence[Any]) -> list[tuple[Any, dict[int, Any]]]:
    """Return each innermost dataset with its rows and their indices there. Wrong indices are grouped under ``None``."""
    if type(dataset) not in (Subset, ConcatDataset):
        return [(dataset, dict(zip(rows, indices, strict=True)))]
    groups: dict[int, tuple[Any, dict[int, Any]]] = {}
    for row, index in zip(rows, indices, strict=True):
        try:
            part, inner_index = locate(dataset, index)
        except (IndexError, KeyError, TypeError):
            part = None
            inner_index = index
        _, inner_indices = groups.setdefault(id(part), (part, {}))
        inner_indices[row] = inner_index
    return list(groups.values())


def reads_as(dataset: object, kind: type) -> bool:
    """Whether the dataset is of this class, or of a subclass that leaves reading its samples to the class."""
    if type(dataset) is kind:
        return "__getitems__" not in vars(dataset)
    if kind not in type(dataset).__mro__ or "__getitems__" in vars(dataset):
        return False
    names = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(kind, name, None) for name in names)


def has_getitems(dataset: object) -> bool:
    """Whether the dataset loads a whole batch in its own ``__getitems__``."""
    # Subset has one too, which loads one by one unless the dataset inside has one.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return False
    # That of StackDataset would skip a subclass's `__getitem__`.
    if isinstance(dataset, StackDataset) and type(dataset).__getitems__ is StackDataset.__getitems__:
        return type(dataset).__getitem__ is StackDataset.__getitem__
    return callable(getattr(dataset, "__getitems__", None))


def all_parts_have(dataset: object, trait: str) -> bool:
    """Whether all of a dataset's code has the trait. Torch's own containers have every trait."""
    containers = (Subset, ConcatDataset, TensorDataset)
    return all(type(part) in containers or has_trait(part, trait) for part in parts(dataset))


def sample_path(dataset: Any, index: object) -> str | None:
    """Return the file of a sample, if the dataset keeps it in one of the usual places."""
    with suppress(Exception):  # This serves an error message, and must not raise another in its place.
        dataset, index = locate(dataset, index)
        if hasattr(dataset, "sample_path"):
            return str(dataset.sample_path(index))
        for name in _PATH_LISTS:
            if hasattr(dataset, name):
                entry = getattr(dataset, name)[index]
                path = entry[0] if isinstance(entry, tuple) else entry
                if isinstance(path, str | os.PathLike):
                    return str(path)
    return None


def index_bytes(indices: Any) -> bytes:
    """Return a ``Subset``'s indices, or labels, as bytes to hash. Checkpoints hold the hash."""
    try:
        array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    except ValueError:  # Keys of different shapes.
        return repr(list(indices)).encode()
    return array.tobytes() if array.dtype.kind in "biuf" else repr(list(indices)).encode()


def _class_key(name: object) -> str:
    """The folder ``07`` and a table's 7 are one class."""
    text = str(name)
    return str(int(text)) if text.isascii() and text.isdigit() else text


def _numbering(class_to_idx: dict[Any, int]) -> dict[str, int]:
    by_key = {_class_key(name): label for name, label in class_to_idx.items()}
    tells_spellings_apart = len(by_key) < len(class_to_idx)
    return {str(name): label for name, label in class_to_idx.items()} if tells_spellings_apart else by_key


def check_classes(datasets: Iterable[object]) -> None:
    """Raise if one split's classes are all among another's, and it numbers them differently."""
    numberings = {}
    for dataset in datasets:
        for part in parts(dataset):
            class_to_idx = getattr(part, "class_to_idx", None)
            if isinstance(class_to_idx, dict):
                numberings[id(class_to_idx)] = _numbering(class_to_idx)
    for fewer, more in itertools.permutations(numberings.values(), 2):
        if not fewer.keys() <= more.keys():
            continue
        for name, label in fewer.items():
            if label != more[name]:
                lacking = sorted(more.keys() - fewer.keys())[:5]
                cause = f"which lacks {lacking}" if lacking else "which has its classes in another order"
                raise DataError(
                    f"the class {name!r} has the label {more[name]} in one split and {label} in another, {cause}; "
                    "build the other splits with classes=train.classes"
                )
