"""What a loader can learn about a dataset without loading from it."""

import bisect
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from lit_prefetch._adapters.torch_internals import edit_count
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch._core.overrides import method_of
from lit_prefetch._core.traits import has_trait
from lit_prefetch.datasets.base import BuiltIn
from lit_prefetch.datasets.image_records import ImageRecords, image_reader

Sources = Mapping[str | None, Any]


def is_stream(dataset: object) -> bool:
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or not indexed


def parts(dataset: object) -> Iterator[Any]:
    """A dataset, and all those inside it if it is a ``Subset`` or a ``ConcatDataset``."""
    yield dataset
    inside = [dataset.dataset] if isinstance(dataset, Subset) else []
    for inner in dataset.datasets if isinstance(dataset, ConcatDataset) else inside:
        yield from parts(inner)


def hooks(dataset: object, name: str) -> list[Any]:
    """The methods of that name on the dataset and on its parts."""
    return [hook for part in parts(dataset) if callable(hook := getattr(part, name, None))]


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The innermost dataset that holds a sample, and its index there."""
    while True:
        if not isinstance(index, int | np.integer) or index < 0:  # Any other is for the dataset to make sense of.
            return dataset, index
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
            index = int(index) if isinstance(index, torch.Tensor) and not index.ndim else index
        elif type(dataset) is ConcatDataset:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = (dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
        else:
            return dataset, index


def runs(dataset: object, rows: range, indices: list[Any], longest: int) -> Iterator[tuple[Any, dict[int, Any]]]:
    """The rows grouped by their innermost dataset, each with its index there. ``None`` stands for a wrong index."""
    groups: dict[int, tuple[Any, list[tuple[int, Any]]]] = {}
    pairs = list(zip(rows, indices, strict=True))
    if type(dataset) not in (Subset, ConcatDataset):
        groups[0], pairs = (dataset, pairs), []
    for row, index in pairs:
        try:
            inner, place = locate(dataset, index)
        except (IndexError, KeyError, TypeError):
            inner, place = None, index
        groups.setdefault(id(inner), (inner, []))[1].append((row, place))
    for inner, places in groups.values():
        for first in range(0, len(places), longest):
            yield inner, dict(places[first : first + longest])


def loads_in_batches(dataset: object) -> bool:
    # Subset has a __getitems__ of its own, which loads one by one unless the dataset inside has one.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return False
    return callable(getattr(dataset, "__getitems__", None))


def all_parts_have(dataset: object, trait: str) -> bool:
    """Whether all of a dataset's code is declared ``thread_safe``, or is ``known_code``."""
    return all(
        type(part) in (Subset, ConcatDataset, TensorDataset) or has_trait(part, trait) for part in parts(dataset)
    )


def sample_path(dataset: Any, index: object) -> str | None:
    with suppress(Exception):  # This serves an error message, and must not raise another in its place.
        dataset, index = locate(dataset, index)
        if hasattr(dataset, "sample_path"):
            return str(dataset.sample_path(index))
        for name in ("samples", "imgs", "paths", "files", "filenames"):
            if hasattr(dataset, name):
                entry = getattr(dataset, name)[index]
                entry = entry[0] if isinstance(entry, tuple) else entry
                if isinstance(entry, str) or hasattr(entry, "__fspath__"):
                    return str(entry)
    return None


def fingerprint(dataset: Any) -> str:
    """Tells a checkpoint's dataset from another: by length, and for the built-in ones by their samples."""
    if is_stream(dataset) or not isinstance(dataset, Sized):
        return type(dataset).__name__
    marks = [method_of(part, BuiltIn.fingerprint)().encode() for part in parts(dataset) if isinstance(part, BuiltIn)]
    marks += [_index_bytes(part.indices) for part in parts(dataset) if isinstance(part, Subset)]
    return f"{type(dataset).__name__} of {len(dataset)}" + (f" ({digest(*marks)})" if marks else "")


def appearance(value: object, depth: int = 4) -> Any:
    """A shallow picture of an object, which changes when code sets an attribute on it or on its transforms.

    Workers and batches that were made before such a change are stale.
    """
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return id(value), edit_count(value)
    if isinstance(value, list | tuple | dict):
        # Settings and lists of transforms are looked into. Not so a log or a cache, which loading itself fills.
        if not depth or not 0 < len(value) <= 32:
            return id(value)
        if isinstance(value, dict):
            settings = all(isinstance(key, str) and key.isidentifier() for key in list(value))
            return [appearance(item, depth - 1) for item in list(value.values())] if settings else id(value)
        settings = isinstance(value, tuple) or all(callable(item) or isinstance(item, Dataset) for item in value[:])
        return [appearance(item, depth - 1) for item in value[:]] if settings else id(value)
    public = {name: item for name, item in getattr(value, "__dict__", {}).copy().items() if name[:1] != "_"}
    if not depth or isinstance(value, type):
        return id(value)
    return id(value), {name: appearance(item, depth - 1) for name, item in public.items()}


def check_classes(datasets: Iterable[object]) -> None:
    """A split that lacks a class numbers the others differently, unless it is told the classes."""
    found = [
        known
        for data in datasets
        for part in parts(data)
        if isinstance(known := getattr(part, "class_to_idx", None), dict)
    ]
    for few, all_ in itertools.permutations({id(known): known for known in found}.values(), 2):
        if few.keys() < all_.keys() and (name := next((n for n in few if few[n] != all_[n]), None)) is not None:
            raise DataError(
                f"the class {name!r} has the label {all_[name]} in one split and {few[name]} in another, which lacks "
                f"{sorted(all_.keys() - few.keys())[:5]}; build it as ImageFolder(..., classes=train.classes)"
            )


def contents(dataset: object) -> list[object]:
    """Checksums of the arrays in known code that a user may fill in place, which ``appearance`` cannot see."""
    arrays = [_index_bytes(part.indices) for part in parts(dataset) if isinstance(part, Subset)]
    readers = [image_reader(part) for part in parts(dataset) if isinstance(part, ImageRecords)]
    targets = (vars(reader.records).get("targets") for reader in readers)
    sums = [zlib.crc32(data) for data in (*arrays, *(_index_bytes(t) for t in targets if t is not None))]
    return [*sums, *((appearance(reader.records), id(reader.cache)) for reader in readers)]


def _index_bytes(indices: Any) -> bytes:
    try:
        array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
    except ValueError:  # Keys of different shapes.
        array = np.empty(0, object)
    return array.tobytes() if array.dtype.kind in "biuf" else repr(list(indices)).encode()
