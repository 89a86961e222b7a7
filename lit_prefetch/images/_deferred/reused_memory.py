"""Shared memory that a worker fills again, once the receiver of its last batch has let go of it.

New shared memory costs the kernel more than a recorded sample costs the worker. The first byte of a buffer says whether
it is still lent out. The worker sets it, and the receiver clears it by dropping the batch's receipt.
"""

import os
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from lit_prefetch._adapters.torch_internals import bytes_for_collate
from lit_prefetch._utils.envelope import Envelope

# Where the contents begin.
HEAD = 64
# A worker has about so many batches in shared memory at a time.
BATCHES_OF_A_WORKER = 4
# Less is not worth keeping. This must exceed what `pickled` sends by value, as a copy is never given back.
_FEWEST_BYTES = 1 << 18
# A new buffer has this much room for a larger batch.
_SPARE = 1.25
_LENT = memoryview(b"\1")

# A buffer that never comes back, as that of a batch which was dropped unread, falls off the end.
_buffers: deque[torch.Tensor] = deque(maxlen=BATCHES_OF_A_WORKER)


def _give_back(buffer: torch.Tensor, pid: int) -> None:
    if os.getpid() == pid:  # A forked child may drop its copy of a batch that its parent still reads.
        buffer.numpy()[0] = 0


class _Receipt:
    def __init__(self, buffer: torch.Tensor) -> None:
        weakref.finalize(self, _give_back, buffer, os.getpid()).atexit = False


def _free_buffer(size: int) -> torch.Tensor | None:
    for _ in range(len(_buffers)):
        buffer = _buffers.popleft()
        if buffer[0]:
            _buffers.append(buffer)
        elif size <= len(buffer) <= 2 * size:
            return buffer
    return None


def lend(parts: Sequence[tuple[int, memoryview]], size: int) -> tuple[torch.Tensor, object]:
    """Return bytes with each part at its offset, which is ``HEAD`` or more, and a receipt to send with them.

    The receiver must hold the receipt for as long as it may read the bytes.
    """
    if size < _FEWEST_BYTES:
        return bytes_for_collate(parts, size), None
    buffer = _free_buffer(size)
    if buffer is None:
        buffer = bytes_for_collate([(0, _LENT), *parts], int(size * _SPARE))
    else:
        memory = buffer.numpy().data
        for offset, part in [(0, _LENT), *parts]:
            memory[offset : offset + len(part)] = part
    _buffers.append(buffer)
    return buffer, Envelope(_Receipt, buffer)
