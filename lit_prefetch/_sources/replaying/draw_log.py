"""What it takes to make an iterator draw the same numbers a second time."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from lit_prefetch._core.generators import Generators, States, changed

T = TypeVar("T")

# It bounds the size of a checkpoint: an entry for torch's generator takes 5 kB.
MOST_ENTRIES = 128


class Draws(NamedTuple):
    # The number of a read, and the states that it began with.
    entries: tuple[tuple[int, States], ...] = ()
    # False once entries had to be dropped. The first and the latest ones are kept.
    is_complete: bool = True


class DrawLog:
    """Notes a generator's state before a read that draws from it, unless the reads before have left it in that state.

    So a shuffle takes one entry, and only an iterator that takes turns with the step at one generator takes many.
    The reads that ``earlier`` has an entry for begin with those states again.
    """

    def __init__(self, generators: Generators, earlier: Draws) -> None:
        self.draws = Draws(is_complete=earlier.is_complete)
        self._generators = generators
        self._earlier = dict(earlier.entries)
        self._reads = 0
        self._left_in: States = {}

    def read(self, next_value: Callable[[], T]) -> T:
        number = self._reads
        self._reads += 1
        self._generators.restore(self._earlier.pop(number, {}))
        before = self._generators.capture()
        try:
            return next_value()
        finally:
            self._note(number, before, self._generators.capture())

    def _note(self, number: int, before: States, after: States) -> None:
        entry = {}
        for name in changed(before, after):
            if before[name] != self._left_in.get(name):
                entry[name] = before[name]
            self._left_in[name] = after[name]
        if not entry:
            return
        entries = (*self.draws.entries, (number, entry))
        if len(entries) > MOST_ENTRIES:
            self.draws = Draws((entries[0], *entries[2:]), is_complete=False)
        else:
            self.draws = Draws(entries, self.draws.is_complete)
