"""What a worker is asked to load from a map-style dataset, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch.samplers.order import RankBatch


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
