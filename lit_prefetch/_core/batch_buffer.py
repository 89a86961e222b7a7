"""The memory of a batch's images, which workers fill in place of stacking a copy."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch._core.sample import Size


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
