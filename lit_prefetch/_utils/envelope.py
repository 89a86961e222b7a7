"""``Envelope``: how a worker process sends facts along with a batch, unseen by whoever reads the batch."""

from collections.abc import Callable
from typing import Any


class Envelope:
    """Unpickling it calls ``unwrap(*arguments)``, and gives the result in its place."""

    def __init__(self, unwrap: Callable[..., object], *arguments: object) -> None:
        self._unwrap = unwrap
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unwrap, self._arguments
