"""What a source yields: a batch, and the point that follows it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_prefetch._workers.tasks import ReplacedSample
from lit_prefetch.samplers.phases import Phases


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


@dataclass(slots=True)
class Item:
    """A batch, and all that must travel with it because it is read ahead.

    An item with an ``error`` stands for a batch that failed. Every stage passes it on, and the pass goes on after it.
    An exception that a stage raises ends the pass, unless it is a ``TimeoutError``.
    """

    data: Any
    # Seeds the device transform.
    seed: int = 0
    # The source's state once this batch is consumed. Only that source looks inside it.
    state: Any = None
    samples: int | None = None
    indices: list[Any] | None = None
    # How many of the samples only repeat another rank's.
    padding: int = 0
    # Whether the ranks' batches may differ in size at this step. It is the same on all ranks.
    is_uneven: bool = False
    # For a `Mixture`: its weights so far.
    phases: Phases | None = None
    replaced: list[ReplacedSample] = field(default_factory=list)
    # The items that this one was merged from, by source.
    parts: "dict[Any, Item]" = field(default_factory=dict)
    # Whether the pass ends here, if that is earlier than its length says.
    is_last: bool = False
    # Whether the device transform has run.
    is_transformed: bool = False
    # Whether the rest of the pass is read on the consumer's thread, and why if that holds for later passes too.
    ends_read_ahead: bool = False
    inline_reason: str | None = None
    error: Exception | None = None

    # For statistics.
    cpu_seconds: float = 0.0
    # The time that reading took, if the step would have waited for it without us.
    load_seconds: float = 0.0
    retried_reads: int = 0
    # How full the read-ahead queue was when this batch was asked for, from 0 to 1.
    queue_fill: float = 0.0

    def batch(self) -> Any:
        """Return the batch, or raise its error."""
        self.raise_error()
        return self.data

    def raise_error(self) -> None:
        error = self.error
        if error is None:
            return
        self.error = None
        try:
            raise error
        finally:
            del error  # Break the cycle between the traceback and this frame, which would keep the workers alive.
