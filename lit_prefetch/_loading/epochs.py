"""What our loaders share: a cursor that names any point of any epoch, and the state that stores it."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import SequentialSampler

from lit_prefetch._core.closing import close
from lit_prefetch._core.errors import whole
from lit_prefetch._core.keys import derive

STATE_VERSION = 1


class Cursor(NamedTuple):
    """The point before a batch. It is the same on every rank."""

    epoch: int = 0
    # Passes already made in this epoch, by a short loader that Lightning cycles beside a longer one.
    lap: int = 0
    step: int = 0
    # How much of the order all ranks have served, where the order can go on from there at any batch size.
    position: int | None = None


@dataclass
class Item:
    """A batch, and all that must travel with it because it is read ahead."""

    data: Any
    # Seeds the device transform.
    seed: int = 0
    # The loader's state once this batch is consumed: a Cursor, or a foreign loader's state_dict.
    after: Any = None
    samples: int | None = None
    indices: list[Any] | None = None
    padding: int = 0
    bad: list[tuple[str | None, Any, str]] = field(default_factory=list)
    # The items that this one was merged from, by source.
    parts: "dict[Any, Item]" = field(default_factory=dict)


@dataclass(frozen=True)
class Binding:
    """What the trainer knows and a loader needs. A loader's own arguments come first."""

    rank: int
    world_size: int
    seed: int | None = None
    device: torch.device | None = None
    local_ranks: int | None = None


class Request(NamedTuple):
    """One pass: where it starts, and the most batches that will be taken from it."""

    cursor: Cursor
    limit: int | None = None
    training: bool = True
    # A collective: each rank's value, in rank order. Only a trainer's own loop has one.
    gather: Callable[[Any], list[Any]] | None = None


def global_seed() -> int | None:
    """The seed that ``seed_everything`` set."""
    text = os.environ.get("PL_GLOBAL_SEED", "")
    return int(text) if text.isdigit() else None


def is_loader_state(state: Any) -> bool:
    return isinstance(state, dict) and state.get("format") == "lit_prefetch"


def check_version(state: dict[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"this loader state has version {state.get('version')!r}, and this lit_prefetch reads version "
            f"{STATE_VERSION}; upgrade lit_prefetch"
        )


class _EpochSetter(SequentialSampler):
    """What ``loader.sampler`` is, for code that calls ``loader.sampler.set_epoch``, as Lightning does.

    It is a ``SequentialSampler`` because ``overfit_batches`` tries to rebuild a loader with any other.
    """

    def __init__(self, dataset: Any, chosen: list[int | None]) -> None:
        self.data_source, self._chosen = dataset, chosen

    def set_epoch(self, epoch: int) -> None:
        self._chosen[0] = whole("epoch", epoch, 0)

    def __iter__(self) -> Iterator[int]:
        raise TypeError("a Loader's order is not in `sampler`; read `loader.batch_indices` after each batch")


class EpochLoader(ABC):
    """A loader whose every batch is a function of a seed and a cursor."""

    dataset: Any = None
    batch_sampler: Any = None
    # True where the loader reads ahead and places batches by itself, and must not be given a thread.
    _prefetches = False

    def __init__(self, seed: int | None, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise ValueError("pass both rank and world_size, or neither")
        if rank is not None and not whole("rank", rank, 0) < whole("world_size", world_size):
            raise ValueError(f"rank {rank} is outside a world of size {world_size}")
        self._seed = None if seed is None else whole("seed", seed, 0)
        self._given_ranks = None if rank is None or world_size is None else (rank, world_size)
        self._binding: Binding | None = None
        self._drawn_seed: int | None = None
        self._cursor = Cursor()
        self._resuming = self._begun = False
        self._next_epoch: int | None = None
        self._pinned: list[int | None] = [None]
        self.batch_indices: list[Any] | None = None
        self.batch_padding = 0

    @abstractmethod
    def _open(self, request: Request) -> Iterator[Item]:
        """Start a pass. It is independent of any other, and leaves the loader's own cursor alone."""

    @abstractmethod
    def _steps(self, epoch: int) -> int | None: ...

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """``dataset``, ``sampler`` and ``global_batch_size``: what a resumed run should still have."""

    @abstractmethod
    def close(self) -> None:
        """End the workers. The next pass starts new ones."""

    def _changes_by_epoch(self) -> bool:
        """Whether a dataset wants to be told the epoch."""
        return False

    def _may_open_early(self) -> bool:
        return False

    def _appearance(self) -> Any:
        """While this stays equal, a pass that was opened early is still good."""
        return None

    def _is_stream(self) -> bool:
        """Whether ranks may run out at different steps."""
        return False

    def _step_at(self, cursor: Cursor) -> int | None:
        """The step that goes with ``cursor.position`` at the present batch size, if there is one."""
        return None

    def _order_mark(self, cursor: Cursor) -> int | None:
        """A hash of how an epoch begins, where its order may not come out the same a second time."""
        return None

    def _bind(self, binding: Binding) -> None:
        self._binding = binding

    @property
    def sampler(self) -> _EpochSetter:
        return _EpochSetter(self.dataset, self._pinned)

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    def _ranks(self) -> tuple[int, int]:
        if self._given_ranks is not None:
            return self._given_ranks
        if self._binding is not None:
            return self._binding.rank, self._binding.world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    @property
    def _bound_seed(self) -> int | None:
        return None if self._binding is None else self._binding.seed

    @property
    def seed(self) -> int:
        for seed in (self._seed, self._bound_seed, self._drawn_seed):
            if seed is not None:
                return seed
        self._drawn_seed = global_seed()
        if self._drawn_seed is None:  # Ranks must agree, and cannot be asked from here.
            self._drawn_seed = 0 if self.world_size > 1 else int(torch.randint(1 << 62, (), device="cpu"))
        return self._drawn_seed

    def _seed_of(self, cursor: Cursor) -> int:
        return derive(self.seed, "lap", cursor.lap) if cursor.lap else self.seed

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it."""
        self._next_epoch, self._pinned[0] = whole("epoch", epoch, 0), None

    def __len__(self) -> int:
        if (steps := self._steps(self._upcoming().epoch)) is None:
            raise TypeError(f"this {type(self).__name__} has no length")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # A generator, so an iterator that is never advanced takes no epoch.
        items = self._open(Request(self._begin()))
        try:
            for item in items:
                self._deliver(item)
                yield item.data
        finally:
            close(items)

    def _upcoming(self) -> Cursor:
        """Where the next pass starts."""
        cursor = self._cursor
        chosen = self._next_epoch if self._pinned[0] is None else self._pinned[0]
        if chosen is not None:
            return cursor if self._resuming and chosen == cursor.epoch else Cursor(chosen)
        if self._resuming:
            steps = self._steps(cursor.epoch)
            return Cursor(cursor.epoch + 1) if steps is not None and cursor.step >= steps else cursor
        return Cursor(cursor.epoch + self._begun)

    def _begin(self) -> Cursor:
        self._cursor = self._upcoming()
        self._begun, self._resuming, self._next_epoch = True, False, None
        return self._cursor

    def _deliver(self, item: Item) -> None:
        """Note, on the consumer's thread, that a batch is being handed over."""
        self._cursor, self.batch_indices, self.batch_padding = item.after, item.indices, item.padding

    def state_dict(self) -> dict[str, Any]:
        """The point after the last batch handed over. It is the same on every rank."""
        chosen = self._next_epoch is not None or not self._begun
        return self._state_at(self._upcoming() if chosen and not self._resuming else self._cursor)

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        head = {"format": "lit_prefetch", "version": STATE_VERSION, "seed": self.seed}
        return {**head, **cursor._asdict(), **self._identity(), "order": self._order_mark(cursor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from ``state``. What cannot be kept exact is named in a warning."""
        self._cursor, self._resuming, self._next_epoch = self._restore(state), True, None

    def _restore(self, state: dict[str, Any], mid_epoch: bool = True) -> Cursor:
        if not is_loader_state(state):
            raise ValueError(f"this is not the state of a lit_prefetch loader: {state!r:.200}")
        check_version(state)
        if self._seed not in (None, state["seed"]):
            warnings.warn(f"resuming with the checkpoint's seed {state['seed']}, not {self._seed}", stacklevel=3)
        self._seed = state["seed"]
        cursor, now = Cursor(*(state[name] for name in Cursor._fields)), self._identity()
        if changed := [name for name in ("dataset", "sampler") if state[name] != now[name]]:
            details = " and ".join(f"the {name} has changed from {state[name]} to {now[name]}" for name in changed)
            warnings.warn(
                f"Since the checkpoint, {details}. Training goes on in the new order, so the interrupted "
                "epoch may repeat or miss samples.",
                stacklevel=3,
            )
            return cursor._replace(position=None)
        marks = {state.get("order"), self._order_mark(cursor) if mid_epoch and cursor.step else None}
        if None not in marks and len(marks) > 1:
            warnings.warn(
                f"The sampler has changed: {now['sampler']} gives epoch {cursor.epoch} another order than before, so "
                "the interrupted epoch may repeat or miss samples. Its order should follow from set_epoch, or from "
                "the generators of torch, numpy or random.",
                stacklevel=3,
            )
        if (step := self._step_at(cursor)) is not None:
            return cursor._replace(step=step)
        if mid_epoch and cursor.step and state["global_batch_size"] != now["global_batch_size"]:
            raise ValueError(
                f"cannot resume in mid-epoch with a global batch size of {now['global_batch_size']} in place of "
                f"{state['global_batch_size']}: {now['sampler']} makes its batches whole, so their size is part "
                "of the order. Keep batch_size x world size, or resume from the end of an epoch."
            )
        return cursor._replace(position=None)
