"""What users see of our loaders, and the one place where a loader's source is chosen."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.utils.data import SequentialSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.traits import KeptOn
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.foreign import ForeignSource
from lit_prefetch._loading.source import BatchSource, Item, PassRequest


class SamplerView(SequentialSampler):
    """Stands for a sampler of ours, for code that asks ``loader.sampler`` for its length or sets its epoch.

    It is a ``SequentialSampler`` because ``overfit_batches`` tries to rebuild a loader with any other.
    """

    def __init__(self, dataset: Any, source: CursorSource) -> None:
        self.data_source, self._source = dataset, source

    def set_epoch(self, epoch: int) -> None:
        self._source.pin_epoch(epoch)

    def __len__(self) -> int:
        return sum(map(len, self._source.batches_of_indices()))

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self._source.batches_of_indices() for index in batch)


class _Batches(Iterator[Any]):
    """One pass. It takes its epoch at its first ``next``, and can go on after a batch's error."""

    def __init__(self, loader: "EpochLoader", source: CursorSource) -> None:
        self._loader, self._source = loader, source
        self._items: Iterator[Item] | None = None
        self._failed = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._failed:
            raise RuntimeError("this pass of the loader has failed and cannot go on; start a new one")
        self._failed = True
        if self._items is None:
            self._items = self._source.open(PassRequest(self._source.begin()))
        item, self._failed = next(self._items, None), False
        if item is not None:
            item.check()
        self._source.deliver(item)
        if item is None:
            self._source.release_wrappers()
            raise StopIteration
        return item.data

    def close(self) -> None:
        items, self._items = self._items, iter(())
        close(items)


class EpochLoader:
    """A loader whose every batch is a function of a seed and a cursor."""

    dataset: Any = None
    batch_indices = KeptOn[list[Any] | None]("_source")
    batch_padding = KeptOn[int]("_source")
    rank, world_size = KeptOn[int]("_source.coordinates"), KeptOn[int]("_source.coordinates")
    seed = KeptOn[int]("_source.coordinates")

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
        self._source.set_epoch(epoch)

    def __len__(self) -> int:
        if (steps := self._source.length()) is None:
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
        return self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from ``state``. What cannot be kept exact is named in a warning."""
        self._source.load_state_dict(state)

    def close(self) -> None:
        """End the workers. The next pass starts new ones."""
        self._source.close()


def source_of(loader: Iterable[Any]) -> BatchSource:
    """A subclass with an ``__iter__`` of its own wants that to run."""
    ours = isinstance(loader, EpochLoader) and type(loader).__iter__ is EpochLoader.__iter__
    return cast(EpochLoader, loader)._source if ours else ForeignSource(loader)
