"""Find out in a worker process whether a user's code needs one.

A worker has its own copy of the dataset. Code that edits its data in place, keeps a counter or opens a file on first
use relies on that, often unknowingly. In the main process it would give other samples, or spoil later workers.
"""

import io
from collections import deque
from collections.abc import Collection, Sized
from types import ModuleType
from typing import Any, TypeGuard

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

# A larger container or array is compared only at the batch's rows.
_MOST_ITEMS = 256
_MOST_BYTES = 32 << 20
_MOST_NUMBERS = 10_000
_MOST_VALUES = 20_000
_NEVER_CHANGE = (str, bytes, int, float, np.generic, type(None), type, ModuleType)


class _CannotCompare(Exception):
    """There is too much data, and no telling which of it the batch reads."""


def _never_changes(value: object) -> bool:
    return all(map(_never_changes, value)) if type(value) is tuple else isinstance(value, _NEVER_CHANGE)


def _is_short_list_of_numbers(value: object) -> TypeGuard[list[float]]:
    """A list of tokens is compared as one value."""
    return isinstance(value, list) and len(value) <= _MOST_NUMBERS and set(map(type, value)) <= {int, float}


class SideEffects:
    """Make it before a batch loads, and ask ``were_found`` afterwards. What cannot be checked counts as found."""

    def __init__(self, entry: DatasetEntry, indices: list[Any]) -> None:
        self._groups = group_by_part(entry.dataset, range(len(indices)), indices)
        self._held = list(held_by([entry.dataset, entry.collate_fn, *(part for part, _ in self._groups)]))
        # These are kept so that no new object gets one of their ids.
        self._seen: list[object] = []
        self._has_read_worker_info = False
        on_worker_info_read(("id", "num_workers", "seed"), self._note_worker_info_read)
        # Each worker has its own position in a generator or a file, and one batch may not show that it is used.
        has_position = Generators.among(self._held).names or any(isinstance(value, io.IOBase) for value in self._held)
        self._before = None if has_position else self._try_state()

    def were_found(self) -> bool:
        return self._before is None or self._has_read_worker_info or self._try_state() != self._before

    def _note_worker_info_read(self) -> None:
        self._has_read_worker_info = True

    def _try_state(self) -> list[object] | None:
        try:
            return self._state()
        except Exception:  # A user's objects may raise anything, and that must not fail the batch.
            return None

    def _state(self) -> list[object]:
        """Return what changes if any of the objects in reach is replaced or edited."""
        state: list[object] = []
        waiting = deque(self._held)
        visited: set[int] = set()
        while waiting:
            if len(state) > _MOST_VALUES:
                raise _CannotCompare
            value = waiting.popleft()
            self._seen.append(value)
            state.append(id(value))
            if id(value) not in visited and not _never_changes(value):
                visited.add(id(value))
                state.append(self._content_of(value))
                waiting.extend(self._inside(value))
        return state

    def _content_of(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return edit_count(value)
        if isinstance(value, np.ndarray):
            return self._hash_of(value)
        if _is_short_list_of_numbers(value):
            return tuple(value)
        return len(value) if isinstance(value, list | dict | set | deque) else None

    def _hash_of(self, array: NDArray[Any]) -> int | None:
        is_shared_by_workers = isinstance(array, np.memmap) and array.mode in ("r+", "w+")
        if not array.flags.writeable or is_shared_by_workers:
            return None
        if array.nbytes > _MOST_BYTES:
            array = array[self._rows_in(array)]
        return xxhash.xxh3_64_intdigest(array.tobytes())

    def _inside(self, value: object) -> Collection[object]:
        if isinstance(value, np.ndarray):
            return self._items_in(value.ravel()) if value.dtype == object else []
        if isinstance(value, list | tuple | dict):
            return [] if _is_short_list_of_numbers(value) else self._items_in(value)
        if isinstance(value, torch.Tensor) or lightning_internals.is_trainer(value):
            return []
        return neighbours(value)

    def _items_in(self, container: Any) -> Collection[object]:
        items = container.values() if isinstance(container, dict) else container
        if len(container) <= _MOST_ITEMS:
            return list(items)
        if _never_changes(next(iter(items))):  # Such as paths, labels or a vocabulary.
            return []
        if isinstance(container, dict):
            raise _CannotCompare
        return [container[row] for row in self._rows_in(container)[:_MOST_ITEMS]]

    def _rows_in(self, container: Sized) -> list[Any]:
        """A container that is as long as a dataset is taken to hold its rows."""
        matches = [inner for part, inner in self._groups if isinstance(part, Sized) and len(part) == len(container)]
        if not matches:
            raise _CannotCompare
        return [index for inner in matches for index in inner.values()]
