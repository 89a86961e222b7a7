"""``Deferred``: a tensor of a batch that travels in a smaller form, until its receiver says where it is wanted."""

from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeGuard

import torch

from lit_prefetch._utils.nesting import map_leaves

_CPU = torch.device("cpu")


class Receiver(Enum):
    """What takes a pass's batches. It tells a loader which work is worth deferring, and never changes a tensor."""

    # Code that needs ordinary tensors on the host.
    HOST = auto()
    # A transfer to a GPU, which turns bytes into floats there.
    DEVICE = auto()
    # One that also decodes JPEG files there.
    DECODER = auto()


class Deferred(ABC):
    """It never reaches a user's code."""

    @property
    def scratch_bytes(self) -> int:
        """The device memory that making its tensor took for a moment, beside the tensor's own."""
        return 0

    @abstractmethod
    def tensor(self, device: torch.device) -> torch.Tensor:
        """Make the tensor on this device. Under CUDA the work is queued on the current stream."""

    @abstractmethod
    def replace_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Replace each host tensor inside it with ``copy`` of it, which must do nothing a second time."""

    def pin_memory(self) -> "Deferred":
        self.replace_memory(lambda tensor: tensor if tensor.is_pinned() else tensor.pin_memory())
        return self


def is_plain_container(value: object) -> bool:
    """Only these hold deferred tensors. Building one of any other class would show them to its constructor."""
    kind = type(value)
    is_named_tuple = kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    return kind in (list, tuple, dict, OrderedDict, defaultdict) or is_named_tuple


def _is_leaf(value: object) -> bool:
    return not is_plain_container(value)


def resolve(batch: object) -> Any:
    """Return the batch with a tensor on the CPU in place of each ``Deferred``."""
    return map_leaves(lambda value: value.tensor(_CPU) if is_deferred(value) else value, batch, _is_leaf)


def is_deferred(value: object) -> TypeGuard[Deferred]:
    """``isinstance`` would ask a user's object for its ``__class__``."""
    return Deferred in type(value).__mro__
