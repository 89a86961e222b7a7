"""Seed the generators that a sample may draw from, so that its draws depend on its position alone."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils.data import Dataset

from lit_prefetch._adapters import albumentations, lightning_internals, monai
from lit_prefetch._core.keys import key_at
from lit_prefetch._core.private_rng import PrivateRandom, seed_process
from lit_prefetch._core.reach import reachable
from lit_prefetch._core.sample import enter_sample, restored

# Call it with a key and a position before loading each sample.
SeedSample = Callable[[int, int], None]


def _seed_function(value: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform with a generator of its own."""
    if not callable(value) or isinstance(value, Dataset):
        return None
    return albumentations.seed_function(value) or monai.seed_function(value)


def _held_by(code: Iterable[object]) -> Iterator[object]:
    """Yield the objects that the code can reach. A trainer is not entered, as it leads to everything."""
    return reachable(code, lambda value: _seed_function(value) is not None or lightning_internals.is_trainer(value))


class Seeder:
    def __init__(self) -> None:
        # In a worker process the global generators are ours to seed. In the main process they are the model's.
        self.in_worker_process = False
        self._seed_functions: list[Callable[[int], object]] = []
        self._searched_for: int | None = None

    def find_generators(self, user_code: Iterable[object], key: int) -> None:
        """Look for transforms with generators of their own, once for each pass. ``key`` is that of the pass."""
        if key != self._searched_for:
            functions = map(_seed_function, _held_by(user_code))
            self._seed_functions = [function for function in functions if function is not None]
            self._searched_for = key

    @contextmanager
    def seeding(self, for_user_code: bool) -> Iterator[SeedSample]:
        """Built-in code draws from ``sample_rng()`` alone, so it needs no other seeding."""
        with restored():
            if not for_user_code:
                yield enter_sample
            elif self.in_worker_process:
                yield partial(self._seed, seed_process)
            else:
                with PrivateRandom() as private:
                    yield partial(self._seed, private.reseed)

    def _seed(self, seed_generators: Callable[[int], None], key: int, position: int) -> None:
        enter_sample(key, position)
        seed = key_at(key, position)
        seed_generators(seed)
        for number, seed_transform in enumerate(self._seed_functions):
            seed_transform(key_at(seed, number) >> 32)


def _state_of(value: object) -> bytes | None:
    """Return the state of a random generator. Any other object, and a global generator, gives ``None``."""
    # `random` and numpy keep their global generators behind bound methods.
    global_generators = (
        torch.default_generator,
        getattr(random.seed, "__self__", None),
        getattr(np.random.random_sample, "__self__", None),
    )
    if any(value is generator for generator in global_generators):
        return None
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes() if value.device.type == "cpu" else None
    return pickle.dumps(value) if type(value) in (np.random.Generator, np.random.RandomState, random.Random) else None


class CopiedGenerators:
    """The generators that a new worker process has copied with its dataset, such as ``self.rng``.

    We cannot seed those. Every worker starts from the same state, so their draws repeat.
    """

    def __init__(self, user_code: Iterable[object]) -> None:
        states = ((value, _state_of(value)) for value in _held_by(user_code))
        self._states = [(generator, state) for generator, state in states if state is not None]

    def forget_changed(self) -> None:
        """Call after ``worker_init_fn`` and ``set_epoch``, which may have seeded some."""
        self._states = [(generator, state) for generator, state in self._states if _state_of(generator) == state]

    def were_used(self) -> bool:
        """Call after the first batch. Later calls cost nothing, and return false."""
        states = self._states
        self._states = []
        return any(_state_of(generator) != state for generator, state in states)
