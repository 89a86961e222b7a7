"""Seed the generators that a sample may draw from, so that its draws depend on its position alone."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch.utils.data import Dataset

from lit_prefetch._adapters import albumentations, lightning_internals, monai
from lit_prefetch._core.generators import NUMPY, RANDOM, TORCH, Generators, changed
from lit_prefetch._core.keys import key_at
from lit_prefetch._core.private_rng import PrivateRandom, seed_numpy, seed_process, seed_torch
from lit_prefetch._core.reach import reachable
from lit_prefetch._core.sample import enter_sample, restored

# Call it with a key and a position before loading each sample.
SeedSample = Callable[[int, int], None]
_SEED_GLOBAL: dict[str, Callable[[int], None]] = {TORCH: seed_torch, NUMPY: seed_numpy, RANDOM: random.seed}


def _seed_function(value: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform with a generator of its own."""
    if not callable(value) or isinstance(value, Dataset):
        return None
    return albumentations.seed_function(value) or monai.seed_function(value)


def held_by(code: Iterable[object]) -> Iterator[object]:
    """Yield the objects that the code can reach. A trainer is not entered, as it leads to everything."""
    return reachable(code, lambda value: _seed_function(value) is not None or lightning_internals.is_trainer(value))


class Seeder:
    def __init__(self) -> None:
        # In a worker process the global generators are ours to seed. In the main process they are the model's.
        self.in_worker_process = False
        self._seed_functions: list[Callable[[int], object]] = []
        self._searched_for: int | None = None
        # The time that seeding has taken in a worker process.
        self.seconds = 0.0

    def find_generators(self, user_code: Iterable[object], key: int) -> None:
        """Look for transforms with generators of their own, once for each pass. ``key`` is that of the pass."""
        if key != self._searched_for:
            functions = map(_seed_function, held_by(user_code))
            self._seed_functions = [function for function in functions if function is not None]
            self._searched_for = key

    @contextmanager
    def seeding(self, for_user_code: bool) -> Iterator[SeedSample]:
        """Built-in code draws from ``sample_rng()`` alone, so it needs no other seeding."""
        with restored():
            if not for_user_code:
                yield enter_sample
            elif self.in_worker_process:
                yield self._seed_process
            else:
                with PrivateRandom() as private:
                    yield partial(self._seed, private.reseed)

    def _seed_process(self, key: int, position: int) -> None:
        began = time.perf_counter()
        self._seed(seed_process, key, position)
        self.seconds += time.perf_counter() - began

    def _seed(self, seed_generators: Callable[[int], None], key: int, position: int) -> None:
        enter_sample(key, position)
        seed = key_at(key, position)
        seed_generators(seed)
        for number, seed_transform in enumerate(self._seed_functions):
            seed_transform(key_at(seed, number) >> 32)


class SelectiveSeeder(Seeder):
    """Seeds as a worker process does, but only the global generators in ``seeded``. Its user must put those back."""

    def __init__(self) -> None:
        super().__init__()
        self.seeded: set[str] = set()

    @contextmanager
    def seeding(self, for_user_code: bool) -> Iterator[SeedSample]:
        functions = [_SEED_GLOBAL[name] for name in self.seeded]

        def seed_generators(seed: int) -> None:
            for function in functions:
                function(seed)

        with restored():
            if functions or self._seed_functions:
                yield partial(self._seed, seed_generators)
            else:
                yield enter_sample


class CopiedGenerators:
    """The generators that a new worker process has copied with its dataset, such as ``self.rng``.

    We cannot seed those. Every worker starts from the same state, so their draws repeat.
    """

    def __init__(self, user_code: Iterable[object]) -> None:
        self._generators = Generators.among(held_by(user_code))
        self._states = self._generators.capture()

    def _changed(self) -> set[str]:
        return changed(self._generators.capture(), self._states) if self._states else set()

    def forget_changed(self) -> None:
        """Call after ``worker_init_fn`` and ``set_epoch``, which may have seeded some."""
        for name in self._changed():
            del self._states[name]

    def were_used(self) -> bool:
        """Call after the first batch. Later calls cost nothing, and return false."""
        were_used = bool(self._changed())
        self._states = {}
        return were_used
