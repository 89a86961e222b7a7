"""``Backoff``: load inline for as long as a thread would make the loop slower.

Two threads that both run Python take turns at the GIL, and pay for every hand-over. No batch depends on the choice.
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from lit_prefetch._prefetch.source import Item

# About what it costs to pass a batch from one thread to another. No loader could remove a shorter wait.
HAND_OVER_SECONDS = 0.00025
# How many steps make one measurement.
_WINDOW = 5
# How many steps pass before a decision is tested again. The number doubles each time.
_FIRST_REST = 200
_MAX_REST = 3200
# A thread gains nothing by taking less CPU time than this off a step that it competes with.
_CHEAP_SECONDS = 0.002
# Below this share of a step, neither thread uses enough CPU to hold up the other.
_MIN_CPU_SHARE = 0.08
# A batch must be copied before the next is read. At this share of its loading time, that costs more than it saves.
_MAX_COPY_SHARE = 0.1
# A load that takes this many times the CPU time of both threads has waited for more than the GIL.
_WAITS_FOR_IO = 1.25
# A difference below 3% is noise.
_CLEARLY_LESS = 0.97


class _Step(NamedTuple):
    """Seconds from one batch to the next, the consumer's CPU time in them, and the same for loading the batch."""

    wall: float
    cpu: float
    load_wall: float
    load_cpu: float


class Backoff:
    """There is one for each loader. It times a few steps with the thread, and if need be a few without."""

    def __init__(self, device: torch.device | None, on_back_off: Callable[[], None]) -> None:
        """``on_back_off`` is called if loading takes time that workers could hide."""
        self.is_inline = False
        self.is_measuring = True
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._on_back_off = on_back_off
        self._has_workers = False
        self._rest = 0
        self._next_rest = _FIRST_REST
        self._window: list[_Step] = []
        self._threaded = _Step(0.0, 0.0, 0.0, 0.0)
        # The wall and CPU clocks at the start of the step that is being measured, and the same for loading its batch.
        self._began: tuple[float, float] | None = None
        self._load = (0.0, 0.0)
        self._uses_side_stream = False
        self._queue_fill = 0.0
        # How long a step takes with nothing beside it, if the latest trial found that loading takes longer.
        self._step_seconds = math.inf

    def begin_pass(self, has_workers: bool) -> None:
        self._has_workers = has_workers
        self._began = None

    def step(self) -> bool:
        """Call before taking each batch. Return whether to load inline."""
        if self._rest:
            self._rest -= 1
            return self.is_inline
        if not self.is_measuring:
            self.is_measuring = True
            self.is_inline = False
        self._measure()
        return self.is_inline

    def record(self, item: Item, was_read_ahead: bool = False) -> None:
        """Call with each batch that was timed."""
        self._load = (item.load_seconds, item.cpu_seconds + item.copy_seconds)
        self._uses_side_stream = item.event is not None
        if was_read_ahead:
            item.least_wait = max(0.0, item.cpu_seconds - self._step_seconds)
        was_read_inline = not was_read_ahead
        is_read_as_measured = was_read_inline == self.is_inline
        # A step that empties the queue is quick only because its loading is put off.
        is_queue_draining = item.queue_fill < self._queue_fill
        self._queue_fill = item.queue_fill
        if is_queue_draining or not is_read_as_measured:
            self._began = None
        if item.copy_seconds > max(_CHEAP_SECONDS, _MAX_COPY_SHARE * item.load_seconds) and not self.is_inline:
            self._decide(inline=True)

    def _measure(self) -> None:
        began = self._began
        wall = time.perf_counter()
        cpu = time.thread_time()
        self._began = (wall, cpu)
        # While the GPU has work, a step's time is the GPU's, and says nothing about the CPU.
        if began is None or (self._gpu is not None and not torch.cuda.current_stream(self._gpu).query()):
            return
        began_wall, began_cpu = began
        self._window.append(_Step(wall - began_wall, cpu - began_cpu, *self._load))
        if len(self._window) == _WINDOW:
            median = _Step(*map(statistics.median, zip(*self._window, strict=True)))
            self._window.clear()
            if self.is_inline:
                self._end_trial(median)
            else:
                self._consider_trial(median)

    def _consider_trial(self, threaded: _Step) -> None:
        self._step_seconds = math.inf
        is_cheap = threaded.load_cpu < max(_CHEAP_SECONDS, _MIN_CPU_SHARE * threaded.wall)
        if self._uses_side_stream and is_cheap:  # The thread mostly sleeps, and the copy overlaps the step.
            self._decide(inline=False)
        elif self._has_workers:  # They load ahead by themselves. The thread only receives their batches.
            step_uses_cpu = threaded.cpu > _MIN_CPU_SHARE * threaded.wall
            self._decide(inline=step_uses_cpu and threaded.load_cpu < _CHEAP_SECONDS)
        elif threaded.load_wall > _WAITS_FOR_IO * (threaded.cpu + threaded.load_cpu):
            self._decide(inline=False)
        else:
            self._threaded = threaded
            self.is_inline = True

    def _end_trial(self, inline: _Step) -> None:
        threaded = self._threaded
        if max(inline.load_wall, inline.load_cpu) < HAND_OVER_SECONDS:
            self._decide(inline=True)
            return
        step_seconds = inline.wall - inline.load_wall
        if step_seconds < inline.load_cpu:
            self._step_seconds = step_seconds
        # A shared machine's speed can change by half between two windows. The time for each second of CPU does not.
        threaded_wall_per_cpu = threaded.wall / max(threaded.cpu + threaded.load_cpu, 1e-9)
        inline_wall_per_cpu = inline.wall / max(inline.cpu, 1e-9)
        thread_hid_nothing = threaded_wall_per_cpu > _CLEARLY_LESS * inline_wall_per_cpu
        self._decide(inline=thread_hid_nothing or inline.wall < _CLEARLY_LESS * threaded.wall)
        if self.is_inline and inline.load_cpu > max(_CHEAP_SECONDS, _MIN_CPU_SHARE * inline.wall):
            self._on_back_off()

    def _decide(self, inline: bool) -> None:
        self.is_inline = inline
        self.is_measuring = False
        self._began = None
        self._window.clear()
        self._rest = self._next_rest
        self._next_rest = min(_MAX_REST, 2 * self._next_rest)
