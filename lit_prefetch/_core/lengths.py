"""The length of a loader or a stream, which may have none."""

from collections.abc import Sized
from typing import cast


def length_of(loader: object) -> int | None:
    try:
        return len(cast(Sized, loader))
    except (TypeError, NotImplementedError):
        return None
