"""What a sampler or a stream remembers from pass to pass, such as a counter or a list that it shuffles in place."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils.object_graph import own_attributes, reachable

# The attributes of each object, by the object's class and its number among the objects of that class.
Memory = dict[str, dict[str, object]]

_SCALARS = {type(None), bool, int, float, str, bytes}
_EPOCH = {"epoch", "_epoch"}
# A larger array holds the data itself.
_MAX_ARRAY_BYTES = 64 << 20


class _NotPlain(Exception):
    pass


def _encode(value: Any) -> object:
    """Return a copy that compares with ``==`` and loads with ``weights_only=True``."""
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        is_flat = set(map(type, value)) <= _SCALARS
        return type(value)(value if is_flat else map(_encode, value))
    if isinstance(value, dict):
        return {"dict": _encode(list(value.items()))}
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) is torch.Tensor:
        return {"tensor": _encode(value.numpy())}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _MAX_ARRAY_BYTES:
        return {"array": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    raise _NotPlain


def _decode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return dict(_decode(value["dict"]))
    if "tensor" in value:
        return torch.from_numpy(_decode(value["tensor"]))
    return np.frombuffer(value["array"], value["dtype"]).reshape(value["shape"]).copy()


def _owners(loader: object) -> Iterator[tuple[str, object]]:
    """Yield the samplers, streams and wrappers in a loader, and any part that counts epochs.

    Each comes with a name. Map-style data is left out.
    """
    inner_loaders = [value for value in reachable([loader], _is_end) if isinstance(value, DataLoader)]
    data = {id(inner.dataset) for inner in inner_loaders if not isinstance(inner.dataset, IterableDataset)}
    counts: Counter[str] = Counter()
    for value in reachable([loader], lambda value: id(value) in data or _is_end(value)):
        remembers = _is_iterable(value) or not _EPOCH.isdisjoint(own_attributes(value))
        if remembers and id(value) not in data and not _is_end(value) and type(value) is not DataLoader:
            kind = type(value).__name__
            yield f"{kind} {counts[kind]}", value
            counts[kind] += 1


def _is_iterable(value: object) -> bool:
    return hasattr(type(value), "__iter__") and hasattr(value, "__dict__")


def _is_end(value: object) -> bool:
    return isinstance(value, torch.nn.Module) or lightning_internals.is_trainer(value)


def _plain_attributes(owner: object, dataset: object) -> dict[str, object]:
    if not _is_iterable(owner):  # Such as a stage that shuffles. Its other attributes may stand for an open file.
        return {name: value for name, value in own_attributes(owner).items() if name in _EPOCH and type(value) is int}
    attributes = {}
    for name, value in list(vars(owner).items()):
        if value is not dataset:
            # Torch raises TypeError or RuntimeError for a tensor that numpy cannot hold.
            with suppress(_NotPlain, TypeError, RuntimeError):
                attributes[name] = _encode(value)
    return attributes


class _FirstSeen(NamedTuple):
    owner: object
    attributes: dict[str, object]


class SamplerMemory:
    """Keeps only the attributes that have changed during the run, so the others follow the resuming script."""

    def __init__(self) -> None:
        self._first_seen: dict[str, _FirstSeen] = {}

    def capture(self, loader: object) -> Memory:
        memory = {}
        for name, owner in _owners(loader):
            now = _plain_attributes(owner, getattr(loader, "dataset", None))
            if name not in self._first_seen or self._first_seen[name].owner is not owner:
                self._first_seen[name] = _FirstSeen(owner, now)
            first = self._first_seen[name].attributes
            changes = {key: value for key, value in now.items() if key not in first or first[key] != value}
            if changes:
                memory[name] = changes
        return memory

    def restore(self, loader: object, memory: Memory) -> None:
        self.capture(loader)  # The next checkpoint must hold these changes too.
        for name, owner in list(_owners(loader)):
            for key, stored in memory.get(name, {}).items():
                value = _decode(stored)
                present = vars(owner).get(key)
                if isinstance(present, dict) and isinstance(value, dict):  # It may be a defaultdict.
                    present.clear()
                    present.update(value)
                else:
                    vars(owner)[key] = value
