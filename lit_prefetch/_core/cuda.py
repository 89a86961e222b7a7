"""CUDA's streams, events and current device, as every part of the package uses them."""

import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch

_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}
_events: "weakref.WeakSet[torch.cuda.Event]" = weakref.WeakSet()
_inherited: list[torch.cuda.Event] = []
_lock = threading.RLock()


def side_stream(device: torch.device, stage: str) -> torch.cuda.Stream:
    """Always the same one: the allocator keeps a pool of memory for each stream."""
    with _lock:
        if (device, stage) not in _streams:
            _streams[device, stage] = torch.cuda.Stream(device)
        return _streams[device, stage]


def mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    """An event after the stream's work so far. A thread that waits for it sleeps."""
    event = torch.cuda.Event(enable_timing=timed, blocking=not timed)
    event.record(stream)
    with _lock:
        _events.add(event)
    return event


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _before_fork() -> None:
    """Destroying an event in a forked child aborts it, so there they are held for good."""
    _lock.acquire()
    _inherited.extend(_events)


def _in_parent() -> None:
    _inherited.clear()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_lock.release)
