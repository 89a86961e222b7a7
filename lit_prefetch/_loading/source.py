"""``BatchSource``: what the rest of the package knows of a loader, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from lit_prefetch._core import gate
from lit_prefetch._workers.tasks import ReplacedSample
from lit_prefetch.images._fusing.loader_fusing import Fusing

# A collective: each rank's value, in rank order.
Gather = Callable[[Any], list[Any]]


class Cursor(NamedTuple):
    """The point before a batch. It is the same on every rank."""

    epoch: int = 0
    # Passes already made in this epoch, by a short loader that Lightning cycles beside a longer one.
    lap: int = 0
    step: int = 0
    # How much of the order all ranks have served, where the order can go on from there at any batch size.
    position: int | None = None
    # Of a stream: how many workers read it, and where each is if the stream can say.
    stream: dict[str, Any] | None = None


@dataclass
class Item:
    """A batch, and all that must travel with it because it is read ahead."""

    data: Any
    # Seeds the device transform.
    seed: int = 0
    # The source's mark once this batch is consumed.
    after: Any = None
    samples: int | None = None
    indices: list[Any] | None = None
    padding: int = 0
    bad: list[ReplacedSample] = field(default_factory=list)
    # The items that this one was merged from, by source.
    parts: "dict[Any, Item]" = field(default_factory=dict)
    # What reading it took, where a loader without workers would have made the step wait for that.
    cpu_seconds: float = 0.0
    seconds: float = 0.0
    retried_reads: int = 0
    used_copied_generator: bool = False
    # In place of a batch. The pass can go on after it.
    error: Exception | None = None
    # Whether the pass ends here, if that is earlier than its length says.
    last: bool = False

    def batch(self) -> Any:
        self.check()
        return self.data

    def check(self) -> None:
        error, self.error = self.error, None
        try:
            if error is not None:
                raise error
        finally:
            del error  # Else the traceback and this frame keep each other, and the workers, alive.


class Binding(NamedTuple):
    """What the trainer knows and a loader needs. A loader's own arguments come first."""

    ranks: tuple[int, int] | None = None
    seed: int | None = None
    device: torch.device | None = None
    local_ranks: int | None = None
    fuse: bool | None = None


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def length_of(loader: object) -> int | None:
    try:
        return len(cast(Sized, loader))
    except (TypeError, NotImplementedError):
        return None


class LazyIterator:
    """``iter(loader)``, called once, when it is first needed."""

    def __init__(self, loader: Iterable[Any], start: Callable[[Iterable[Any]], Iterator[Any]] = iter) -> None:
        self._loader, self._start = loader, start
        self._iterator: Iterator[Any] | None = None

    def get(self) -> Iterator[Any]:
        if self._iterator is None:
            # One pause for all the workers that it may fork, in place of one for each.
            with gate.paused() if getattr(self._loader, "num_workers", 0) else nullcontext():
                self._iterator = self._start(self._loader)
        return self._iterator


class PassRequest(NamedTuple):
    """One pass: where it starts, and the most batches that will be taken from it."""

    cursor: Cursor
    limit: int | None = None
    training: bool = True
    # Whether the pipeline expands packed images, on the device.
    expands: bool = False
    # Only a trainer's own loop has one.
    gather: Gather | None = None
    # Whether every batch is read on the consumer's thread.
    inline: bool = False
    # The rest is for a source that reads through its loader's own iterator.
    iterator: LazyIterator | None = None
    rank: int = 0
    # Makes the pass a function of this seed and the cursor, and not of torch's generator.
    seed: int | None = None


class ResumePoint(NamedTuple):
    cursor: Cursor
    mid_epoch: bool
    # Whether the stored state is from the end of the epoch before, and not from the start of this one.
    after_a_pass: bool


class BatchSource(ABC):
    """Binds ranks, counts steps, opens passes, and gives and restores state.

    A *mark* is a source's own record of a point between two batches. Only that source looks inside one.
    """

    name: str
    stateful = True
    # Its batches follow from a cursor, and come with their indices and padding.
    exact = True
    # It reads ahead and places batches by itself, and must not be given a thread.
    prefetches = False
    # A second pass goes on from the first; or else, with `shares_iterator`, it resets what the first is reading.
    one_shot = shares_iterator = False

    @abstractmethod
    def bind(self, binding: Binding) -> None:
        """Take over the fields of ``binding`` that are not ``None``."""

    @abstractmethod
    def steps(self, epoch: int) -> int | None: ...

    @abstractmethod
    def begin(self) -> Cursor:
        """Where the next pass starts, outside a trainer."""

    @abstractmethod
    def open(self, request: PassRequest) -> Iterator[Item]:
        """Start a pass. It is independent of any other, and leaves the source's own state alone."""

    @abstractmethod
    def deliver(self, item: Item | None) -> None:
        """Note, on the consumer's thread, that a batch is handed over, or with ``None`` that the pass has ended."""

    @abstractmethod
    def state_dict(self) -> Any:
        """The state after the last batch that was delivered."""

    @abstractmethod
    def load_state_dict(self, state: Any) -> None: ...

    @abstractmethod
    def restore(self, state: object, point: ResumePoint) -> object:
        """The mark to go on from, given a checkpoint's state or ``None``."""

    @abstractmethod
    def seek(self, mark: object, cursor: Cursor, iterator: LazyIterator) -> tuple[Cursor, object]:
        """Get ready to train from a restored mark, or with ``None`` from ``cursor``. Gives that point both ways."""

    @abstractmethod
    def state_at(self, mark: object, epoch: int) -> Any:
        """The state for a checkpoint. Without a mark, it is that of the start of ``epoch``."""

    @abstractmethod
    def is_stream(self) -> bool:
        """Whether ranks may run out at different steps."""

    def iterator(self, expands: bool = False) -> LazyIterator:
        """What a pass reads through, if the loader has an iterator of its own. See ``PassRequest.expands``."""
        return LazyIterator(())

    def fusings(self) -> list[Fusing]:
        """One for each loader in this source that can fuse."""
        return []

    def release_wrappers(self) -> None:
        """Give Pillow and torchvision their own functions back, unless another loader still fuses."""
        for fusing in self.fusings():
            fusing.release()

    def on_iter(self, iterator: LazyIterator) -> None:  # noqa: B027
        """Do what the loader does in ``iter()``, before its first batch is asked for."""

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Choose the epoch of the next pass."""

    def peek(self, request: PassRequest) -> Iterator[Any]:
        """The batches as the loader itself would give them."""
        return map(Item.batch, self.open(request))

    def changes_by_epoch(self) -> bool:
        return False

    def runs_user_code_in_process(self) -> bool:
        return True

    def divided_data(self) -> str | None:
        """What every rank must have alike, if ranks divide data whose identity is known."""
        return None

    def user_code(self) -> list[object]:
        """The objects whose code would run on our threads."""
        return []

    def needs_inline(self) -> bool:
        return False

    def appearance(self, transform: object) -> object:
        """While this stays equal, a pass opened early with this device transform is good. With ``None`` none may be."""
        return None

    def close(self) -> None:  # noqa: B027
        """End the workers that are ours. The next pass starts new ones."""
