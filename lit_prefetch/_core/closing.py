"""Helpers for iterators that must clean up after themselves."""

from collections.abc import Iterator
from typing import TypeVar, cast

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
