"""Measure, start and close iterators and loaders of any kind."""

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import TypeVar, cast


def length_of(loader: object) -> int | None:
    try:
        return len(cast(Sized, loader))
    except (TypeError, NotImplementedError):
        return None


T = TypeVar("T")


def close(thing: object) -> None:
    """Close an iterator or a loader, if it has anything to close."""
    method = getattr(thing, "close", None)
    if method is not None:
        method()


def started(generator: Iterator[T | None]) -> Iterator[T]:
    """Run a generator's set-up now, on this thread. The set-up must end with a bare ``yield``.

    After that, closing or dropping the generator runs its ``finally`` blocks, even if no item was taken.
    """
    next(generator)
    return cast(Iterator[T], generator)


def in_blocks(items: Iterator[T], size: int) -> Iterator[T]:
    """Take ``size`` items at once. Between two steps the CPU's caches are cold, and Python is several times slower."""
    while block := list(itertools.islice(items, size)):
        yield from block


def followed_by(items: Iterator[T], at_end: Callable[[], None]) -> Iterator[T]:
    """Unlike a generator, the result costs no Python call for an item, and goes on after an error."""

    def end() -> Iterator[T]:
        at_end()
        yield from ()

    return itertools.chain(items, end())
