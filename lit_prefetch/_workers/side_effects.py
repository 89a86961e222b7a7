"""Find out in a worker process whether a user's code needs one.

A worker has its own copy of the dataset. Code that edits its data in place, keeps a counter or opens a file on first
use relies on that, often unknowingly. In the main process it would give other samples, or spoil later workers.
"""

import io
from collections import deque
from collections.abc import Collection, Sized
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.torch_internals import edit_count, on_worker_info_read
from lit_prefetch._core.dataset_parts import group_by_part
from lit_prefetch._core.generators import Generators
from lit_prefetch._core.reach import neighbours
from lit_prefetch._workers.entry import DatasetEntry
from lit_prefetch._workers.seeding import held_by

# Of a longer container only the batch's own rows are compared, and at most this many.
_MOST_ITEMS = 64
# The same for a larger array, but with all rows of the batch.
_MOST_BYTES = 32 << 20
_MOST_VALUES = 20_000
_NEVER_CHANGE = (str, bytes, int, float, type(None), type, ModuleType)


def _is_list_of_objects(array: NDArray[Any]) -> bool:
    return array.dtype == object and array.ndim == 1


class SideEffects:
    """Make it before a batch loads, and ask ``were_found`` afterwards."""

    def __init__(self, entry: DatasetEntry, indices: list[Any]) -> None:
        groups = group_by_part(entry.dataset, range(len(indices)), indices)
        # A container that is as long as a dataset is taken to hold its rows.
        self._rows_by_length: dict[int, list[Any]] = {}
        for part, inner in groups:
            if isinstance(part, Sized):
                size = len(part)
                rows = [row for row in inner.values() if isinstance(row, int | np.integer) and 0 <= row < size]
                self._rows_by_length.setdefault(size, []).extend(rows)
        self._held = list(held_by([entry.dataset, entry.collate_fn, *(part for part, _ in groups)]))
        # Each worker has its own position in a generator or a file, and one batch may not show that it is used.
        has_file = any(isinstance(value, io.IOBase) for value in self._held)
        self._is_in_doubt = has_file or bool(Generators.among(self._held).names)
        on_worker_info_read(("id", "num_workers", "seed"), self._doubt)
        # These are kept so that no new object gets one of their ids.
        self._seen: list[object] = []
        self._before = self._state()

    def were_found(self) -> bool:
        return self._state() != self._before or self._is_in_doubt

    def _doubt(self) -> None:
        self._is_in_doubt = True

    def _state(self) -> list[object]:
        """Return what changes if any of the objects in reach is replaced or edited."""
        state: list[object] = []
        waiting = deque(self._held)
        visited: set[int] = set()
        while waiting and len(state) < _MOST_VALUES:
            value = waiting.popleft()
            self._seen.append(value)
            state.append(id(value))
            if id(value) not in visited and not isinstance(value, _NEVER_CHANGE):
                visited.add(id(value))
                state.append(self._content_of(value))
                waiting.extend(self._inside(value))
        return state

    def _content_of(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return edit_count(value)
        if isinstance(value, np.ndarray):
            return self._hash_of(value)
        return len(value) if isinstance(value, list | dict | set | deque) else None

    def _hash_of(self, array: NDArray[Any]) -> int | None:
        if not array.flags.writeable:
            return None
        if array.ndim and len(array) in self._rows_by_length:
            array = array[self._rows_by_length[len(array)]]
        elif array.nbytes > _MOST_BYTES:
            self._doubt()
            return None
        return xxhash.xxh3_64_intdigest(array.tobytes())

    def _inside(self, value: object) -> Collection[object]:
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and _is_list_of_objects(value)):
            if len(value) <= _MOST_ITEMS:
                return list(value)
            return [value[row] for row in self._rows_by_length.get(len(value), [])[:_MOST_ITEMS]]
        if isinstance(value, torch.Tensor | np.ndarray) or lightning_internals.is_trainer(value):
            return []
        return neighbours(value)
