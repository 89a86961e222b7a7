"""A loader's seed and ranks. They come from its arguments, or else from the trainer, or else from the process."""

import copy
import os

import torch

from lit_prefetch._core.errors import check_int
from lit_prefetch._core.keys import derive
from lit_prefetch._core.sample import draw_seed
from lit_prefetch._sources.base import Binding
from lit_prefetch._sources.item import Cursor
from lit_prefetch.samplers.phases import PhaseLog


def global_seed() -> int | None:
    """Return the seed that ``seed_everything`` set."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdigit() else None


def _checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("pass both rank and world_size, or neither")
    if check_int("rank", rank, 0) >= check_int("world_size", world_size):
        raise ValueError(f"rank {rank} is outside a world of size {world_size}")
    return rank, world_size


class Coordinates:
    def __init__(self, seed: int | None, rank: int | None = None, world_size: int | None = None) -> None:
        self._given_ranks = _checked_ranks(rank, world_size)
        self.given_seed = None if seed is None else check_int("seed", seed, 0)
        self.binding = Binding()
        self._default_seed: int | None = None

    def bind(self, binding: Binding) -> None:
        known = {name: value for name, value in binding._asdict().items() if value is not None}
        if binding.fuse is not None:
            known["cache"] = binding.cache
        self.binding = self.binding._replace(**known)

    @property
    def phase_log(self) -> PhaseLog:
        if self.binding.phase_log is None:
            self.bind(Binding(phase_log=PhaseLog()))
        assert self.binding.phase_log is not None
        return self.binding.phase_log

    def __getstate__(self) -> dict[str, object]:
        # A copy of a loader goes its own way.
        return {**vars(self), "binding": self.binding._replace(phase_log=copy.copy(self.binding.phase_log))}

    def fix_seed(self, seed: int) -> None:
        self.given_seed = seed

    @property
    def ranks(self) -> tuple[int, int]:
        """The rank and the world size."""
        known = self._given_ranks or self.binding.ranks
        if known is not None:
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
        for seed in (self.given_seed, self.binding.seed, self._default_seed):
            if seed is not None:
                return seed
        # Ranks must agree on the seed, and we cannot ask them from here. So several ranks draw none.
        self._default_seed = (global_seed() or 0) if self.world_size > 1 else draw_seed()
        return self._default_seed

    def seed_of(self, cursor: Cursor) -> int:
        return derive(self.seed, "lap", cursor.lap) if cursor.lap else self.seed
