"""What a worker is asked to load from a map-style dataset, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_prefetch.samplers.order import RankBatch


class BatchTask(NamedTuple):
    batch: RankBatch
    # Seeds the samples, together with their positions.
    key: int
    epoch: int
    replaces_bad_samples: bool = False
    # What the error of a bad sample tells the user to do.
    advice: str = ""
    # Whether the reader of the batch unpacks it: see `Packer`.
    stays_packed: bool = False
    # Whether a worker process is to fill in `LoadedBatch.has_side_effects`.
    checks_side_effects: bool = False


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
    # Whether the worker drew from its copy of a generator that the dataset holds.
    used_copied_generator: bool = False
    # The time that a worker took for the samples and their collation, and apart from that for seeding them.
    load_seconds: float = 0.0
    seeding_seconds: float = 0.0
    # Whether loading may give other samples outside a worker process. `None` if that was not checked.
    has_side_effects: bool | None = None
    # Whether the next batch should be asked for on the consumer's thread.
    needs_inline: bool = False


@dataclass
class Failure:
    """In place of one task's result. The tasks after it are not affected."""

    error: Exception


Result = LoadedBatch | Failure
