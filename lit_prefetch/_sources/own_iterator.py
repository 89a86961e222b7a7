"""The iterator of a user's loader, started at the moment when stock code would start it."""

from collections.abc import Callable, Iterator
from typing import Any


class OwnIterator:
    """``iter(loader)``, called once, when it is first needed.

    The moment matters: ``iter`` draws from torch's generator, and reads the loader's epoch and state.
    """

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start
        self._iterator: Iterator[Any] | None = None

    def get(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = self._start()
        return self._iterator
