"""Seed the generators that a sample may draw from, so that its draws depend on its position alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch.utils.data import Dataset

from lit_prefetch._adapters import datasets_internals, libraries, lightning_internals
from lit_prefetch._rng.generators import Generators, changed
from lit_prefetch._rng.sample import enter_sample, restored
from lit_prefetch._rng.torch_modes import SampleRandom, seed_process
from lit_prefetch._utils.keys import derive, key_at
from lit_prefetch._utils.object_graph import reachable

# Call it with a key and a position before loading each sample.
SeedSample = Callable[[int, int], None]


def _seed_function(value: object) -> Callable[[int], object] | None:
    """Return the function that seeds a transform with a generator of its own."""
    if not callable(value) or isinstance(value, Dataset):
        return None
    return libraries.albumentations_seeder(value) or libraries.monai_seeder(value)


def _held_by(code: Iterable[object], is_closed: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """Yield the objects that the code can reach. A trainer is not entered, as it leads to everything."""

    def closed(value: object) -> bool:
        return _seed_function(value) is not None or lightning_internals.is_trainer(value) or is_closed(value)

    return reachable(code, closed)


class Seeder:
    def __init__(self) -> None:
        # In a worker process the global generators are ours to seed. In the main process they are the model's.
        self.in_worker_process = False
        self._seed_functions: list[Callable[[int], object]] = []
        self._searched_for: int | None = None
        # In a worker process, for the generators that a map-style dataset holds.
        self.seed_copied: list[Callable[[int], object]] = []

    def find_generators(self, user_code: Iterable[object], key: int) -> None:
        """Look for transforms with generators of their own, once for each pass. ``key`` is that of the pass."""
        if key != self._searched_for:
            functions = map(_seed_function, _held_by(user_code))
            self._seed_functions = [function for function in functions if function is not None] + self.seed_copied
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
                with SampleRandom():
                    yield self._seed_transforms if self._seed_functions else enter_sample

    def _seed_process(self, key: int, position: int) -> None:
        seed_process(key_at(key, position))
        self._seed_transforms(key, position)

    def _seed_transforms(self, key: int, position: int) -> None:
        enter_sample(key, position)
        seed = key_at(key, position)
        for number, seed_transform in enumerate(self._seed_functions):
            seed_transform(key_at(seed, number) >> 32)


class CopiedGenerators:
    """The generators that a new worker process has copied with its dataset, such as ``self.rng``.

    Every worker of every epoch starts with the same states, so without new seeds all would draw the same numbers.
    """

    def __init__(self, user_code: Iterable[object]) -> None:
        self._generators = Generators.among(_held_by(user_code, datasets_internals.is_stream))
        self._states = self._generators.capture()

    def unchanged(self) -> dict[str, Callable[[int], object]]:
        """Return the functions that seed them. One that ``worker_init_fn`` or ``set_epoch`` has seeded is left out."""
        return self._generators.without(changed(self._states, self._generators.capture())).seed_functions()

    def seed_for_pass(self, key: int) -> None:
        """For a stream. Workers and ranks that had one state get one seed, as it may shuffle before it shards."""
        for name, seed in self.unchanged().items():
            seed(derive(key, "copied", repr(self._states[name])) >> 32)
