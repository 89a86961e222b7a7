"""What a dataset may ask about the sample that its thread is loading."""

import hashlib
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from lit_prefetch._core.keys import key_at

Size = tuple[int, int]

_WORDS = struct.Struct("<24I")


class Indexed(Protocol):
    """A dataset with a length and an index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class BatchBuffer:
    """The memory of one batch of images, which the workers fill in place of stacking a copy."""

    def __init__(self, count: int, pin: bool = False) -> None:
        self._count, self._pin = count, pin
        self._lock = threading.Lock()
        self._images: torch.Tensor | None = None
        self._slots: tuple[torch.Tensor, ...] = ()

    def slot(self, row: int, size: Size) -> torch.Tensor | None:
        with self._lock:
            if self._images is None:
                self._images = empty_images(self._count, size, self._pin)
                self._slots = self._images.unbind()
        return self._slots[row] if self._images.shape[2:] == size else None

    def holding(self, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        """The whole batch, if ``tensors`` are exactly its rows."""
        if len(tensors) == len(self._slots) and all(a is b for a, b in zip(tensors, self._slots, strict=True)):
            return self._images
        return None


def empty_images(count: int, size: Size, pin: bool = False) -> torch.Tensor:
    """Channels last in memory: that is how decoders write, and what torch's fast uint8 resize needs."""
    if pin:
        return torch.empty((count, *size, 3), dtype=torch.uint8, device="cpu", pin_memory=True).permute(0, 3, 1, 2)
    # numpy asks Linux for huge pages, which saves thousands of page faults a batch.
    return torch.from_numpy(np.empty((count, *size, 3), np.uint8).transpose(0, 3, 1, 2))


class _Current(threading.local):
    key: int | None = None
    position = calls = 0
    rng: np.random.Generator | None = None
    size: Size | None = None
    buffer: BatchBuffer | None = None
    row: int | None = None
    timer: Callable[[str], None] | None = None


current = _Current()


def sample_rng() -> np.random.Generator:
    """The generator of the sample being loaded: a function of seed, epoch and global position.

    Outside a ``Loader`` each call gives a new generator, seeded from torch's.
    """
    if current.key is None:
        return np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))
    if current.rng is None:
        current.rng = np.random.Generator(np.random.PCG64(key_at(current.key, current.position)))
    return current.rng


def sample_words() -> tuple[int, ...]:
    """24 random 32-bit numbers that are the sample's own, and new at each call.

    For the built-in crops: between two decodes, building a numpy generator costs a twentieth of a sample.
    """
    if current.key is None:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    else:
        current.calls += 1
        seed = key_at(current.key, current.position) + (current.calls << 64)
    return _WORDS.unpack(hashlib.shake_128(seed.to_bytes(16, "little")).digest(_WORDS.size))


@contextmanager
def restored() -> Iterator[None]:
    """Put ``current`` back afterwards, for a loader that runs inside another's sample."""
    outer = vars(current).copy()
    try:
        yield
    finally:
        vars(current).clear()
        vars(current).update(outer)


def target_size() -> Size | None:
    """The (height, width) that ``AspectBuckets`` chose for the sample being loaded, or else ``None``."""
    return current.size


def claim_image(size: Size) -> torch.Tensor:
    """Where to write an image: the sample's row of the batch, once, and otherwise new memory."""
    row, current.row = current.row, None
    slot = None if row is None or current.buffer is None else current.buffer.slot(row, size)
    return empty_images(1, size)[0] if slot is None else slot


def mark_phase(phase: str) -> None:
    """Tell the profiler, if there is one, that this sample's ``phase`` has just ended."""
    if current.timer is not None:
        current.timer(phase)
