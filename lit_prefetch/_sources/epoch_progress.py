"""Where one of our loaders is outside a trainer, and which epoch its next pass takes."""

from collections.abc import Callable, Sequence

from lit_prefetch._core.errors import check_int
from lit_prefetch._sources.item import Cursor
from lit_prefetch.samplers.user_sampler import EpochWatch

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
        return self.next_start(length) if is_before_a_pass and not self._is_resuming else self.cursor

    def _chosen_epoch(self) -> int | None:
        choices = [*(watch.chosen for watch in self._watches), self._sampler_epoch, self._next_epoch]
        return next((epoch for epoch in choices if epoch is not None), None)
