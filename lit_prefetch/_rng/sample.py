"""What a dataset may ask about the sample that its thread is loading."""

import hashlib
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.keys import key_at, keys_at

_WORDS = struct.Struct("<24I")


class Indexed(Protocol):
    """A dataset with a length and an index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class _Current(threading.local):
    # The sample's key and position. Each `enter_sample` makes a new tuple.
    sample: tuple[int, int] | None = None
    calls = 0
    rng: np.random.Generator | None = None
    size: Size | None = None


current = _Current()


def enter_sample(key: int, position: int) -> None:
    current.sample = (key, position)
    current.calls = 0
    current.rng = None


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed from the generator, or else from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(1 << 62, (), generator=generator, device=device))


def sample_rng() -> np.random.Generator:
    """The generator of the sample being loaded: a function of seed, epoch and global position.

    Outside a ``Loader`` each call gives a new generator, seeded from torch's.
    """
    if current.sample is None:
        return np.random.default_rng(draw_seed())
    if current.rng is None:
        current.rng = np.random.Generator(np.random.PCG64(key_at(*current.sample)))
    return current.rng


def sample_words() -> tuple[int, ...]:
    """24 random 32-bit numbers that are the sample's own, and new at each call.

    For the built-in crops: between two decodes, building a numpy generator costs a twentieth of a sample.
    """
    if current.sample is None:
        seed = draw_seed()
    else:
        current.calls += 1
        seed = key_at(*current.sample) + (current.calls << 64)
    return _WORDS.unpack(hashlib.shake_128(seed.to_bytes(16, "little")).digest(_WORDS.size))


def words_of_samples(key: int, positions: NDArray[np.int64], call: int) -> NDArray[np.uint32]:
    """Return a row for each sample, with what its ``call``-th ``sample_words`` gives."""
    seeds = np.empty((len(positions), 2), "<u8")
    seeds[:, 0] = keys_at(key, positions)
    seeds[:, 1] = call
    words = [hashlib.shake_128(seed).digest(_WORDS.size) for seed in seeds.view("V16").ravel().tolist()]
    return np.frombuffer(b"".join(words), "<u4").reshape(len(positions), -1)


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
