"""The iterator of a user's loader, started at the moment when stock code would start it."""

from collections.abc import Callable, Iterator
from typing import Any

from lit_prefetch._sources.replaying.recording import Recording


class OwnIterator:
    """``iter(loader)``, called once, when it is first needed.

    The moment matters: ``iter`` draws from torch's generator, and reads the loader's epoch and state.
    """

    def __init__(self, start: Callable[[], tuple[Iterator[Any], Recording | None]]) -> None:
        self._start = start
        self._iterator: Iterator[Any] | None = None
        # Set with the iterator, if the pass can be resumed by replaying it.
        self.recording: Recording | None = None

    def get(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator, self.recording = self._start()
        return self._iterator
