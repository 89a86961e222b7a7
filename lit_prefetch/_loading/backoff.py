"""Notice when reading ahead makes a loop slower than loading inline would."""

import statistics
import time

_WINDOW = 5
_FIRST_REST = 50


class Backoff:
    """Compares the time a step takes, load included, with the thread and without it.

    Two threads that both run Python take turns at the GIL, and pay for every hand-over. A trial without
    the thread costs time wherever the thread helps, so it is made only if the CPU clocks show no overlap.
    Inline wins if it takes less time, or no more for each second of CPU: a shared machine's speed can
    change by half between two windows, and that ratio does not. A decision is tested again after a rest,
    which doubles each time.
    """

    def __init__(self) -> None:
        self.inline = False
        # Whether the last trial found the thread to be of no use.
        self.backed_off = False
        self.load_cpu = 0.0
        self._threaded_step = self._threaded_cpu = 0.0
        self._rest, self._next_rest = 1, _FIRST_REST
        self._window: list[tuple[float, float, float]] = []
        self._last: tuple[float, float] | None = None

    def interrupt(self) -> None:
        """The time up to the next batch is not that of a step."""
        self._last = None

    def note_load(self, cpu_seconds: float) -> None:
        self.load_cpu = cpu_seconds

    def step(self, queued: int) -> None:
        """Call before taking each batch, with the number that are ready."""
        last, now = self._last, (time.perf_counter(), time.thread_time())
        # A step whose batch was read before the thread stopped says nothing about loading inline.
        self._last = None if self.inline and queued else now
        if last is None:
            return
        if self._rest:
            self._rest -= 1
            if not self._rest:
                self.inline = False
            return
        self._window.append((now[0] - last[0], now[1] - last[1], self.load_cpu))
        if len(self._window) == _WINDOW:
            wall, cpu, load_cpu = (statistics.median(column) for column in zip(*self._window, strict=True))
            self._window.clear()
            self._decide(wall, cpu, load_cpu)

    def _decide(self, wall: float, cpu: float, load_cpu: float) -> None:
        if self.inline:
            hid_nothing = self._threaded_step * cpu > 0.97 * wall * self._threaded_cpu
            self.inline = self.backed_off = hid_nothing or wall < 0.97 * self._threaded_step
            self._rest, self._next_rest = self._next_rest * (4 if self.inline else 1), self._next_rest * 2
        elif min(cpu, load_cpu) > 0.08 * wall and wall > 0.9 * (cpu + load_cpu):
            self.inline, self._last = True, None
            self._threaded_step, self._threaded_cpu = wall, cpu + load_cpu
