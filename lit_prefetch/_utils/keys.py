"""Counter-based randomness: every draw is a pure function of a key and a position.

Checkpoints hold only a seed and a position, so these functions are part of the state format. They use
no library's random stream, which may change between versions.
"""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_MASK = (1 << 64) - 1
# SplitMix64
_GOLDEN = 0x9E3779B97F4A7C15
_MUL1 = 0xBF58476D1CE4E5B9
_MUL2 = 0x94D049BB133111EB
_TABLE_LIMIT = 1 << 16
_BLOCK = 1 << 13
_TURNS = 6


def derive(*parts: int | str) -> int:
    """A 63-bit key that depends on every part."""
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def digest(*buffers: Any, size: int = 8) -> str:
    """A short hash of the bytes of ``buffers``."""
    state = hashlib.blake2b(digest_size=size)
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


def key_at(key: int, position: int) -> int:
    z = (key + (position + 1) * _GOLDEN) & _MASK
    z = ((z ^ (z >> 30)) * _MUL1) & _MASK
    z = ((z ^ (z >> 27)) * _MUL2) & _MASK
    return z ^ (z >> 31)


def keys_at(key: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    """``key_at`` over an array."""
    z = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN) + np.uint64(key)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(_MUL1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(_MUL2)
    return z ^ (z >> np.uint64(31))


def uniform(key: int, start: int, stop: int) -> NDArray[np.float64]:
    """The numbers in [0, 1) at positions ``start`` to ``stop``."""
    return (keys_at(key, np.arange(start, stop)) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def shuffled(key: int, size: int) -> Indices:
    # No two keys are equal, so every sorting algorithm gives the same order.
    return np.argsort(keys_at(key, np.arange(size))).astype(np.int64, copy=False)


class Permutation:
    """A shuffle of ``range(size)`` that is read by position, in constant memory whatever the size."""

    def __init__(self, key: int, size: int) -> None:
        self._key = key
        self._size = size
        self._half_bits = ((size - 1).bit_length() + 1) // 2
        self._cached: tuple[int, Indices] = (0, np.empty(0, np.int64))

    def __call__(self, start: int, stop: int) -> Indices:
        first, block = self._cached
        if not first <= start <= stop <= first + len(block):
            if self._size <= _TABLE_LIMIT:
                first = 0
                block = shuffled(self._key, self._size)
            else:
                first = start
                block = self._walk(start, min(self._size, max(stop, start + _BLOCK)))
            self._cached = (first, block)
        return block[start - first : stop - first]

    def _walk(self, start: int, stop: int) -> Indices:
        # The network permutes a power of four; applying it again to a value out of range ends in range.
        values = self._feistel(np.arange(start, stop, dtype=np.uint64))
        while True:
            outside = np.flatnonzero(values >= self._size)
            if not len(outside):
                return values.astype(np.int64)
            values[outside] = self._feistel(values[outside])

    def _feistel(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        half = np.uint64(self._half_bits)
        mask = np.uint64((1 << self._half_bits) - 1)
        left = values >> half
        right = values & mask
        for turn in range(_TURNS):
            mixed = left ^ (self._keys_of(turn, right) & mask)
            left = right
            right = mixed
        return np.asarray((left << half) | right, np.uint64)

    def _keys_of(self, turn: int, halves: NDArray[np.uint64]) -> NDArray[np.uint64]:
        if 1 << self._half_bits > _BLOCK:
            return keys_at(key_at(self._key, turn), halves)
        return self._tables[turn].take(halves.view(np.int64))

    @cached_property
    def _tables(self) -> list[NDArray[np.uint64]]:
        """Each turn's key for every value of a half. Looking it up is faster than computing it."""
        return [keys_at(key_at(self._key, turn), np.arange(1 << self._half_bits)) for turn in range(_TURNS)]
