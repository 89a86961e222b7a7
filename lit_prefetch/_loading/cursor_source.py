"""The base of our own sources: a cursor names any point of any epoch, and the state stores it."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from lit_prefetch._core.errors import check_int
from lit_prefetch._loading.coordinates import Coordinates
from lit_prefetch._loading.source import BatchSource, Binding, Cursor, Item, LazyIterator, ResumePoint

STATE_VERSION = 1


def check_version(state: dict[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"this loader state has version {state.get('version')!r}, and this lit_prefetch reads version "
            f"{STATE_VERSION}; upgrade lit_prefetch"
        )


class CursorSource(BatchSource):
    """A source whose every batch is a function of a seed and a cursor. Its marks are cursors."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, self.cursor = coordinates, Cursor()
        self._resuming = self._begun = self._in_a_pass = False
        self._next_epoch: int | None = None
        self._pinned_epoch: int | None = None
        self.batch_indices: list[Any] | None = None
        self.batch_padding = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "coordinates": copy.copy(self.coordinates)}

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """``dataset``, ``sampler`` and ``global_batch_size``: what a resumed run should still have."""

    def step_at(self, cursor: Cursor) -> int | None:
        """The step that goes with ``cursor.position`` at the present batch size, if there is one."""
        return None

    def order_mark(self, cursor: Cursor) -> int | None:
        """A hash of how an epoch begins, where its order may not come out the same a second time."""
        return None

    def batches_of_indices(self) -> Iterator[list[Any]]:
        """This rank's batches in the next pass."""
        raise TypeError(f"{self.name} has no indices")

    def bind(self, binding: Binding) -> None:
        self.coordinates.bind(binding)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch, self._pinned_epoch = check_int("epoch", epoch, 0), None

    def pinned_epoch(self) -> int | None:
        return self._pinned_epoch

    def pin_epoch(self, epoch: int) -> None:
        """As a torch sampler's ``set_epoch``, which holds for every later pass."""
        self._pinned_epoch = check_int("epoch", epoch, 0)

    def upcoming(self) -> Cursor:
        """Where the next pass starts."""
        cursor = self.cursor
        chosen = self._next_epoch if (pinned := self.pinned_epoch()) is None else pinned
        if chosen is not None:
            return cursor if self._resuming and chosen == cursor.epoch else Cursor(chosen)
        if self._resuming:
            steps = self.steps(cursor.epoch)
            return Cursor(cursor.epoch + 1) if steps is not None and cursor.step >= steps else cursor
        return Cursor(cursor.epoch + self._begun)

    def length(self) -> int | None:
        """The steps of the pass under way, or else of the next."""
        chosen = self._next_epoch is not None or self.pinned_epoch() is not None
        return self.steps(self.cursor.epoch if self._in_a_pass and not chosen else self.upcoming().epoch)

    def begin(self) -> Cursor:
        self.cursor = self.upcoming()
        self._begun, self._resuming, self._next_epoch, self._in_a_pass = True, False, None, True
        return self.cursor

    def deliver(self, item: Item | None) -> None:
        self._in_a_pass = item is not None
        if item is not None:
            self.cursor, self.batch_indices, self.batch_padding = item.after, item.indices, item.padding

    def state_dict(self) -> dict[str, Any]:
        chosen = self._next_epoch is not None or not self._begun
        return self.state_at(self.upcoming() if chosen and not self._resuming else self.cursor, 0)

    def state_at(self, mark: object, epoch: int) -> dict[str, Any]:
        cursor = mark if isinstance(mark, Cursor) else Cursor(epoch)
        head = {"format": "lit_prefetch", "version": STATE_VERSION, "seed": self.coordinates.seed}
        where = {name: value for name, value in cursor._asdict().items() if name != "stream" or value is not None}
        return {**head, **where, **self.identity(), "order": self.order_mark(cursor)}

    def load_state_dict(self, state: object) -> None:
        self.cursor, self._resuming, self._next_epoch = self.cursor_from(state), True, None

    def restore(self, state: object, point: ResumePoint) -> Cursor:
        cursor = None if state is None else self.cursor_from(state, point.mid_epoch)
        return cursor if cursor is not None and point.cursor.step else point.cursor

    def seek(self, mark: object, cursor: Cursor, iterator: LazyIterator) -> tuple[Cursor, object]:
        cursor = mark._replace(epoch=cursor.epoch) if isinstance(mark, Cursor) else cursor
        return cursor, cursor

    def cursor_from(self, state: object, mid_epoch: bool = True) -> Cursor:
        if not isinstance(state, dict) or state.get("format") != "lit_prefetch":
            raise ValueError(f"this is not the state of a lit_prefetch loader: {state!r:.200}")
        check_version(state)
        if (given := self.coordinates.given_seed) not in (None, state["seed"]):
            warnings.warn(f"resuming with the checkpoint's seed {state['seed']}, not {given}", stacklevel=3)
        self.coordinates.fix_seed(state["seed"])
        cursor, now = (
            Cursor(state["epoch"], state["lap"], state["step"], state["position"], state.get("stream")),
            self.identity(),
        )
        if changed := [name for name in ("dataset", "sampler") if state[name] != now[name]]:
            details = " and ".join(f"the {name} has changed from {state[name]} to {now[name]}" for name in changed)
            warnings.warn(
                f"Since the checkpoint, {details}. Training goes on in the new order, so the interrupted "
                "epoch may repeat or miss samples.",
                stacklevel=3,
            )
            return cursor._replace(position=None, stream=None)
        marks = {state.get("order"), self.order_mark(cursor) if mid_epoch and cursor.step else None}
        if None not in marks and len(marks) > 1:
            warnings.warn(
                f"The sampler has changed: {now['sampler']} gives epoch {cursor.epoch} another order than before, so "
                "the interrupted epoch may repeat or miss samples. Its order should follow from set_epoch, or from "
                "the generators of torch, numpy or random.",
                stacklevel=3,
            )
        if (step := self.step_at(cursor)) is not None:
            return cursor._replace(step=step)
        if mid_epoch and cursor.step and state["global_batch_size"] != now["global_batch_size"]:
            raise ValueError(
                f"cannot resume in mid-epoch with a global batch size of {now['global_batch_size']} in place of "
                f"{state['global_batch_size']}: {now['sampler']} makes its batches whole, so their size is part "
                "of the order. Keep batch_size x world size, or resume from the end of an epoch."
            )
        return cursor._replace(position=None)
