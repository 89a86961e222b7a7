"""A dataset together with what a loader has worked out about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lit_prefetch._core.batch_reader import BatchReader


@dataclass(frozen=True)
class DatasetEntry:
    dataset: Any
    # The user's or the dataset's own. `None` stands for default collation.
    collate_fn: Callable[[Any], Any] | None
    reader: BatchReader
    # Whether the dataset and its collation run no code of a user's.
    is_built_in: bool
    is_thread_safe: bool
    # Whether the dataset loads each batch in its own `__getitems__`.
    uses_getitems: bool
    # Whether the reader's `prefetch` does anything.
    prefetches: bool
    # If its images can travel as files: it takes a batch's packer, and returns what to index in the dataset's place.
    sending_files: Callable[[Any], Any] | None = None
