"""CUDA's streams, events and current device, as every part of the package uses them."""

import os
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch

_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}
_events: "weakref.WeakSet[torch.cuda.Event]" = weakref.WeakSet()
_inherited: list[torch.cuda.Event] = []


def side_stream(device: torch.device, stage: str) -> torch.cuda.Stream:
    """Always the same one: the allocator keeps a pool of memory for each stream."""
    if (device, stage) not in _streams:
        _streams.setdefault((device, stage), torch.cuda.Stream(device))
    return _streams[device, stage]


def mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    """An event after the stream's work so far. A thread that waits for it sleeps."""
    event = torch.cuda.Event(enable_timing=timed, blocking=not timed)
    event.record(stream)
    _events.add(event)
    return event


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _after_fork() -> None:
    """Destroying an event in a forked child aborts it, so there they are held for good."""
    _inherited.extend(_events)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
