"""Where a sample's time goes. It follows the calls of one thread, and changes none of the user's objects."""

import functools
import gc
import math
import multiprocessing
import os
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lit_prefetch._adapters import phases
from lit_prefetch._utils.object_graph import is_users_code, own_attributes

# All the time that no other phase has.
REST = "dataset"
_CALLS_OF_OBJECTS = ("__call__", "forward")
# How much loading one request profiles, over all workers. It is checked between batches.
_SECONDS_A_REQUEST = 0.2
# Code of many small calls runs 30 times slower under a profiler. This many calls and returns cost under a second.
MAX_EVENTS_PER_BATCH = 500_000


@dataclass
class SampleTimes:
    # By phase, in the order of their first calls. The profiler's own time is left out.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # The phases that are steps of a transform.
    steps: set[str] = field(default_factory=set)
    # The part of those seconds in which the thread used no CPU.
    idle_seconds: float = 0.0

    def add(self, other: "SampleTimes") -> None:
        for phase, seconds in other.seconds.items():
            self.seconds[phase] += seconds
        self.steps |= other.steps
        self.idle_seconds += other.idle_seconds

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def shares(self) -> dict[str, float]:
        total = self.total
        return {phase: seconds / total for phase, seconds in self.seconds.items() if total}


class _Call(NamedTuple):
    # The frame, or the built-in function, whose return ends it.
    owner: object
    phase: str
    # Whether the functions and the objects that it calls may have phases of their own.
    is_open: bool = False
    holds_steps: bool = False


class _EventCost(NamedTuple):
    """The seconds that go into one call, or one return."""

    # Python's work to tell the profiler. It would count against code that makes many small calls.
    overhead: float = 0.0
    # The time without a profiler. No event counts for less, as subtracting a noisy overhead could leave nothing.
    unprofiled: float = 0.0


class _Profiler:
    """The innermost call that has a phase gets the time."""

    def __init__(self, cost: _EventCost, max_events: float = math.inf) -> None:
        self._cost = cost
        self._events_left = max_events
        self.times = SampleTimes()
        self.is_complete = True
        self._calls = [_Call(None, REST, is_open=True)]
        # For each function: its phase, if it always has one, and whether it is the user's.
        self._functions: dict[CodeType, tuple[str | None, bool]] = {}
        self._since = time.perf_counter()
        self._collecting_since: float | None = None

    def on_event(self, frame: FrameType, event: str, function: object) -> None:
        current = self._calls[-1]
        if self._collecting_since is None:
            self.times.seconds[current.phase] += max(time.perf_counter() - self._since, self._cost.unprofiled)
        if event in ("call", "c_call"):
            if current.phase != phases.START_UP:
                with suppress(Exception):  # It would be raised in the user's code.
                    self._enter(frame if event == "call" else None, function, current)
        elif current.owner is (frame if event == "return" else function):
            self._calls.pop()
        self._events_left -= 1
        if self._events_left <= 0:
            sys.setprofile(None)
        self._since = time.perf_counter() + self._cost.overhead

    # The underscore keeps `_call_of` from taking this callback for a step of a transform.
    def _on_collection(self, stage: str, details: dict[str, int]) -> None:
        """Leave out a full collection that Python starts. It falls on any step, and can outlast the whole profile."""
        if details["generation"] < 2 or self._calls[-1].owner is gc.collect:
            return
        if stage == "start":
            self._collecting_since = time.perf_counter()
        elif self._collecting_since is not None:
            self._since += time.perf_counter() - self._collecting_since
            self._collecting_since = None

    def _enter(self, frame: FrameType | None, built_in: object, current: _Call) -> None:
        call: _Call | None
        if built_in is gc.collect:
            # The phase stays. `_on_collection` sees from this entry that the code asked for the collection.
            call = _Call(built_in, current.phase)
        elif frame is None:
            phase = phases.phase_of_built_in(built_in)
            call = None if phase is None else _Call(built_in, phase)
        else:
            call = self._call_of(frame, current)
        if call is not None and call.phase == phases.COMPILED:
            sys.setprofile(None)
            self.is_complete = False
        elif call is not None:
            self._calls.append(call)

    def _call_of(self, frame: FrameType, current: _Call) -> _Call | None:
        code = frame.f_code
        if code not in self._functions:
            is_in_a_module = "__spec__" in frame.f_globals  # Unlike the code that `namedtuple` makes.
            is_users = is_in_a_module and is_users_code(code.co_filename, frame.f_globals)
            self._functions[code] = (phases.phase_of_function(frame), is_users)
        phase, is_users = self._functions[code]
        if phase is not None:
            phase = phases.phase_of_call(phase, frame)
            return None if phase is None else _Call(frame, phase)
        name = code.co_name
        is_called_by_holder = current.holds_steps and frame.f_back is current.owner
        if name in _CALLS_OF_OBJECTS and code.co_argcount and current.is_open:
            callee = frame.f_locals[code.co_varnames[0]]
            if phases.holds_steps(type(callee), own_attributes(callee)):
                return _Call(frame, current.phase, is_open=True, holds_steps=True)
            if is_users or is_called_by_holder or phases.is_step(type(callee)):
                name = type(callee).__name__
                # A user's wrapper may hold a pipeline, and a Lambda only calls the function that matters.
                return self._step(frame, name, is_open=is_users or name == "Lambda")
        if not current.is_open or name.startswith("__") or (name.startswith("<") and name != "<lambda>"):
            return None
        if name == "<lambda>":
            name = f"the lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        if is_users:
            is_step = current.holds_steps or current.phase in self.times.steps
            return self._step(frame, name, is_open=True) if is_step else _Call(frame, name, is_open=True)
        is_helper = name.startswith("_") or (frame.f_back is not None and frame.f_back.f_globals is frame.f_globals)
        return self._step(frame, name, is_open=False) if is_called_by_holder and not is_helper else None

    def _step(self, frame: FrameType, name: str, is_open: bool) -> _Call:
        self.times.steps.add(name)
        return _Call(frame, name, is_open)


@functools.cache
def _event_cost(calls: int = 100) -> _EventCost:
    def nothing() -> None:
        pass

    def profiled() -> float:
        profiler = _Profiler(_EventCost())
        sys.setprofile(profiler.on_event)
        for _ in range(calls):
            nothing()
        sys.setprofile(None)
        return profiler.times.total

    unprofiled = min(timeit.repeat(nothing, number=calls, repeat=3)) / (2 * calls)
    whole = min(profiled() for _ in range(3)) / (2 * calls)
    return _EventCost(whole - unprofiled, unprofiled)


@contextmanager
def profiling(record: Callable[[SampleTimes], None], max_events: float = math.inf) -> Iterator[None]:
    """Profile this thread, up to ``max_events``. Nothing is recorded under another profiler, or with compiled code."""
    if sys.getprofile() is not None:
        yield
        return
    profiler = _Profiler(_event_cost(), max_events)
    began = time.perf_counter()
    began_cpu = time.thread_time()
    gc.callbacks.append(profiler._on_collection)
    sys.setprofile(profiler.on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.callbacks.remove(profiler._on_collection)
    times = profiler.times
    idle_share = 1 - (time.thread_time() - began_cpu) / (time.perf_counter() - began)
    times.seconds.pop(phases.START_UP, None)
    times.idle_seconds = max(0.0, idle_share) * times.total
    if profiler.is_complete:
        record(times)


class ProfileRequest:
    """Asks a loader's workers to profile their next batches. Until then, it costs each batch one comparison."""

    def __init__(self, seconds_left: Any = None) -> None:
        self._seconds_left = multiprocessing.RawValue("d", 0.0) if seconds_left is None else seconds_left

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be passed only to a process that is being started.
        return ProfileRequest, (None if get_spawning_popen() is None else self._seconds_left,)

    def ask(self) -> None:
        self._seconds_left.value = _SECONDS_A_REQUEST

    @property
    def is_open(self) -> bool:
        return bool(self._seconds_left.value > 0)

    @property
    def is_half_done(self) -> bool:
        return bool(self._seconds_left.value <= _SECONDS_A_REQUEST / 2)

    def spend(self, seconds: float) -> None:
        self._seconds_left.value -= seconds
