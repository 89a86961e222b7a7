"""Move batches to a device: on a side stream under CUDA, and plainly anywhere else."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_prefetch._adapters import torch_internals
from lit_prefetch._core import cuda
from lit_prefetch._core.copying import CONSTANTS, is_dense, pin, tensors_inside, to_device
from lit_prefetch._core.deferred import Receiver, is_deferred, resolve
from lit_prefetch._core.nesting import has_method, leaves, map_leaves, movable
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.reach import reachable
from lit_prefetch._core.traits import BUILT_IN, has_trait

Transform = Callable[[Any], Any]


class Sent(NamedTuple):
    """A batch on its way. ``event`` marks the end of its work on the side stream, if there is any."""

    batch: Any
    event: cuda.Event | None = None
    # False if the consumer has to move some of it, or to run the transform.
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


def _needs_consumer(value: object) -> bool:
    # Neither has a record_stream that covers its memory, so it must be allocated where it is used.
    return not is_dense(value) if isinstance(value, torch.Tensor) else movable(value)


def _may_hide_tensors(value: object) -> bool:
    """Whether this leaf of a batch could hold a tensor that a walk over the batch does not reach."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype.hasobject)
    return not is_dense(value) and not isinstance(value, CONSTANTS)


def pin_batch(batch: object) -> Any:
    def pins_itself(value: object) -> bool:
        return has_method(value, "pin_memory")

    def pin_leaf(value: Any) -> Any:
        if is_dense(value):
            return pin(value)
        return value.pin_memory() if pins_itself(value) else value

    return map_leaves(pin_leaf, batch, pins_itself)


class Transfer:
    """Moves one loader's batches to one device. ``send`` runs on the producer and ``receive`` on the consumer."""

    def __init__(
        self,
        device: torch.device,
        transform: Transform | None = None,
        stage: str = "train",
        *,
        receiver: Receiver = Receiver.HOST,
        transforms_late: bool = False,
        caller_finishes: bool = False,
    ) -> None:
        """
        Args:
            receiver: What the batches were loaded for.
            transforms_late: Whether the transform must wait until its batch is asked for.
            caller_finishes: Whether an incomplete batch is handed over as it is. Lightning moves every batch itself,
                and an object's ``to`` must run only once.
        """
        self.device = device
        self.transform = transform
        self._stage = stage
        self._receiver = receiver
        self._unprotected: Any = None
        # The compiler takes over the whole process while it traces, so it must not run beside the step.
        is_compiled = any(map(torch_internals.is_compiled, reachable([transform])))
        self._transforms_late = transforms_late or is_compiled
        self.caller_finishes = caller_finishes
        # The most device memory that making a deferred tensor has taken for a moment.
        self.scratch_bytes = 0
        # On the consumer's stream, the start of each step that the GPU may not have reached.
        self._steps: deque[cuda.Event] = deque()
        if isinstance(transform, torch.nn.Module):
            transform.to(device)

    @property
    def works_ahead(self) -> bool:
        """Whether ``send`` has work for a thread. MPS and the like may be used from one thread only."""
        transforms_early = self.transform is not None and not self._transforms_late
        return self.device.type == "cuda" or (self.device.type == "cpu" and transforms_early)

    def begin_pass(self) -> None:
        """Call before a pass's first ``send``. Hooks may have queued writes to the transform's buffers."""
        if self.device.type == "cuda":
            self._side_stream().wait_stream(torch.cuda.current_stream(self.device))

    def send(self, batch: object, seed: int) -> Sent:
        if self.device.type == "cuda":
            return self._send_on_stream(batch, seed)
        if self._receiver is Receiver.DECODER:
            batch = resolve(batch)  # Under Triton's interpreter the CPU stands in for a GPU.
        if self._transforms_late or (self.caller_finishes and any(map(movable, leaves(batch, movable)))):
            return Sent(batch, complete=False)
        return Sent(self._finish(batch, seed))

    def receive(self, sent: Sent, seed: int) -> Any:
        if sent.event is not None:
            consumer = torch.cuda.current_stream(self.device)
            self._steps.append(cuda.Event(consumer))
            self._wait_for(sent.event, consumer)
            self._keep_alive(sent.batch, consumer)
            if sent.batch is self._unprotected:
                self._keep_alive(tensors_inside(sent.batch), consumer)
        return sent.batch if sent.complete or self.caller_finishes else self._finish(sent.batch, seed)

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

    def _transformed(self, batch: object, seed: int) -> Any:
        return batch if self.transform is None else apply_transform(self.transform, batch, seed)

    def _side_stream(self) -> torch.cuda.Stream:
        return cuda.side_stream(self.device, self._stage)

    def _send_on_stream(self, batch: object, seed: int) -> Sent:
        stream = self._side_stream()
        self._keep_pace()
        found = leaves(batch, movable)
        complete = not self._transforms_late and not any(map(_needs_consumer, found))
        if any(is_dense(value) and value.device == self.device for value in found):
            # The source made these on its own stream, which may not have written them yet.
            stream.wait_stream(torch.cuda.current_stream(self.device))
            self._keep_alive(batch, stream)
        with torch.cuda.stream(stream):
            batch = map_leaves(self._copy, batch, movable)
            if complete and self.transform is not None:
                batch = self._transformed(batch, seed)
                if any(map(_may_hide_tensors, leaves(batch, movable))):
                    # record_stream may miss some of this result: keep it, and let the consumer make the rest.
                    self._unprotected = batch
                    self._transforms_late = True
        return Sent(batch, cuda.Event(stream), complete)

    def _copy(self, value: object) -> Any:
        if is_dense(value):
            return to_device(value, self.device)
        if not is_deferred(value):
            return value
        tensor = value.tensor(self.device)
        self.scratch_bytes = max(self.scratch_bytes, value.scratch_bytes)
        return tensor

    @staticmethod
    def _wait_for(event: cuda.Event, stream: torch.cuda.Stream) -> None:
        # Not wait_stream, which would also wait for the copies of later batches.
        event.block(stream)

    def _keep_alive(self, batch: object, stream: torch.cuda.Stream) -> None:
        # Otherwise the allocator hands a freed tensor's memory to the next copy while `stream` still reads it.
        for value in leaves(batch):
            if is_dense(value) and value.device == self.device:
                value.record_stream(stream)
