"""Make ranks whose sources run out at different steps end together."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.nesting import count_samples
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._loading.source import BatchSource, Item, length_of

# How many of the dropped batches are read to count them. The stream may be endless.
_MOST_COUNTED = 32

Take = Callable[[], Item | None]


class Lockstep:
    """Without ``ranks``, or where all of them are known to take equally many steps, it makes no collective."""

    def __init__(self, loader: Iterable[Any], source: BatchSource, ranks: Collectives | None, training: bool) -> None:
        self._name, self._training = source.name, training
        self._previous: Item | None = None
        # The length for all ranks to claim, if theirs differ.
        self.length: int | None = None
        facts = [] if ranks is None else ranks.gather((length_of(loader), source.divided_data()))
        if len({data for _, data in facts}) > 1:
            seen = "; ".join(f"rank {rank} has {data}" for rank, (_, data) in enumerate(facts[:8]))
            raise DataError(f"the ranks see different data, so they would repeat and miss samples: {seen}")
        lengths = [length for length, _ in facts]
        if None not in lengths and len(set(lengths)) > 1:
            self.length = (min if training else max)(lengths)
            if training:
                warnings.warn(
                    f"{source.name} has {lengths} batches on the ranks; all end after {self.length}, and the "
                    "rest are dropped",
                    stacklevel=2,
                )
        self._ranks = ranks if ranks is not None and (self.length is not None or source.is_stream()) else None

    def step(self, take: Take, served: int) -> Item | None:
        if self._ranks is None:
            return take()
        if self._training:
            return _end_with_the_first(take, self._ranks, self._name, served)
        self._previous = _end_with_the_last(take, self._ranks, self._name, self._previous)
        return self._previous

    def forget(self) -> None:
        self._previous = None


def _end_with_the_first(take: Take, ranks: Collectives, name: str, served: int) -> Item | None:
    """For training: the epoch ends when one rank runs out, and what the others drop is reported."""
    item = take()
    anyone, everyone = ranks.vote(item is not None)
    if everyone or not anyone:
        return item
    samples = batches = 0
    while item is not None and batches < _MOST_COUNTED:
        samples, batches = samples + (item.samples or count_samples(item.data)), batches + 1
        item = take()
    left = ranks.gather(f"{'over ' * (item is not None)}{samples} samples" if samples else None)
    dropped = ", ".join(f"{what} on rank {rank}" for rank, what in enumerate(left) if what)
    warnings.warn(
        f"{name} is uneven across ranks: all end after {served} batches, which dropped {dropped}", stacklevel=2
    )
    return None


def _end_with_the_last(take: Take, ranks: Collectives, name: str, previous: Item | None) -> Item | None:
    """For evaluation: a rank that has run out repeats its last batch, marked as padding."""
    item = take()
    anyone, everyone = ranks.vote(item is not None)
    if everyone or not anyone:
        return item
    if previous is None:  # This is the first step, on every rank.
        raise ValueError(f"{name} has no batch for some rank; evaluate with a smaller batch size or fewer ranks")
    return item or replace(previous, padding=previous.samples or 1, bad=[])
