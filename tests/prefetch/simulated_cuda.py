"""CUDA streams on the CPU: work is deferred, and freed memory is reused as CUDA's allocator reuses it.

Nothing runs until something synchronises, which then favours one stream wherever events leave it a choice.
Favouring compute exposes a missing wait; favouring copies exposes a missing record_stream.
"""

import contextlib
import functools
import threading
import weakref
from collections import deque

import torch

from lit_prefetch._prefetch import cuda as ours
from lit_prefetch._prefetch import transfer


def _real_event_class():
    """A CUDA build of torch makes events without a GPU, so the faults of that class show here. It makes no streams."""
    try:
        torch.cuda.Event()
    except RuntimeError:
        return object
    return torch.cuda.Event


RealEvent = _real_event_class()


class Block:
    def __init__(self, shape, stream, dtype):
        self.memory, self.stream = torch.full(shape, -1).to(dtype), stream
        self.users, self.after = set(), []


class Mark:
    """One record of an event. A wait holds for the record before it, whatever is recorded later."""

    at = None

    def query(self):
        return self.at is not None


class DeviceTensor(torch.Tensor):
    """Knows `*` and `read`, both of which are queued on the current stream."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def device(self):
        return self.place

    def to(self, device, non_blocking=False):
        assert device == self.place
        return self

    def new_empty(self, shape):
        return self.cuda_.allocate(shape, self.place)

    def record_stream(self, stream):
        self.block.users.add(stream)

    def __mul__(self, factor):
        result, source = self.cuda_.allocate(self.shape, self.place), self.block.memory
        self.cuda_.current_stream(self.place).work.append(lambda out=result.block.memory: out.copy_(source * factor))
        return result

    def read(self, into):
        memory = self.block.memory
        self.cuda_.current_stream(self.place).work.append(lambda: into.append(memory.flatten()[0].item()))


def memory_of(value):
    """A plain tensor on the same memory. It does not keep the block from being freed."""
    if not isinstance(value, QueuedTensor):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return torch.empty(0, dtype=value.dtype).set_(
            value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
        )


class QueuedTensor(DeviceTensor):
    """Also has views, and queues the operations of the GPU's decoder. Reading its values on the host is an error."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        tensor = next(value for value in args if isinstance(value, QueuedTensor))
        cuda, plain = tensor.cuda_, list(map(memory_of, args))
        work, call = cuda.current_stream(tensor.place).work, functools.partial(function, *plain, **kwargs or {})
        if function.__name__ in ("view", "permute", "__getitem__"):
            view = call().as_subclass(cls)
            vars(view).update(vars(tensor), viewed=tensor)
            return view
        if function.__name__ in ("copy_", "zero_", "index_copy_"):
            work.append(call)
            return args[0]
        if function.__name__ in ("cumsum", "clone"):
            like = call()
            result = cuda.allocate(like.shape, tensor.place, like.dtype)
            work.append(lambda out=result.block.memory: out.copy_(call()))
            return result
        assert function.__name__ in ("__get__", "__len__", "dim", "size", "stride"), function
        return call()


class SimulatedCuda:
    tensor_class = DeviceTensor

    def __init__(self, monkeypatch, favour="compute", small_batch_bytes=0):
        """By default every batch counts as large, and so goes through the side stream."""
        monkeypatch.setattr(transfer, "_SMALL_BATCH_BYTES", small_batch_bytes)
        cuda, self.favour, self.time = self, favour, 0.0
        self.side_streams, self.touched, self.free = [], set(), []
        self.live = self.most_live = self.blocks = self.pinned_bytes = self.pinning_copies = 0
        # The timed ones sample waits for `stats`. The others order the streams.
        self.live_events = self.events = self.timed_events = 0
        # For each event that was waited for, how many weak references it had then.
        self.weak_references = []
        pinned = {}
        self._lock, self._thread, self._defaults = threading.RLock(), threading.local(), {}

        class Stream:
            def __init__(self, device, side=True):
                self.device, self.work = device, deque()
                cuda.touched.add(device.index)
                if side:
                    cuda.side_streams.append(self)

            def wait_event(self, event):
                cuda.weak_references.append(weakref.getweakrefcount(event))
                self.work.append(event.mark)

            def query(self):
                return not self.work

            def wait_stream(self, other):
                event = Event()
                event.record(other)
                self.wait_event(event)

        class Event(RealEvent):
            def __init__(self, enable_timing=False, blocking=False):
                self.mark = Mark()
                cuda.live_events += 1
                cuda.events += 1
                cuda.timed_events += enable_timing

            def __del__(self):
                cuda.live_events -= 1

            def synchronize(self):
                cuda.weak_references.append(weakref.getweakrefcount(self))
                cuda.synchronize(self.mark)

            def record(self, stream):
                self.mark = mark = Mark()
                stream.work.append(lambda: setattr(mark, "at", cuda.time))

            def query(self):
                return self.mark.query()

            def elapsed_time(self, other):
                return (other.mark.at - self.mark.at) * 1000

        self.Stream, self.Event, real_to = Stream, Event, torch.Tensor.to

        def to(tensor, *args, **kwargs):
            if not (args and isinstance(args[0], torch.device) and args[0].type == "cuda"):
                return real_to(tensor, *args, **kwargs)
            stream, dense = self.current_stream(args[0]), tensor.to_dense()
            if stream in self.side_streams:
                assert kwargs["non_blocking"] and tensor.is_pinned()
            result = self.allocate(tensor.shape, args[0], tensor.dtype)
            stream.work.append(lambda out=result.block.memory: out.copy_(dense))
            return result

        def noted(tensor):
            storage = pinned[tensor.data_ptr()] = tensor.untyped_storage()
            self.pinned_bytes += storage.nbytes()
            self.current_device()
            return tensor

        def pin_memory(tensor, real=torch.empty_strided):
            """Keeps the strides, as torch does, and drops a subclass, as torchvision 0.21 does."""
            self.pinning_copies += 1
            return noted(
                real(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor).as_subclass(torch.Tensor)
            )

        def empty(*args, pin_memory=False, real=torch.empty, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                return self.allocate(real(*args, device="meta").shape, kwargs["device"], kwargs["dtype"])
            return noted(real(*args, **kwargs)) if pin_memory else real(*args, **kwargs)

        def tensor(*args, device=None, real=torch.tensor, **kwargs):
            """Lightning makes a few small ones on its device. They stay on the CPU."""
            return real(*args, device=None if str(device).startswith("cuda") else device, **kwargs)

        monkeypatch.setattr(torch, "tensor", tensor)
        monkeypatch.setattr(ours, "_streams", {})
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.untyped_storage().data_ptr() in pinned)
        for name in ("Stream", "Event", "stream", "current_stream", "set_device", "current_device", "device"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def set_device(self, index):
        self.touched.add(index)
        self._thread.device = index

    def current_device(self):
        self.touched.add(index := getattr(self._thread, "device", 0))
        return index

    @contextlib.contextmanager
    def device(self, device):
        before = getattr(self._thread, "device", 0)
        self.set_device(device.index)
        try:
            yield
        finally:
            self._thread.device = before

    def current_stream(self, device):
        with self._lock:
            if device not in self._defaults:
                self._defaults[device] = self.Stream(device, side=False)
        return getattr(self._thread, "stream", None) or self._defaults[device]

    @contextlib.contextmanager
    def stream(self, stream):
        if threading.current_thread() is not threading.main_thread():
            assert self.current_device() == stream.device.index
        self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = None

    def allocate(self, shape, device, dtype=torch.float32):
        stream = self.current_stream(device)
        with self._lock:
            usable = (b for b in self.free if b.stream is stream and (b.memory.shape, b.memory.dtype) == (shape, dtype))
            if block := next((b for b in usable if all(event.query() for event in b.after)), None):
                self.free.remove(block)
            self.blocks += block is None
            block = block or Block(shape, stream, dtype)
            self.live += 1
            self.most_live = max(self.most_live, self.live)
        tensor = block.memory.as_subclass(self.tensor_class)
        tensor.block, tensor.place, tensor.cuda_ = block, device, self
        weakref.finalize(tensor, self._release, block)
        return tensor

    def _release(self, block):
        with self._lock:
            block.after = [self.Event() for _ in block.users]
            for event, stream in zip(block.after, block.users, strict=True):
                event.record(stream)
            block.users, self.live = set(), self.live - 1
            self.free.append(block)

    def synchronize(self, event=None):
        with self._lock:
            streams = [*self._defaults.values(), *self.side_streams]
            streams = streams if self.favour == "compute" else streams[::-1]
            while ready := [s for s in streams if s.work and (callable(s.work[0]) or s.work[0].query())]:
                if event is not None and event.query():
                    return
                if callable(step := ready[0].work.popleft()):
                    step()
        assert event.query() if event else not any(stream.work for stream in streams), "the streams are deadlocked"
