"""What users see of our loaders, and the one place where a loader's source is chosen."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import SequentialSampler

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._prefetch.source import Cursor, Item, PassRequest
from lit_prefetch._user_loader.source import UserSource
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.traits import Forwarded
from lit_prefetch.images._fusing.loader_fusing import FusingSource


class SamplerView(SequentialSampler):
    """Stands for a sampler of ours, for code that asks ``loader.sampler`` for its length or sets its epoch.

    It is a ``SequentialSampler`` because ``overfit_batches`` tries to rebuild a loader with any other.
    """

    def __init__(self, dataset: Any, source: CursorSource) -> None:
        self.data_source = dataset
        self._source = source

    def set_epoch(self, epoch: int) -> None:
        self._source.progress.set_sampler_epoch(epoch)

    def __len__(self) -> int:
        return sum(map(len, self._source.batches_of_indices()))

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self._source.batches_of_indices() for index in batch)


class _Batches(Iterator[Any]):
    """One pass. It takes its epoch at its first ``next``, and can go on after a batch's error."""

    def __init__(self, loader: "EpochLoader", source: CursorSource) -> None:
        self._loader = loader
        self._source = source
        self._items: Iterator[Item] | None = None
        self._failed = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._failed:
            raise RuntimeError("this pass of the loader has failed and cannot go on; start a new one")
        try:
            item = self._first_item() if self._items is None else next(self._items, None)
        except BaseException:
            self._failed = True
            raise
        if item is None:
            self._source.deliver(None)
            self._source.release()
            raise StopIteration
        item.raise_error()
        self._source.deliver(item)
        return item.data

    def _first_item(self) -> Item | None:
        is_rest_of_a_pass = self._source.progress.goes_on_inside_pass
        self._items = self._source.open(PassRequest(self._first_cursor()))
        item = next(self._items, None)
        return self._first_item() if item is None and is_rest_of_a_pass else item

    def _first_cursor(self) -> Cursor:
        cursor = self._source.resumable().begin_pass()
        return cursor._replace(epoch=0) if lightning_internals.is_fetching_to_overfit() else cursor

    def close(self) -> None:
        items = self._items
        self._items = iter(())
        close(items)


class EpochLoader:
    """A loader whose every batch is a function of a seed and a cursor."""

    dataset: Any = None
    batch_indices = Forwarded[list[Any] | None]("_source")
    batch_padding = Forwarded[int]("_source")
    rank = Forwarded[int]("_source.seed_and_ranks")
    world_size = Forwarded[int]("_source.seed_and_ranks")
    seed = Forwarded[int]("_source.seed_and_ranks")

    def __init__(self, source: CursorSource) -> None:
        self._source = source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": copy.copy(self._source)}

    @property
    def sampler(self) -> Any:
        return SamplerView(self.dataset, self._source)

    @property
    def batch_sampler(self) -> Any:
        return None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it."""
        self._source.resumable().set_epoch(epoch)

    def __len__(self) -> int:
        source = self._source
        steps = source.length(source.progress.current_epoch(source.length))
        if steps is None:
            raise TypeError(f"this {type(self).__name__} has no length")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        return _Batches(self, self._source)

    def state_dict(self) -> dict[str, Any]:
        """The point after the last batch handed over. It is the same on every rank."""
        return self._source.resumable().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from ``state``. What cannot be kept exact is named in a warning."""
        self._source.resumable().load_state_dict(state)

    def close(self) -> None:
        """End the workers. The next pass starts new ones."""
        self._source.close()


def source_of(loader: Iterable[Any]) -> FusingSource:
    """Return the source of one of our loaders, or a new one for any other iterable."""
    # A subclass with an `__iter__` of its own needs that to run, so it counts as a user's loader.
    if isinstance(loader, EpochLoader) and type(loader).__iter__ is EpochLoader.__iter__:
        return loader._source
    return UserSource(loader)
