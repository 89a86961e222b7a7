"""Decoded images kept in memory, within a budget."""

import os
import re
import threading
from typing import Any

from torch.utils.data import get_worker_info

from lit_prefetch.images.decode import Decoded

_ENTRY_OVERHEAD = 400


def parse_bytes(name: str, size: int | str) -> int:
    """A number of bytes from an int, or a text such as ``"8GB"`` or ``"512 MiB"``."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise ValueError(f"{name} must be a number of bytes or a size such as '8GB', not {size!r}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))


class ImageCache:
    """Keeps images until it is full and evicts none.

    Under a shuffle the hit rate is then the share of the set that fits, where evicting the oldest would
    do worse. Process workers each get an equal part of the budget.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._reset()

    def _reset(self) -> None:
        self.used = 0
        self._images: dict[int, Decoded] = {}
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.budget,)

    def get(self, index: int) -> Decoded | None:
        return self._images.get(index)

    def has_room(self, size: int) -> bool:
        if self._pid != os.getpid():
            self._reset()
        worker = get_worker_info()
        return self.used + size + _ENTRY_OVERHEAD <= self.budget // (worker.num_workers if worker else 1)

    def put(self, index: int, image: Decoded) -> None:
        with self._lock:
            if index not in self._images and self.has_room(image.pixels.nbytes):
                self._images[index] = image
                self.used += image.pixels.nbytes + _ENTRY_OVERHEAD
