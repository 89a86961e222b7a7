"""Where one of our loaders is: its seed, its ranks, and the epoch that its next pass takes."""

import copy
import os
from collections.abc import Callable, Sequence

from lit_prefetch._prefetch.source import Binding, Cursor
from lit_prefetch._rng.sample import draw_seed
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import derive
from lit_prefetch._utils.ranks import rank_and_world_size
from lit_prefetch.samplers.mixture import PhaseLog
from lit_prefetch.samplers.user_sampler import EpochWatch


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


class SeedAndRanks:
    def __init__(self, seed: int | None, rank: int | None = None, world_size: int | None = None) -> None:
        self._given_ranks = _checked_ranks(rank, world_size)
        self.given_seed = None if seed is None else check_int("seed", seed, 0)
        self.binding = Binding()
        self._default_seed: int | None = None

    def bind(self, binding: Binding) -> None:
        known = {name: value for name, value in binding._asdict().items() if value is not None}
        self.binding = self.binding._replace(**known)

    def fix_seed(self, seed: int) -> None:
        self.given_seed = seed

    @property
    def ranks(self) -> tuple[int, int]:
        """The rank and the world size."""
        return self._given_ranks or self.binding.ranks or rank_and_world_size()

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


# The number of batches in an epoch, if it is known.
Length = Callable[[int], int | None]


class EpochProgress:
    """Each pass takes the next epoch, unless one was chosen or a state was loaded."""

    def __init__(self, watches: Sequence[EpochWatch] = ()) -> None:
        # The point after the last batch that was delivered.
        self.cursor = Cursor()
        self._has_begun = False
        self._is_in_a_pass = False
        self._is_resuming = False
        # From the loader's `set_epoch`. Later passes count on from it.
        self._next_epoch: int | None = None
        # From a sampler's `set_epoch`: ours, or a user's that is watched. It holds for every later pass, as in torch.
        self._sampler_epoch: int | None = None
        self._watches = watches
        # The weights that a `Mixture` has had so far.
        self.phase_log = PhaseLog()

    def __getstate__(self) -> dict[str, object]:
        # A copy of a loader goes its own way.
        return {**vars(self), "phase_log": copy.copy(self.phase_log)}

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = check_int("epoch", epoch, 0)
        self._sampler_epoch = None
        for watch in self._watches:
            watch.forget()

    def set_sampler_epoch(self, epoch: int) -> None:
        self._sampler_epoch = check_int("epoch", epoch, 0)

    def resume_from(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._is_resuming = True
        self._next_epoch = None

    def restart_epoch(self) -> None:
        self.set_epoch(self.cursor.epoch)
        self._is_resuming = False

    def begin_pass(self, length: Length) -> Cursor:
        self.cursor = self.next_start(length)
        self._has_begun = True
        self._is_in_a_pass = True
        self._is_resuming = False
        self._next_epoch = None
        return self.cursor

    def advance(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self._is_in_a_pass = True

    def end_pass(self) -> None:
        self._is_in_a_pass = False

    def next_start(self, length: Length) -> Cursor:
        """Return where the next pass starts."""
        cursor = self.cursor
        chosen = self._chosen_epoch()
        if chosen is not None:
            return cursor if self._is_resuming and chosen == cursor.epoch else Cursor(chosen)
        if self._is_resuming:
            steps = length(cursor.epoch)
            is_at_end = steps is not None and cursor.step >= steps
            return Cursor(cursor.epoch + 1) if is_at_end else cursor
        return Cursor(cursor.epoch + 1) if self._has_begun else Cursor(cursor.epoch)

    def current_epoch(self, length: Length) -> int:
        """Return the epoch of the pass under way, or else of the next."""
        if self._is_in_a_pass and self._chosen_epoch() is None:
            return self.cursor.epoch
        return self.next_start(length).epoch

    def cursor_to_save(self, length: Length) -> Cursor:
        is_before_a_pass = self._next_epoch is not None or not self._has_begun
        # Without a length, a cursor would not show that its pass has ended.
        is_before_a_pass |= not self._is_in_a_pass and length(self.cursor.epoch) is None
        return self.next_start(length) if is_before_a_pass and not self._is_resuming else self.cursor

    @property
    def goes_on_inside_pass(self) -> bool:
        """Whether the next pass is the rest of an interrupted one. If nothing is left of that, it is the next epoch."""
        return self._is_resuming and self.cursor.step > 0 and self._chosen_epoch() is None

    def _chosen_epoch(self) -> int | None:
        choices = [*(watch.chosen for watch in self._watches), self._sampler_epoch, self._next_epoch]
        return next((epoch for epoch in choices if epoch is not None), None)
