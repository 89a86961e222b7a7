"""What a worker is asked to load from a map-style dataset, what runs around that, and what it answers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch.samplers.order import RankBatch


class Packer(Protocol):
    """Makes one batch smaller for its way to another process or to the device."""

    # Whether `pack` has replaced any stack.
    has_packed: bool

    def may_pack(self, samples: object) -> bool:
        """Whether ``pack`` is worth calling for the fields of these samples."""

    def pack(self, values: Sequence[object]) -> object | None:
        """Return what stands for the stack of ``values``, or ``None`` to have them stacked as usual."""

    def in_place_of(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return what to collate with, for a ``collate_fn`` of the user's."""

    def finish(self, batch: object) -> Any:
        """Return the collated batch as it is to be sent."""


class FetchHooks(Protocol):
    def new_packer(self, receiver: Receiver, pin: bool, has_default_collation: bool) -> Packer | None:
        """Return the packer for one batch, if there is anything to pack."""

    def caching(self) -> AbstractContextManager[None]:
        """Return the context in which built-in code loads. ``fetch`` includes it."""

    def fetch(self, packer: Any) -> AbstractContextManager[None]:
        """Return the context in which a user's code loads and collates. ``packer`` is its own, or ``None``."""

    def for_worker(self) -> "FetchHooks":
        """Return the hooks to use in a new worker process."""

    def with_stats(self, value: object) -> object:
        """In a worker process: return what to send in place of ``value``. It unpickles as ``value``."""


class BatchTask(NamedTuple):
    batch: RankBatch
    # Seeds the samples, together with their positions.
    key: int
    epoch: int
    replaces_bad_samples: bool = False
    # What the error of a bad sample tells the user to do.
    advice: str = ""
    receiver: Receiver = Receiver.HOST


class ReplacedSample(NamedTuple):
    # The name of its dataset in a `Mixture`, and else `None`.
    source: str | None
    sample_index: Any
    reason: str


@dataclass
class LoadedBatch:
    data: Any
    indices: list[Any]
    replaced: list[ReplacedSample] = field(default_factory=list)
    retried_reads: int = 0
    # Whether the batch may hold `Deferred` tensors. Looking for them is slow in a batch of many Python objects.
    has_deferred: bool = False

    def take_data(self) -> Any:
        """Return the batch and let go of it. It may hold shared memory, and this object outlives it in loops."""
        data = self.data
        self.data = None
        return data


@dataclass
class Failure:
    """In place of one task's result. The tasks after it are not affected."""

    error: Exception
