"""Tell apart the things that a DataModule's split may be."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lit_prefetch._adapters import libraries
from lit_prefetch._loader.epochs import EpochLoader
from lit_prefetch._prefetcher import Prefetcher
from lit_prefetch._utils.errors import warn

# By the trainer's method.
SPLITS_OF = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_SAMPLE_TYPES = (torch.Tensor, np.ndarray, np.generic, str, bytes, Mapping, list, tuple)


def is_factory(value: object) -> bool:
    return isinstance(value, type) or (callable(value) and not is_dataset(value) and not hasattr(value, "__iter__"))


def is_dataset(value: object) -> bool:
    """Whether this is a dataset. Any other iterable is a ready loader."""
    if libraries.is_web_loader(value):
        return False
    return isinstance(value, Dataset) or hasattr(type(value), "__getitem__")


def _is_list(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple) or libraries.is_config_list(value)


def _is_surely_a_source(value: object) -> bool:
    loader = isinstance(value, Dataset | DataLoader | EpochLoader | Prefetcher | Iterator)
    return (
        loader or hasattr(type(value), "__getitems__") or inspect.isroutine(value) or isinstance(value, type | partial)
    )


def _is_source(value: object) -> bool:
    """Whether this is a dataset, a loader or a factory, and not a single sample.

    Samples such as graphs and table rows have ``keys``, and arrays have ``__array__``.
    """
    if _is_surely_a_source(value):
        return True
    if isinstance(value, _SAMPLE_TYPES) or any(hasattr(type(value), name) for name in ("keys", "__array__")):
        return False
    return is_factory(value) or hasattr(value, "__iter__") or (is_dataset(value) and hasattr(value, "__len__"))


def _is_column(value: object) -> TypeGuard[Sized]:
    samples = _is_list(value) and not all(map(_is_source, value))
    return not _is_surely_a_source(value) and (samples or isinstance(value, range) or hasattr(type(value), "__array__"))


def check(name: str, split: object) -> None:
    """Refuse a split that has two meanings with different data, and say what was assumed of a doubtful one."""
    if isinstance(split, Mapping) and not isinstance(split, Dataset):
        columns = [value for value in split.values() if _is_column(value)]
        if len(columns) > 1 and len(set(map(len, columns))) < len(columns):
            raise ValueError(
                f"{name} has the keys {list(split)}, which may be columns of one table or separate sources. For "
                "columns, pass torch.utils.data.StackDataset(**columns); for sources, make each a Dataset or a Loader."
            )
        for key, value in split.items():
            check(f"{name}[{key!r}]", value)
    elif _is_list(split) and split and all(map(_is_source, split)) and not all(map(_is_surely_a_source, split)):
        warn(
            f"{name} is a list of {type(split[0]).__name__}, and each is taken for a source. If they are samples, "
            "pass Subset(samples, range(len(samples))); to confirm, derive their class from Dataset."
        )


def map_split(function: Callable[[Any, tuple[Any, ...]], Any], split: object, path: tuple[Any, ...] = ()) -> Any:
    """Apply ``function`` to each source and its path. A list of anything else is a dataset of samples."""
    if isinstance(split, Mapping) and not isinstance(split, Dataset):
        return {name: map_split(function, value, (*path, name)) for name, value in split.items()}
    if _is_list(split) and split and all(map(_is_source, split)):
        return [map_split(function, value, (*path, number)) for number, value in enumerate(split)]
    return function(split, path)


def built(split: object) -> Any:
    """``split`` with each function in it replaced by what it returns."""
    return map_split(lambda value, _: built(value()) if is_factory(value) else value, split)


def sources_of(split: object) -> list[object]:
    sources: list[object] = []
    map_split(lambda source, _: sources.append(source), split)
    return sources


def dataset_lengths(split: object) -> list[int]:
    """Return the length of each dataset in a split that has one."""
    return [len(source) for source in sources_of(split) if isinstance(source, Sized) and is_dataset(source)]
