"""``BatchSource``: what the rest of the package knows of a loader, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from lit_prefetch._prefetch.cuda import Event
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._utils.ranks import Gather


class Cursor(NamedTuple):
    """The point before a batch. It is the same on every rank."""

    epoch: int = 0
    # Passes already made in this epoch, by a short loader that Lightning cycles beside a longer one.
    lap: int = 0
    step: int = 0
    # How many samples all ranks have served, if the order can go on from there at any batch size.
    position: int | None = None
    # For a stream: how many workers read it, and where each is if the stream can say.
    stream: dict[str, Any] | None = None
    # Those of numpy's and `random`'s generators that a stream in this process drew from, as its pass began.
    draws: dict[str, object] | None = None


@dataclass(slots=True)
class Item:
    """A batch, and all that must travel with it because it is read ahead.

    An item with an ``error`` stands for a batch that failed. Every stage passes it on, and the pass goes on after it.
    An exception that a stage raises ends the pass, unless it is a ``TimeoutError``.
    """

    data: Any
    # Seeds the device transform.
    seed: int = 0
    # The source's state once this batch is consumed, and whatever else its `deliver` needs. No other code reads them.
    state: Any = None
    extra: Any = None
    error: Exception | None = None

    # A source with a cursor knows these.
    samples: int | None = None
    indices: list[Any] | None = None
    # How many of the samples only repeat another rank's.
    padding: int = 0
    # Whether the ranks' batches may differ in size at this step. It is the same on all ranks.
    is_uneven: bool = False
    # Whether the pass ends here, if that is earlier than its length says.
    is_last: bool = False
    # The bad samples that were replaced, and the requests that were made again.
    replaced: Sequence[Any] = ()
    retried_reads: int = 0
    # Whether the rest of this pass must be read only as it is asked for.
    is_last_ahead: bool = False

    # The pipeline sets the rest.
    # Why no batch after this one may be read ahead.
    inline_reason: str | None = None
    # It marks the end of the batch's work on the side stream, if there is any.
    event: Event | None = None
    # Whether all of the batch is on the device, and transformed.
    is_finished: bool = False
    # The time that loading took, and the CPU time for that and the transfer. Copying it to keep it counts apart.
    load_seconds: float = 0.0
    cpu_seconds: float = 0.0
    copy_seconds: float = 0.0
    # How full the queue was when this batch was asked for, from 0 to 1.
    queue_fill: float = 0.0
    # A lower bound on the wait for this batch. It covers a step that waits for the GIL while the queue is full.
    least_wait: float = 0.0

    def raise_error(self) -> None:
        error = self.error
        if error is None:
            return
        self.error = None
        try:
            raise error
        finally:
            del error  # Break the cycle between the traceback and this frame, which would keep the workers alive.


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a source can do, and what it needs from its reader."""

    # Its batches follow from a cursor, and come with their indices and padding.
    has_cursor: bool = True
    # It has a state for checkpoints.
    stateful: bool = True
    # Ranks may run out of it at different steps.
    is_stream: bool = False
    # Its samples may depend on the epoch, even in evaluation.
    changes_by_epoch: bool = False
    # Why it must be read on the consumer's thread. This may show only once a pass has given its first batch.
    inline_reason: str | None = None
    # A second pass goes on from the first.
    one_shot: bool = False
    # A second pass resets the iterator that the first is reading.
    shares_iterator: bool = False
    # A user's code may load samples in this process.
    runs_user_code: bool = True
    # The user's objects that are known to load samples here, and the user's own samplers.
    user_code: tuple[object, ...] = ()
    samplers: tuple[object, ...] = ()
    # Their code runs on the thread that reads, where it may draw from the process's generators.
    shares_generators: bool = False
    # It may write a later batch into the memory of an earlier one.
    reuses_memory: bool = False
    # Its workers load ahead by themselves. The batches of processes may lie in shared memory.
    has_workers: bool = False
    has_processes: bool = False
    # Its batches can hold image files, for a receiver that decodes them.
    can_send_files: bool = False
    # Its worker processes can record what a user's code does to images, for such a receiver.
    can_record: bool = False


class Binding(NamedTuple):
    """What the trainer knows and a loader needs. A loader's own arguments take precedence."""

    # The rank and the world size.
    ranks: tuple[int, int] | None = None
    seed: int | None = None
    device: torch.device | None = None
    # The number of ranks on this node.
    local_ranks: int | None = None
    # That of the passes to come. The workers of a user's loader start before their pass opens.
    receiver: Receiver | None = None


class OwnIterator(Protocol):
    """``iter(loader)`` for one pass. The moment matters: it draws from torch's generator, and reads the epoch."""

    def get(self) -> Iterator[Any]:
        """The first call starts the iterator."""


class DataWatch(Protocol):
    """Follows the data of a pass that has started before the loop asked for it."""

    # It turns false if the data proves to be of a kind whose changes do not show.
    can_tell: bool

    def finish(self) -> bool:
        """Stop watching, and return whether the batches so far are sure to be those that would be loaded now."""


class PassRequest(NamedTuple):
    """One pass: where it starts, and the most batches that will be taken from it."""

    cursor: Cursor
    limit: int | None = None
    training: bool = True
    # Unless it is the host, the batches may hold `Deferred` tensors.
    receiver: Receiver = Receiver.HOST
    # Whether the items need their `seed`.
    has_transform: bool = True
    # Only a trainer's own loop has one.
    gather: Gather | None = None
    # From the source's `watch_data`, for a pass that starts early.
    watch: DataWatch | None = None
    # The rest is for a source that reads through its loader's own iterator.
    iterator: OwnIterator | None = None
    rank: int = 0
    # Makes the pass a function of this seed and the cursor, and not of torch's generator.
    seed: int | None = None


class ResumePoint(NamedTuple):
    """Where a checkpoint says that training was."""

    cursor: Cursor
    mid_epoch: bool
    # Whether the stored state is from the end of the epoch before, and not from the start of this one.
    after_a_pass: bool
    # Whether the loader was then asked for one more batch, and had none.
    ran_out: bool = False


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


class BatchSource(ABC):
    """Opens passes over a loader. It reads nothing ahead, and knows nothing of Lightning.

    A pass's iterator may run on any one thread. Every method here is called on the consumer's.
    """

    # For messages, such as "DataLoader(MNIST)".
    name: str

    @abstractmethod
    def capabilities(self) -> Capabilities:
        """Describe the source as it is now. A user may change a loader's settings between passes."""

    @abstractmethod
    def bind(self, binding: Binding) -> None:
        """Take over the fields of ``binding`` that are not ``None``."""

    @abstractmethod
    def length(self, epoch: int) -> int | None:
        """Return the number of batches in an epoch, if it is known."""

    @abstractmethod
    def open(self, request: PassRequest) -> Iterator[Item]:
        """Start a pass. It is independent of any other, and leaves the source's own state alone."""

    @abstractmethod
    def deliver(self, item: Item | None) -> None:
        """Note that a batch is being handed over, or with ``None`` that the pass has ended."""

    @abstractmethod
    def resumable(self) -> Resumable:
        """Return the object that saves and restores the source's state."""

    @abstractmethod
    def release(self) -> None:
        """Undo what reading has changed in the process. The next pass does it again."""

    @abstractmethod
    def close(self) -> None:
        """Release the source, and end the workers that are ours. The next pass starts new ones."""

    def new_iterator(self) -> OwnIterator | None:
        """Return ``None``, unless the source reads through ``iter`` of a user's loader."""
        return None

    def watch_data(self, transform: object) -> DataWatch | None:
        """Return ``None`` if a change to the data or the device transform would not show. No pass then starts early."""
        return None

    def fingerprint(self) -> str | None:
        """Return what must be equal on all ranks, if they divide data whose identity is known."""
        return None


def is_stateful(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))
