"""What users see of our loaders, and the one place where a loader's source is chosen."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import SequentialSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.traits import KeptOn
from lit_prefetch._loading.cursor_source import CursorSource
from lit_prefetch._loading.foreign import ForeignSource
from lit_prefetch._loading.source import BatchSource, PassRequest


class _EpochSetter(SequentialSampler):
    """What ``loader.sampler`` is, for code that calls ``loader.sampler.set_epoch``, as Lightning does.

    It is a ``SequentialSampler`` because ``overfit_batches`` tries to rebuild a loader with any other.
    """

    def __init__(self, dataset: Any, source: CursorSource) -> None:
        self.data_source, self._source = dataset, source

    def set_epoch(self, epoch: int) -> None:
        self._source.pin_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        raise TypeError("a Loader's order is not in `sampler`; read `loader.batch_indices` after each batch")


class EpochLoader:
    """A loader whose every batch is a function of a seed and a cursor."""

    dataset: Any = None
    batch_sampler: Any = None
    batch_indices = KeptOn[list[Any] | None]("_source")
    batch_padding = KeptOn[int]("_source")
    rank, world_size = KeptOn[int]("_source.coordinates"), KeptOn[int]("_source.coordinates")
    seed = KeptOn[int]("_source.coordinates")

    def __init__(self, source: CursorSource) -> None:
        self._source = source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": copy.copy(self._source)}

    @property
    def sampler(self) -> _EpochSetter:
        return _EpochSetter(self.dataset, self._source)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it."""
        self._source.set_epoch(epoch)

    def __len__(self) -> int:
        if (steps := self._source.steps(self._source.upcoming().epoch)) is None:
            raise TypeError(f"this {type(self).__name__} has no length")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # A generator, so an iterator that is never advanced takes no epoch.
        items = self._source.open(PassRequest(self._source.begin()))
        try:
            for item in items:
                self._source.deliver(item)
                yield item.data
        finally:
            close(items)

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
    return loader._source if isinstance(loader, EpochLoader) else ForeignSource(loader)
