"""Move batches to a device: on a side stream under CUDA, and plainly anywhere else."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from lit_prefetch._core import cuda
from lit_prefetch._core.nesting import leaves, map_leaves, movable
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.traits import BUILT_IN, has_trait

Transform = Callable[[Any], Any]

_WITHOUT_TENSORS = (str, bytes, Number, Enum, PurePath, range, slice, np.generic, torch.dtype, torch.device)


class Sent(NamedTuple):
    """A batch on its way. ``event`` marks the end of its work on the side stream, if there is any."""

    batch: Any
    event: cuda.Event | None = None
    # False where some of it must be moved on the consumer's stream, and so the transform must wait.
    complete: bool = True


def _default_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """``None`` is the current accelerator if there is one. A CUDA device always gets its index."""
    if device is None:
        device = _default_device_type()
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(f"device {chosen} was asked for, but CUDA is not available; use device='cpu'")
        if chosen.index is None:
            return torch.device("cuda", torch.cuda.current_device())
    return chosen


def move(batch: object, device: torch.device) -> Any:
    """Move every tensor, and every object that has a ``to``, on the current stream."""

    def one(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=device.type == "cuda")
        moved = value.to(device) if movable(value) else None
        return value if moved is None else moved

    return map_leaves(one, batch, movable)


def apply_transform(transform: Transform, batch: object, seed: int) -> Any:
    """Run a device transform with draws of its own, so that they are the same on any thread."""
    if has_trait(transform, BUILT_IN):
        return transform(batch)
    try:
        with PrivateRandom(seed):
            return transform(batch)
    except StopIteration as error:  # An iterator would pass it on as the end of the epoch.
        raise RuntimeError("device_transform raised StopIteration") from error


def _plain(value: object) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _needs_consumer(value: object) -> bool:
    # Neither has a record_stream that covers its memory, so it must be allocated where it is used.
    return not _plain(value) if isinstance(value, torch.Tensor) else movable(value)


def _may_hide_tensors(value: object) -> bool:
    """Whether this leaf of a batch could hold a tensor that a walk over the batch does not reach."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype.hasobject)
    return not _plain(value) and not isinstance(value, _WITHOUT_TENSORS)


def _tensors_inside(batch: object) -> list[torch.Tensor]:
    """Every tensor that the batch refers to, through objects of any class. Too slow to run on each batch."""
    tensors: list[torch.Tensor] = []
    seen: set[int] = set()
    waiting = [batch]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, FunctionType):  # Its globals lead to the whole program.
            waiting += [value.__closure__, value.__defaults__]
        elif isinstance(value, np.ndarray) and value.dtype == object:
            waiting += value.flat
        else:
            waiting += gc.get_referents(value)
    return tensors


def pin(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    # pin_memory() keeps strides: it would pin all that a slice spans, and cannot write an expanded tensor.
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    pinned = (tensor if span == tensor.numel() and 0 not in tensor.stride() else tensor.clone()).pin_memory()
    if type(pinned) is torch.Tensor and type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # Older TVTensors.
        pinned = pinned.as_subclass(type(tensor))
        vars(pinned).update(vars(tensor))
    return pinned


def pin_batch(batch: object) -> Any:
    def pins_itself(value: object) -> bool:
        return not isinstance(value, torch.Tensor) and hasattr(value, "pin_memory")

    def pin_leaf(value: Any) -> Any:
        if _plain(value):
            return pin(value)
        return value.pin_memory() if pins_itself(value) else value

    return map_leaves(pin_leaf, batch, pins_itself)


class Transfer:
    """Moves one loader's batches to one device. ``send`` runs on the producer and ``receive`` on the consumer."""

    def __init__(
        self,
        device: torch.device,
        transform: Transform | None = None,
        unpack: Transform | None = None,
        stage: str = "train",
    ) -> None:
        """``unpack`` runs before ``transform``, and draws nothing."""
        self.device = device
        self.transform = transform
        self._unpack = unpack
        self._stage = stage
        self._stream: torch.cuda.Stream | None = None
        self._unprotected: Any = None
        # On the consumer's stream, the start of each step that the GPU may not have reached.
        self._steps: deque[cuda.Event] = deque()
        if isinstance(transform, torch.nn.Module):
            transform.to(device)

    @property
    def works_ahead(self) -> bool:
        """Whether ``send`` has work for a thread. MPS and the like may be used from one thread only."""
        return self.device.type == "cuda" or (self.device.type == "cpu" and self._transforms)

    def send(self, batch: object, seed: int) -> Sent:
        if self.device.type == "cuda":
            return self._send_on_stream(batch, seed)
        return Sent(self._finish(batch, seed))

    def receive(self, sent: Sent, seed: int) -> Any:
        if sent.event is not None:
            consumer = torch.cuda.current_stream(self.device)
            self._steps.append(cuda.Event(consumer))
            self._wait_for(sent.event, consumer)
            self._keep_alive(sent.batch, consumer)
            if sent.batch is self._unprotected:
                self._keep_alive(_tensors_inside(sent.batch), consumer)
        return sent.batch if sent.complete else self._finish(sent.batch, seed)

    def end_pass(self) -> None:
        self._steps = deque()

    def _keep_pace(self) -> None:
        """Wait until the GPU has reached the latest step.

        A host that runs ahead frees batches that the GPU still needs, so each copy would allocate new memory.
        """
        steps = self._steps
        with suppress(IndexError):  # Another pass may be doing the same.
            for _ in range(len(steps)):
                steps.popleft().synchronize()

    def _finish(self, batch: object, seed: int) -> Any:
        return self._transformed(move(batch, self.device), seed)

    @property
    def _transforms(self) -> bool:
        return self.transform is not None or self._unpack is not None

    def _transformed(self, batch: object, seed: int) -> Any:
        batch = batch if self._unpack is None else self._unpack(batch)
        return batch if self.transform is None else apply_transform(self.transform, batch, seed)

    def _send_on_stream(self, batch: object, seed: int) -> Sent:
        if self._stream is None:
            self._stream = cuda.side_stream(self.device, self._stage)
            # The transform's own parameters were copied on the default stream.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._keep_pace()
        found = leaves(batch, movable)
        complete = self._unprotected is None and not any(map(_needs_consumer, found))
        if any(_plain(value) and value.device == self.device for value in found):
            # The source made these on its own stream, which may not have written them yet.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            self._keep_alive(batch, self._stream)
        with torch.cuda.stream(self._stream):
            batch = map_leaves(self._copy, batch, movable)
            if complete and self._transforms:
                batch = self._transformed(batch, seed)
                if self.transform is not None and any(map(_may_hide_tensors, leaves(batch, movable))):
                    # record_stream may miss some of this result: keep it, and let the consumer make the rest.
                    self._unprotected = batch
        return Sent(batch, cuda.Event(self._stream), complete)

    def _copy(self, value: object) -> Any:
        return pin(value).to(self.device, non_blocking=True) if _plain(value) else value

    @staticmethod
    def _wait_for(event: cuda.Event, stream: torch.cuda.Stream) -> None:
        # Not wait_stream, which would also wait for the copies of later batches.
        event.block(stream)

    def _keep_alive(self, batch: object, stream: torch.cuda.Stream) -> None:
        # Otherwise the allocator hands a freed tensor's memory to the next copy while `stream` still reads it.
        for value in leaves(batch):
            if _plain(value) and value.device == self.device:
                value.record_stream(stream)
