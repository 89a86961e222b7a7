"""``Pass``: the outermost iterator, which a user or Lightning holds."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.item import Item
from lit_prefetch._sources.own_iterator import OwnIterator


class Chain(NamedTuple):
    """The stages of a pass. Each takes its items from the one before."""

    last_stage: Iterator[Item]
    # The stage that has the threads, if there are any.
    read_ahead: ReadAhead | None = None


class Pass(Iterator[Any]):
    """One iteration over a loader. It builds its chain at the first ``next``, and turns items into batches.

    With ``defer_iter``, even ``iter(loader)`` waits for the first batch.
    """

    def __init__(self, reader: Reader, *, defer_iter: bool = False) -> None:
        self._chain: Chain | None = None
        self._is_closed = False
        iterators = reader.source.own_iterators()
        self._own_iterator = None if iterators is None else iterators.new_iterator()
        reader.add_pass(self)
        if self._own_iterator is not None and not defer_iter:
            self._own_iterator.get()

    @abstractmethod
    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain: ...

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        try:
            if self._chain is None:
                self._chain = self._build_chain(self._own_iterator)
            item = next(self._chain.last_stage)
        except TimeoutError:
            raise  # The batch is still on its way, so the caller may ask again.
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._read_ahead is not None:
                self._read_ahead.stop()
            self.close()
            raise
        # If this batch has failed, the caller may still want the next.
        return item.batch()

    @property
    def _read_ahead(self) -> ReadAhead | None:
        return None if self._chain is None else self._chain.read_ahead

    def interrupt(self) -> None:
        """Drop what was read ahead. A later ``next`` goes on with the loader's same iterator."""
        if self._read_ahead is not None:
            self._read_ahead.drop_pipeline()

    def close(self) -> None:
        self.interrupt()
        self._is_closed = True
        self._chain = None
        self._own_iterator = None
