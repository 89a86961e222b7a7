"""Make ranks whose sources run out at different steps end together."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from lit_prefetch._core.errors import describe
from lit_prefetch._core.nesting import count_samples
from lit_prefetch._lightning.collectives import Collectives
from lit_prefetch._loading.epochs import EpochLoader, Item

# How many of the dropped batches are read to count them. The stream may be endless.
_MOST_COUNTED = 32

Take = Callable[[], Item | None]


def agree(loader: Any, ranks: Collectives, training: bool) -> tuple[int | None, bool]:
    """The length for all ranks to claim, if theirs differ; and whether they must vote at each step."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    lengths = ranks.gather(length)
    if None not in lengths and len(set(lengths)) > 1:
        if training:
            warnings.warn(
                f"{describe(loader)} has {lengths} batches on the ranks; all end after {min(lengths)}, and the "
                "rest are dropped",
                stacklevel=2,
            )
        return (min if training else max)(lengths), True
    if isinstance(loader, EpochLoader):
        return None, loader._is_stream()
    return None, length is None or isinstance(getattr(loader, "dataset", None), IterableDataset)


def end_with_the_first(take: Take, ranks: Collectives, name: str, served: int) -> Item | None:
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


def end_with_the_last(take: Take, ranks: Collectives, name: str, previous: Item | None) -> Item | None:
    """For evaluation: a rank that has run out repeats its last batch, marked as padding."""
    item = take()
    anyone, everyone = ranks.vote(item is not None)
    if everyone or not anyone:
        return item
    if previous is None:  # This is the first step, on every rank.
        raise ValueError(f"{name} has no batch for some rank; evaluate with a smaller batch size or fewer ranks")
    return item or replace(previous, padding=previous.samples or 1, bad=[])
