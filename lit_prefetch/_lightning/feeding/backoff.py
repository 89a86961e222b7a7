"""The stage that loads inline when reading ahead makes the loop slower."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lit_prefetch._lightning.meter import Meter
from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._sources.item import Item

# How many steps make one measurement.
_WINDOW = 5
# How many steps pass before the first decision is tested again.
_FIRST_REST = 50
# Below this share of a step, neither thread uses enough CPU to hold up the other.
_LEAST_CPU_SHARE = 0.08
# A step that takes this share of both threads' CPU time together shows that they hardly overlap.
_NO_OVERLAP = 0.9
# A difference below 3% is noise.
_CLEARLY_LESS = 0.97


class _StepTime(NamedTuple):
    wall: float
    # The CPU time of the training thread, and that of reading the batch.
    cpu: float
    load_cpu: float


class Backoff:
    """Compares the time that a step takes, load included, with the thread and without it.

    Two threads that both run Python take turns at the GIL, and pay for every hand-over. A trial without the thread
    costs time wherever the thread helps, so it is made only if the CPU clocks show no overlap.

    Inline wins if it takes less time, or no more time for each second of CPU. A shared machine's speed can change by
    half between two windows, and that ratio does not. A decision is tested again after a rest, which doubles each time.
    """

    def __init__(self) -> None:
        self.inline = False
        # Whether the last trial found the thread to be of no use.
        self.backed_off = False
        self._load_cpu = 0.0
        self._threaded = _StepTime(0.0, 0.0, 0.0)
        self._rest = 1
        self._next_rest = _FIRST_REST
        self._window: list[_StepTime] = []
        # The wall and CPU clocks at the start of the step that is being measured.
        self._began: tuple[float, float] | None = None

    def interrupt(self) -> None:
        """The time up to the next batch is not that of a step."""
        self._began = None

    def note_load(self, cpu_seconds: float) -> None:
        self._load_cpu = cpu_seconds

    def step(self, queued: int) -> None:
        """Call before taking each batch, with the number that are ready."""
        began = self._began
        wall = time.perf_counter()
        cpu = time.thread_time()
        # A step whose batch was read before the thread stopped says nothing about loading inline.
        self._began = None if self.inline and queued else (wall, cpu)
        if began is None:
            return
        if self._rest:
            self._rest -= 1
            if not self._rest:
                self.inline = False
            return
        began_wall, began_cpu = began
        self._window.append(_StepTime(wall - began_wall, cpu - began_cpu, self._load_cpu))
        if len(self._window) == _WINDOW:
            median = _StepTime(*map(statistics.median, zip(*self._window, strict=True)))
            self._window.clear()
            if self.inline:
                self._end_trial(median)
            else:
                self._consider_trial(median)

    def _consider_trial(self, threaded: _StepTime) -> None:
        both_use_cpu = min(threaded.cpu, threaded.load_cpu) > _LEAST_CPU_SHARE * threaded.wall
        if both_use_cpu and threaded.wall > _NO_OVERLAP * (threaded.cpu + threaded.load_cpu):
            self.inline = True
            self._began = None
            self._threaded = threaded

    def _end_trial(self, inline: _StepTime) -> None:
        threaded = self._threaded
        threaded_cpu = threaded.cpu + threaded.load_cpu
        # This compares the wall time for each second of CPU, without a division.
        thread_hid_nothing = threaded.wall * inline.cpu > _CLEARLY_LESS * inline.wall * threaded_cpu
        self.backed_off = thread_hid_nothing or inline.wall < _CLEARLY_LESS * threaded.wall
        self.inline = self.backed_off
        self._rest = 4 * self._next_rest if self.inline else self._next_rest
        self._next_rest *= 2


class BackOffToInline(Iterator[Item]):
    """Turns the threads of ``read_ahead`` off and on, as ``backoff`` decides."""

    def __init__(self, read_ahead: ReadAhead, backoff: Backoff, meter: Meter, warn: Callable[[], None]) -> None:
        self._read_ahead = read_ahead
        self._backoff = backoff
        self._meter = meter
        self._warn = warn
        backoff.interrupt()
        read_ahead.set_inline(backoff.inline)

    def __next__(self) -> Item:
        backoff = self._backoff
        pipeline = self._read_ahead.pipeline
        if pipeline is not None:
            # While the GPU has work, a step's time is the GPU's, and says nothing about the CPU.
            if self._meter.was_interrupted() or pipeline.is_held or self._meter.is_device_busy():
                backoff.interrupt()
            backoff.step(pipeline.queued)
            self._read_ahead.set_inline(backoff.inline)
            if backoff.backed_off:
                self._warn()
        item = next(self._read_ahead)
        backoff.note_load(item.cpu_seconds)
        return item
