"""A pass that the user starts during a run, as in ``next(iter(trainer.train_dataloader))``."""

from collections.abc import Iterator
from typing import Any

from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import PassRequest
from lit_prefetch._sources.item import Item


class Peek(Iterator[Item]):
    """Gives what the loader would give without us. It reads nothing ahead, and leaves the loop's own pass alone."""

    def __init__(self, reader: Reader, request: PassRequest) -> None:
        self._reader = reader
        self._request = request
        self._items: Iterator[Item] | None = None

    def __next__(self) -> Item:
        reader = self._reader
        if reader.shared_pipeline is not None:  # It holds the next batches of a one-shot source.
            return next(reader.shared_pipeline)
        with reader.options.lock:
            if self._request.iterator is not None:
                return _next_item(self._request.iterator.get())
            if self._items is None:
                self._items = reader.source.open(self._request)
            return next(self._items)


def _next_item(batches: Iterator[Any]) -> Item:
    try:
        return Item(next(batches))
    except StopIteration:
        raise
    except Exception as error:
        return Item(None, error=error)
