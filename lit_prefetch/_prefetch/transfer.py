"""Move batches to a device: on a side stream under CUDA, and plainly anywhere else."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lit_prefetch._adapters import torch_internals
from lit_prefetch._prefetch import cuda
from lit_prefetch._prefetch.copying import pin, to_device
from lit_prefetch._prefetch.deferred import Receiver, is_deferred, resolve
from lit_prefetch._prefetch.source import Item
from lit_prefetch._rng.torch_modes import PrivateRandom
from lit_prefetch._utils.nesting import leaves, map_leaves, movable
from lit_prefetch._utils.object_graph import CONSTANTS, is_dense, reachable, tensors_inside
from lit_prefetch._utils.traits import BUILT_IN, has_trait

Transform = Callable[[Any], Any]
STAGES = ("train", "val", "test", "predict")
DeviceTransform = Transform | Mapping[str, Transform | None] | None

# Up to this size, an ordinary copy takes less time than the Python around a side stream does.
_SMALL_BATCH_BYTES = 2 << 20


def transforms_by_stage(transform: DeviceTransform) -> dict[str, Transform | None]:
    chosen = dict(transform) if isinstance(transform, Mapping) else dict.fromkeys(STAGES, transform)
    unknown = set(chosen) - set(STAGES)
    if unknown:
        raise ValueError(f"device_transform has the stages {sorted(unknown)}; they are {', '.join(STAGES)}")
    for value in chosen.values():
        if value is not None and not callable(value):
            raise TypeError(f"device_transform must be callable, not {value!r}")
    return {stage: chosen.get(stage) for stage in STAGES}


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


def _is_small(values: list[Any]) -> bool:
    """Whether the leaves of a batch are all on the host, and cost little to copy."""
    size = 0
    for value in values:
        if is_deferred(value):
            return False
        if is_dense(value):
            if value.device.type != "cpu":
                return False
            size += value.nbytes
    return size < _SMALL_BATCH_BYTES


class Transfer:
    """Moves one loader's batches to one device. ``send`` may run ahead, and ``receive`` runs on the consumer."""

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
            caller_finishes: Whether an unfinished batch is handed over as it is. Lightning moves every batch itself,
                and an object's ``to`` must run only once.
        """
        self.device = device
        self.transform = transform
        # The most device memory that making a deferred tensor has taken for a moment.
        self.scratch_bytes = 0
        self._is_cuda = device.type == "cuda"
        self._stage = stage
        self._receiver = receiver
        self._caller_finishes = caller_finishes
        # The compiler takes over the whole process while it traces, so it must not run beside the step.
        is_compiled = any(map(torch_internals.is_compiled, reachable([transform])))
        self._transforms_late = transforms_late or is_compiled
        self._unprotected: Any = None
        self._has_begun = False
        # On the consumer's stream, the start of each step that the GPU may not have reached.
        self._steps: deque[cuda.Event] = deque()
        if isinstance(transform, torch.nn.Module):
            transform.to(device)

    @property
    def works_ahead(self) -> bool:
        """Whether ``send`` has work for a thread. MPS and the like may be used from one thread only."""
        return self._is_cuda or (self.device.type == "cpu" and self._transforms_early)

    @property
    def _transforms_early(self) -> bool:
        return self.transform is not None and not self._transforms_late

    def begin_pass(self) -> None:
        self._has_begun = False

    def send(self, item: Item, is_ahead: bool) -> None:
        """Do all the work on a batch that need not wait until it is asked for."""
        if not self._is_cuda:
            self._send_plainly(item)
            return
        values = leaves(item.data, movable)
        if self._transforms_early or not _is_small(values):
            self._send_on_stream(item, values)
        elif is_ahead:  # From pinned memory, the consumer's own copy does not wait for the GPU.
            item.data = map_leaves(lambda value: pin(value) if is_dense(value) else value, item.data, movable)

    def receive(self, item: Item) -> None:
        event = item.event
        if event is not None:
            consumer = torch.cuda.current_stream(self.device)
            self._wait_for(event, consumer)
            self._keep_alive(item.data, consumer)
            if item.data is self._unprotected:
                self._keep_alive(tensors_inside(item.data), consumer)
            # A wait holds for the record before it, so the event is free to mark the start of this step.
            event.record(consumer)
            self._steps.append(event)
        if not item.is_finished and not self._caller_finishes:
            self._finish(item)

    def end_pass(self) -> None:
        self._steps = deque()

    def _finish(self, item: Item) -> None:
        item.data = move(item.data, self.device)
        if self.transform is not None:
            item.data = apply_transform(self.transform, item.data, item.seed)
        item.is_finished = True

    def _send_plainly(self, item: Item) -> None:
        if self._receiver is Receiver.DECODER:
            item.data = resolve(item.data)  # Under Triton's interpreter the CPU stands in for a GPU.
        caller_moves = self._caller_finishes and any(map(movable, leaves(item.data, movable)))
        if not self._transforms_late and not caller_moves:
            self._finish(item)

    def _send_on_stream(self, item: Item, values: list[Any]) -> None:
        stream = cuda.side_stream(self.device, self._stage)
        self._keep_pace()
        # The source made these on its own stream, which may not have written them yet.
        is_on_device = any(is_dense(value) and value.device == self.device for value in values)
        # Before a pass, hooks may have queued writes to the transform's buffers.
        if is_on_device or not self._has_begun:
            self._has_begun = True
            stream.wait_stream(torch.cuda.current_stream(self.device))
            self._keep_alive(item.data, stream)
        item.is_finished = not self._transforms_late and not any(map(_needs_consumer, values))
        with torch.cuda.stream(stream):
            item.data = map_leaves(self._copy, item.data, movable)
            if item.is_finished and self.transform is not None:
                item.data = apply_transform(self.transform, item.data, item.seed)
                if any(map(_may_hide_tensors, leaves(item.data, movable))):
                    # record_stream may miss some of this result: keep it, and let the consumer make the rest.
                    self._unprotected = item.data
                    self._transforms_late = True
        item.event = cuda.Event(stream)

    def _keep_pace(self) -> None:
        """Wait until the GPU has reached the latest step.

        A host that runs ahead frees batches that the GPU still needs, so each copy would allocate new memory.
        """
        steps = self._steps
        with suppress(IndexError):  # Another pass may be doing the same.
            for _ in range(len(steps)):
                steps.popleft().synchronize()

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
