"""``BatchReader``: how workers load many samples of a dataset in one call, without knowing the dataset's class."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from lit_prefetch._core.batch_buffer import BatchBuffer
from lit_prefetch._core.sample import Size

# The most rows that a native reader takes in one call. Their files are in memory together.
LONGEST_RUN = 64


class ReadCost(Enum):
    """What reading a batch costs. It decides how many workers are used, and how a batch is divided among them."""

    # One indexing operation on memory. Handing it to a worker costs more than doing it.
    GATHER = auto()
    # Runs of rows in native code, which releases the GIL.
    NATIVE = auto()
    # Python code for each sample.
    PYTHON = auto()


@dataclass(slots=True)
class PartialBatch:
    """A batch that is being loaded. Several threads may fill it at once, each with rows of its own."""

    indices: list[Any]
    # The random draws of row r follow from `key` and `position + r`.
    key: int
    position: int
    # The (height, width) that the sampler chose for the batch, if any.
    size: Size | None
    # One entry for each row.
    samples: list[Any]
    # Memory for the batch's images. It is `None` if a user's `collate_fn` will see the samples.
    buffer: BatchBuffer | None
    # What may defer the batch's images. Only the reader and the hooks that made it know its class.
    packer: Any = None
    # A gather sets this in place of `samples`.
    collated: Any = None


class BatchReader(Protocol):
    """A faster way to a dataset's samples. It must give what ``dataset[index]`` and default collation would.

    It is pickled with its dataset, and several threads may call it at once.
    """

    def cost(self) -> ReadCost: ...

    def prefetch(self, indices: Sequence[Any]) -> None:
        """Start any slow reads that these samples will need."""

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        """Fill in any of ``rows``, and return the others in order.

        The caller loads those with ``dataset[index]``. So leave any row that fails: the caller names or replaces it.
        """


class CannotGather(Exception):
    """These samples must be loaded one by one, to get the batch or the error that default collation gives."""
