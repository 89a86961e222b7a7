"""Tell apart the things that a DataModule's split may be."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_SAMPLE_TYPES = (torch.Tensor, np.ndarray, np.generic, str, bytes, Mapping, list, tuple)


def is_factory(value: object) -> bool:
    return isinstance(value, type) or (callable(value) and not is_dataset(value) and not hasattr(value, "__iter__"))


def is_dataset(value: object) -> bool:
    """As opposed to a ready loader, which is any other iterable."""
    return isinstance(value, Dataset) or hasattr(type(value), "__getitem__")


def _is_source(value: object) -> bool:
    if isinstance(value, _SAMPLE_TYPES):
        return False
    return (
        isinstance(value, Dataset)
        or is_factory(value)
        or hasattr(value, "__iter__")
        or (is_dataset(value) and hasattr(value, "__len__"))
    )


def map_split(function: Callable[[Any, tuple[Any, ...]], Any], split: object, path: tuple[Any, ...] = ()) -> Any:
    """Apply ``function`` to each source and its path. A list of anything else is a dataset of samples."""
    if isinstance(split, Mapping) and not isinstance(split, Dataset):
        return {name: map_split(function, value, (*path, name)) for name, value in split.items()}
    if isinstance(split, list | tuple) and split and all(map(_is_source, split)):
        return [map_split(function, value, (*path, number)) for number, value in enumerate(split)]
    return function(split, path)


def built(split: object) -> Any:
    """``split`` with each function in it replaced by what it returns."""
    return map_split(lambda value, _: built(value()) if is_factory(value) else value, split)
