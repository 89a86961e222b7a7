"""A loader's seed and ranks, from whichever of its arguments, the trainer and the process knows them."""

import os

import torch

from lit_prefetch._core.errors import check_int
from lit_prefetch._core.keys import derive
from lit_prefetch._loading.source import Binding, Cursor


def global_seed() -> int | None:
    """The seed that ``seed_everything`` set."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdigit() else None


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu" if generator is None else generator.device))


class Coordinates:
    def __init__(self, seed: int | None, rank: int | None = None, world_size: int | None = None) -> None:
        if (rank is None) != (world_size is None):
            raise ValueError("pass both rank and world_size, or neither")
        if rank is not None and not check_int("rank", rank, 0) < check_int("world_size", world_size):
            raise ValueError(f"rank {rank} is outside a world of size {world_size}")
        self.given_seed = None if seed is None else check_int("seed", seed, 0)
        self._given_ranks = None if rank is None or world_size is None else (rank, world_size)
        self.binding = Binding()
        self._drawn_seed: int | None = None

    def bind(self, binding: Binding) -> None:
        self.binding = self.binding._replace(**{k: v for k, v in binding._asdict().items() if v is not None})

    def fix_seed(self, seed: int) -> None:
        self.given_seed = seed

    @property
    def ranks(self) -> tuple[int, int]:
        if (known := self._given_ranks or self.binding.ranks) is not None:
            return known
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    @property
    def rank(self) -> int:
        return self.ranks[0]

    @property
    def world_size(self) -> int:
        return self.ranks[1]

    @property
    def seed(self) -> int:
        for seed in (self.given_seed, self.binding.seed, self._drawn_seed):
            if seed is not None:
                return seed
        # Ranks must agree, and cannot be asked from here.
        self._drawn_seed = (global_seed() or 0) if self.world_size > 1 else draw_seed()
        return self._drawn_seed

    def seed_of(self, cursor: Cursor) -> int:
        return derive(self.seed, "lap", cursor.lap) if cursor.lap else self.seed
