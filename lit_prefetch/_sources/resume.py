"""``Resumable``: how a source's state is saved and restored."""

from typing import Any, NamedTuple, Protocol

from lit_prefetch._sources.item import Cursor
from lit_prefetch._sources.own_iterator import OwnIterator


class ResumePoint(NamedTuple):
    """Where a checkpoint says that training was."""

    cursor: Cursor
    mid_epoch: bool
    # Whether the stored state is from the end of the epoch before, and not from the start of this one.
    after_a_pass: bool


class Resumable(Protocol):
    """A *state* is a source's own record of a point between two batches, as in ``Item.state``.

    A *state dict* is that point in the form that checkpoints hold.
    """

    # Outside a trainer, the source itself keeps track of where it is.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""

    def begin_pass(self) -> Cursor:
        """Return where the next pass starts, and note that it has."""

    def state_dict(self) -> Any:
        """Return the state dict after the last batch that was delivered."""

    def load_state_dict(self, state_dict: Any) -> None: ...

    # Under a trainer, the caller keeps the states, because it knows which batches were trained on.

    def restore(self, state_dict: object, point: ResumePoint) -> object:
        """Return the state to go on from. ``state_dict`` is a checkpoint's, or ``None`` if it has none."""

    def seek(self, state: object, cursor: Cursor, iterator: OwnIterator | None) -> tuple[Cursor, object]:
        """Get ready to train from a restored state, or with ``None`` from ``cursor``. Return that point both ways."""

    def state_dict_at(self, state: object, epoch: int) -> Any:
        """Return the state dict of ``state``. Without one, it is that of the start of ``epoch``."""
