"""CUDA's streams, events and current device, as every part of the package uses them."""

import gc
import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch


class Event:
    """A CUDA event, recorded after the stream's work so far.

    This object is what we track. Never take a weak reference to a ``torch.cuda.Event`` or ``Stream``:
    torch 2.11 and 2.12 leave it dangling when the object is freed, and the interpreter then crashes.
    """

    def __init__(self, stream: torch.cuda.Stream, *, timed: bool = False) -> None:
        # A thread that waits for a blocking event sleeps, where it would otherwise spin.
        self._event = torch.cuda.Event(enable_timing=timed, blocking=not timed)
        self._event.record(stream)
        _events.add(self)

    def record(self, stream: torch.cuda.Stream) -> None:
        self._event.record(stream)

    def has_passed(self) -> bool:
        return bool(self._event.query())

    def synchronize(self) -> None:
        self._event.synchronize()

    def block(self, stream: torch.cuda.Stream) -> None:
        """Make the later work of ``stream`` wait for this event. The host does not wait."""
        stream.wait_event(self._event)

    def seconds_until(self, later: "Event") -> float:
        """Both events must be timed, and must have passed."""
        return float(self._event.elapsed_time(later._event)) / 1000


_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}
_events: weakref.WeakSet[Event] = weakref.WeakSet()
_inherited: list[Event] = []


def side_stream(device: torch.device, stage: str) -> torch.cuda.Stream:
    """Return the stream of a device and a stage. It is reused, as the allocator keeps memory for each stream."""
    if (device, stage) not in _streams:
        _streams.setdefault((device, stage), torch.cuda.Stream(device))
    return _streams[device, stage]


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class _Fork(threading.local):
    """A forked child aborts if it frees an event, or a tensor that had ``record_stream``.

    A batch that a step left in a reference cycle holds such tensors. So no child collects its parent's garbage.
    """

    paused_collector = False

    def before(self) -> None:
        # Other fork hooks run in the child before ours, and could start a collection.
        self.paused_collector = bool(_streams) and gc.isenabled()
        if self.paused_collector:
            gc.disable()

    def in_parent(self) -> None:
        if self.paused_collector:
            gc.enable()

    def in_child(self) -> None:
        _inherited.extend(_events)
        if _streams:
            gc.freeze()
        self.in_parent()


if hasattr(os, "register_at_fork"):
    _fork = _Fork()
    os.register_at_fork(before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child)
