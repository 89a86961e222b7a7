"""How a worker process sends a batch, and facts along with it that the batch's reader does not see."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from lit_prefetch._adapters.torch_internals import shared_copy
from lit_prefetch._utils.object_graph import is_dense

_MAX_BYTES_BY_VALUE = 16 << 10


class Envelope:
    """Unpickling it calls ``unwrap(*arguments)``, and gives the result in its place."""

    def __init__(self, unwrap: Callable[..., object], *arguments: object) -> None:
        self._unwrap = unwrap
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unwrap, self._arguments


def _storage_from(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _is_large_and_private(value: torch.Tensor) -> bool:
    is_plain = is_dense(value) and value.is_cpu and not value.requires_grad
    return is_plain and not value.is_shared() and value.untyped_storage().nbytes() > _MAX_BYTES_BY_VALUE


class _BatchPickler(ForkingPickler):
    """Sends small tensors by value, and copies of large ones in shared memory.

    A tensor in shared memory needs a file descriptor. The receiver fetches it over a new connection to the worker, and
    holds it for as long as the user keeps the tensor, as many do with labels.

    Torch would move a large tensor's own memory there, to which a ``collate_fn`` may write its next batch.
    """

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and _is_large_and_private(value):
            return reduce_tensor(shared_copy(value))
        if type(value) is not torch.UntypedStorage or value.device.type != "cpu":
            return NotImplemented
        if not 0 < value.nbytes() <= _MAX_BYTES_BY_VALUE:
            return NotImplemented
        return _storage_from, (bytearray(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy()),)


def pickled(batch: object) -> Envelope:
    """Pickle the batch now. The result unpickles as the batch, so a discarded one still releases its shared memory."""
    return Envelope(pickle.loads, bytes(_BatchPickler.dumps(batch)))
