"""Make the Tuner's trials of a batch size take as much device memory as the run will."""

from collections.abc import Iterator

import torch

from lit_prefetch._core.copying import is_dense
from lit_prefetch._core.nesting import leaves
from lit_prefetch._core.transfer import Transfer
from lit_prefetch._sources.item import Item


def holding_spare_batches(items: Iterator[Item], transfer: Transfer, count: int) -> Iterator[Item]:
    """The stage that holds the memory of ``count`` more batches, and that for decoding one.

    A trial is too short for the queues to fill, or for a decode to meet the step's peak.
    """
    device = transfer.device
    spares: list[torch.Tensor] = []

    def hold(item: Item) -> Item:
        if not spares and device.type == "cuda":
            tensors = [value for value in leaves(item.data) if is_dense(value) and value.device == device]
            spares.extend(tensor.new_empty(tensor.shape) for tensor in tensors * count)
            if transfer.scratch_bytes:
                spares.append(torch.empty(transfer.scratch_bytes, dtype=torch.uint8, device=device))
        return item

    return map(hold, items)
