"""Loaders without workers that share a dataset take turns at it, as they would on one thread."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lit_prefetch._core import dataset_parts
from lit_prefetch._core.reach import own_attributes

# A dataset's own `dataset` attribute may lead in a circle.
_MOST_LEVELS = 8


def _datasets(loader: object) -> Iterator[object]:
    owner = loader
    for level in range(_MOST_LEVELS):
        owner = own_attributes(owner).get("dataset") if level else getattr(owner, "dataset", None)
        if owner is None:
            return
        yield from dataset_parts.parts(owner)


class DatasetLocks:
    def __init__(self) -> None:
        # By the id of a dataset.
        self._locks: dict[int, threading.RLock] = {}

    def for_loader(self, loader: object) -> AbstractContextManager[Any]:
        """Return the lock to hold while a batch of this loader is read."""
        ids = [] if getattr(loader, "num_workers", 0) else [id(dataset) for dataset in _datasets(loader)]
        if not ids:
            return nullcontext()
        existing = [self._locks[key] for key in ids if key in self._locks]
        lock = existing[0] if existing else threading.RLock()
        self._locks.update(dict.fromkeys(ids, lock))
        return lock
