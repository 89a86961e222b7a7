"""The base of our own sources, in which a cursor names any point of any epoch."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from lit_prefetch._loader.cursor_resume import CursorResume, SourceIdentity
from lit_prefetch._loader.position import EpochProgress, SeedAndRanks
from lit_prefetch._prefetch.source import Binding, Cursor, Item
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import FusingSource


class CursorSource(FusingSource):
    """A source whose every batch is a function of a seed and a cursor. Its states are cursors.

    A subclass defines ``capabilities``, ``length``, ``open``, ``close`` and ``identity``. It can then be resumed.
    """

    def __init__(self, seed_and_ranks: SeedAndRanks, progress: EpochProgress | None = None) -> None:
        self.seed_and_ranks = seed_and_ranks
        self.progress = progress or EpochProgress()
        self.fuse = True
        self.cache: ImageCache | None = None
        # Of the last batch that was delivered.
        self.batch_indices: list[Any] | None = None
        self.batch_padding = 0

    def __getstate__(self) -> dict[str, Any]:
        # A shallow copy of a loader must not share these with the original.
        return {**vars(self), "seed_and_ranks": copy.copy(self.seed_and_ranks), "progress": copy.copy(self.progress)}

    @abstractmethod
    def identity(self) -> SourceIdentity: ...

    def step_at(self, cursor: Cursor) -> int | None:
        """Return the step that goes with ``cursor.position`` at the present batch size, if there is one."""
        return None

    def order_hash(self, cursor: Cursor) -> int | None:
        """Return a hash of how an epoch begins, if its order may not come out the same a second time."""
        return None

    def only_gathers(self) -> bool:
        """Whether each batch is one indexing operation on memory."""
        return False

    def batches_of_indices(self) -> Iterator[list[Any]]:
        """Return this rank's batches in the next pass."""
        raise TypeError(f"{self.name} has no indices")

    def bind(self, binding: Binding) -> None:
        self.seed_and_ranks.bind(binding)

    def set_image_options(self, fuse: bool, cache: ImageCache | None) -> None:
        self.fuse = fuse
        self.cache = cache

    def deliver(self, item: Item | None) -> None:
        if item is None:
            self.progress.end_pass()
            return
        self.progress.advance(item.state)
        self.batch_indices = item.indices
        self.batch_padding = item.padding

    def resumable(self) -> CursorResume:
        return CursorResume(self)
