"""The stage that makes ranks end together, where their sources run out at different steps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lit_prefetch._prefetch.reader import Reader
from lit_prefetch._prefetch.source import Item
from lit_prefetch._utils.errors import DataError, warn
from lit_prefetch._utils.iterators import length_of
from lit_prefetch._utils.nesting import count_samples
from lit_prefetch._utils.ranks import Collectives

# How many of the dropped batches are read to count them. The stream may be endless.
_MAX_COUNTED = 32
_MAX_RANKS_NAMED = 8


class Lockstep:
    """Compares one loader across the ranks. Making one is a collective, unless ``ranks`` is ``None``.

    If all ranks are known to take equally many steps, it adds no stage and makes no further collective.
    """

    def __init__(self, loader: Iterable[Any], reader: Reader, ranks: Collectives | None, training: bool) -> None:
        source = reader.source
        self._name = source.name
        self._training = training
        # The length for all ranks to claim, if theirs differ.
        self.length: int | None = None
        # It is set only if the ranks must vote at each step.
        self._voters: Collectives | None = None
        if ranks is None:
            return
        own_length = length_of(loader)
        lengths, fingerprints = zip(*ranks.gather((own_length, source.fingerprint())), strict=True)
        _check_same_data(fingerprints)
        if None not in lengths and len(set(lengths)) > 1:
            self.length = min(lengths) if training else max(lengths)
            if training:
                warn(
                    f"{source.name} has {list(lengths)} batches on the ranks; all end after {self.length}, and the "
                    "rest are dropped"
                )
        capabilities = reader.capabilities
        may_end_anywhere = capabilities.is_stream or (own_length is None and not capabilities.has_cursor)
        if self.length is not None or may_end_anywhere:
            self._voters = ranks

    def wrap(self, items: Iterator[Item]) -> Iterator[Item]:
        if self._voters is None:
            return items
        stage = _EndWithFirstRank if self._training else _EndWithLastRank
        return stage(items, self._voters, self._name)


def _check_same_data(fingerprints: tuple[str | None, ...]) -> None:
    if len(set(fingerprints)) > 1:
        seen = "; ".join(f"rank {rank} has {data}" for rank, data in enumerate(fingerprints[:_MAX_RANKS_NAMED]))
        raise DataError(f"the ranks see different data, so they would repeat and miss samples: {seen}")


class _EndWithFirstRank(Iterator[Item]):
    """For training: the epoch ends when one rank runs out, and what the others drop is reported."""

    def __init__(self, items: Iterator[Item], ranks: Collectives, name: str) -> None:
        self._items = items
        self._ranks = ranks
        self._name = name
        self._served = 0

    def __next__(self) -> Item:
        item = next(self._items, None)
        if item is not None and item.error is not None:
            return item
        anyone, everyone = self._ranks.vote(item is not None)
        if item is not None and everyone:
            self._served += 1
            return item
        if anyone:
            self._report_dropped(item)
        raise StopIteration

    def _report_dropped(self, item: Item | None) -> None:
        by_rank = self._ranks.gather(self._describe_rest(item))
        dropped = ", ".join(f"{rest} on rank {rank}" for rank, rest in enumerate(by_rank) if rest)
        warn(f"{self._name} is uneven across ranks: all end after {self._served} batches, which dropped {dropped}")

    def _describe_rest(self, item: Item | None) -> str | None:
        samples = 0
        for _ in range(_MAX_COUNTED):
            if item is None:
                break
            item.raise_error()
            samples += item.samples or count_samples(item.data)
            item = next(self._items, None)
        if not samples:
            return None
        return f"{samples} samples" if item is None else f"over {samples} samples"


class _EndWithLastRank(Iterator[Item]):
    """For evaluation: a rank that has run out repeats its last batch, as padding."""

    def __init__(self, items: Iterator[Item], ranks: Collectives, name: str) -> None:
        self._items = items
        self._ranks = ranks
        self._name = name
        self._previous: Item | None = None

    def __next__(self) -> Item:
        item = next(self._items, None)
        if item is not None and item.error is not None:
            return item
        anyone, everyone = self._ranks.vote(item is not None)
        if not anyone:
            raise StopIteration
        if not everyone and self._previous is None:  # This is the first step, on every rank.
            raise ValueError(
                f"{self._name} has no batch for some rank; evaluate with a smaller batch size or fewer ranks"
            )
        if item is None:
            assert self._previous is not None
            item = replace(self._previous, padding=self._previous.samples or 1, replaced=[])
        self._previous = item
        return item
