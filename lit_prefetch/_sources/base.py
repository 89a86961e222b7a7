"""``BatchSource``: what the rest of the package knows of a loader, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from lit_prefetch._core.deferred import Receiver
from lit_prefetch._sources.file_log import FileLog
from lit_prefetch._sources.item import Cursor, Item
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch._sources.replaying.replay import Replay
from lit_prefetch._sources.resume import Resumable
from lit_prefetch.images._fusing.loader_fusing import Fusing
from lit_prefetch.images.cache import ImageCache
from lit_prefetch.samplers.phases import PhaseLog

# A collective: it returns each rank's value, in rank order.
Gather = Callable[[Any], list[Any]]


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
    # It reads ahead and places batches by itself, so it must not be given a thread.
    reads_ahead: bool = False
    # It must be read on the consumer's thread. This is known once a pass has given its first batch.
    needs_inline: bool = False
    # A second pass goes on from the first.
    one_shot: bool = False
    # A second pass resets the iterator that the first is reading.
    shares_iterator: bool = False
    # A user's code may run in this process while a batch is read.
    runs_user_code: bool = True
    # The objects that are known to hold the code which loads samples here, and a user's own samplers.
    user_code: tuple[object, ...] = ()
    samplers: tuple[object, ...] = ()
    # That code runs on the thread that reads, where it may draw from the process's generators.
    shares_generators: bool = False
    # It may write a later batch into the memory of an earlier one.
    reuses_memory: bool = False
    # Its batches come from other processes, and so may lie in shared memory.
    has_processes: bool = False
    # Its batches can hold image files, for a receiver that decodes them.
    can_send_files: bool = False


class Binding(NamedTuple):
    """What the trainer knows and a loader needs. A loader's own arguments take precedence."""

    # The rank and the world size.
    ranks: tuple[int, int] | None = None
    seed: int | None = None
    device: torch.device | None = None
    # The number of ranks on this node.
    local_ranks: int | None = None
    fuse: bool | None = None
    # It goes with `fuse`: where that is given, `None` means no cache.
    cache: ImageCache | None = None
    phase_log: PhaseLog | None = None
    # That of the passes to come. The workers of a user's loader start before their pass opens.
    receiver: Receiver | None = None


class PassRequest(NamedTuple):
    """One pass: where it starts, and the most batches that will be taken from it."""

    cursor: Cursor
    limit: int | None = None
    training: bool = True
    # Unless it is the host, the batches may hold `Deferred` tensors.
    receiver: Receiver = Receiver.HOST
    # Only a trainer's own loop has one.
    gather: Gather | None = None
    # For a pass that starts early: it is told of each file that will be read.
    files: FileLog | None = None
    # The rest is for a source that reads through its loader's own iterator.
    iterator: OwnIterator | None = None
    rank: int = 0
    # Makes the pass a function of this seed and the cursor, and not of torch's generator.
    seed: int | None = None


class OwnIterators(Protocol):
    """The iterators of a user's loader. They draw from the process's generators, so it matters when each is used."""

    def new_iterator(self) -> OwnIterator:
        """Return an ``iter(loader)`` for one pass to read through."""

    def record_with(self, replay: Replay) -> None:
        """Make a loader that has no state resumable."""

    def start_persistent_workers(self) -> None:
        """Start the loader's persistent workers, if it has any that are not running. This draws their seed."""


class BatchSource(ABC):
    """Opens passes over a loader. It starts no read-ahead, and knows nothing of Lightning.

    A pass's iterator may run on any one thread. Every method here is called on the consumer's.
    """

    # For messages, such as "DataLoader(MNIST)".
    name: str
    # One for each loader in this source that can fuse.
    fusings: tuple[Fusing, ...] = ()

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
    def close(self) -> None:
        """End the workers that are ours. The next pass starts new ones."""

    def own_iterators(self) -> OwnIterators | None:
        """Return ``None``, unless the source reads through ``iter`` of a user's loader."""
        return None

    def cache_key(self, transform: object) -> object:
        """Return a key for the state of the data and of the device transform, or ``None`` if there is no such key.

        Batches that were prefetched for the next epoch are dropped if it changes. Without one, none are prefetched.
        """
        return None

    def fingerprint(self) -> str | None:
        """Return what must be equal on all ranks, if they divide data whose identity is known."""
        return None


def release_wrappers(source: BatchSource) -> None:
    """Give Pillow and torchvision their own functions back, unless another loader still fuses."""
    for fusing in source.fusings:
        fusing.release()


def is_stateful(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))
