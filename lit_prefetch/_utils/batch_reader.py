"""``BatchReader``: how workers load many samples of a dataset in one call, without knowing the dataset's class."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Size = tuple[int, int]


class Block:
    """The memory for one view of every sample. It is N x H x W x 3, the layout that decoders write."""

    def __init__(self, count: int, size: Size, pin: bool) -> None:
        shape = (count, *size, 3)
        # numpy asks Linux for huge pages, which saves thousands of page faults a batch.
        self._memory = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True) if pin else None
        self.pixels: NDArray[np.uint8] = np.empty(shape, np.uint8) if self._memory is None else self._memory.numpy()

    def tensor(self) -> torch.Tensor:
        return (torch.from_numpy(self.pixels) if self._memory is None else self._memory).permute(0, 3, 1, 2)

    def image(self, number: int) -> torch.Tensor:
        return self.tensor()[number]


class Images(Protocol):
    """A ``Block``, or images that are only planned."""

    def image(self, number: int) -> torch.Tensor: ...


class Row(NamedTuple):
    """An image's place in a block. It is not a tensor, because freeing a tensor releases the GIL."""

    block: Images
    number: int


class BatchBuffer:
    def __init__(self, count: int, pin: bool = False) -> None:
        self._count = count
        self._pin = pin
        self._lock = threading.Lock()
        self._blocks: dict[int, Block] = {}

    def block(self, view: int, size: Size) -> Block:
        """Return the block of a view. Raise ``ValueError`` if another sample's view had another size."""
        with self._lock:
            if view not in self._blocks:
                self._blocks[view] = Block(self._count, size, self._pin)
        if self._blocks[view].pixels.shape[1:3] != size:
            raise ValueError("the images of a batch differ in size")
        return self._blocks[view]

    def rows(self, view: int, numbers: Sequence[int]) -> list[Row]:
        """Return the places of these rows in the block of a view that has one."""
        block = self._blocks[view]
        return [Row(block, number) for number in numbers]


def as_image(value: Any) -> torch.Tensor:
    return value.block.image(value.number) if isinstance(value, Row) else value


def whole_block(values: Sequence[object]) -> torch.Tensor | None:
    """Return the block as a tensor, if ``values`` are exactly its rows."""
    first = values[0]
    if not isinstance(first, Row) or not isinstance(first.block, Block) or len(values) != len(first.block.pixels):
        return None
    in_place = all(type(value) is Row and value == (first.block, number) for number, value in enumerate(values))
    return first.block.tensor() if in_place else None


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
