"""With automatic workers: load inline if workers cost more than they save, and go back to them if that changes.

Loading moves each way at most once. A user's code is measured in the workers, so slow samples never run in the main
process, and no sample is loaded only to be measured.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lit_prefetch._core.closing import close, started
from lit_prefetch._workers.checks import Checks
from lit_prefetch._workers.inline import InlineLoader
from lit_prefetch._workers.payoff import Cycle, WorkerCosts
from lit_prefetch._workers.tasks import BatchTask, LoadedBatch, Result

# Loading inline has a fixed cost for each call, so small batches are loaded a few at a time.
_SECONDS_AT_A_TIME = 0.005
_MOST_BATCHES_AT_A_TIME = 16
# Workers come back after so many measurements in a row, over so long, have favoured them. Less would be noise.
_LEAST_MEASUREMENTS = 3
_LEAST_SECONDS = 0.5


class Workers(NamedTuple):
    """The workers, as one pass uses them."""

    # Starts them if need be, and returns the results of these tasks.
    run: Callable[[Iterator[BatchTask]], Iterator[Result]]
    # Ends them, once no other pass uses them.
    release: Callable[[], None]


class _Tasks:
    """A pass's tasks. Those that could not be loaded inline come first."""

    def __init__(self, tasks: Iterator[BatchTask]) -> None:
        self._tasks = tasks
        self._has_ended = False
        self.returned: deque[BatchTask] = deque()

    @property
    def are_done(self) -> bool:
        return self._has_ended and not self.returned

    def take(self, count: int) -> list[BatchTask]:
        taken: list[BatchTask] = []
        while len(taken) < count and not self.are_done:
            task = self.returned.popleft() if self.returned else next(self._tasks, None)
            if task is None:
                self._has_ended = True
            else:
                taken.append(task)
        return taken


class AutomaticWorkers:
    """Remembers its choice from pass to pass."""

    def __init__(
        self,
        inline: InlineLoader,
        workers_pay: Callable[[Cycle, WorkerCosts], bool],
        *,
        starts_inline: bool = False,
        restarts_workers: bool = False,
    ) -> None:
        """``restarts_workers`` says that each pass has to start new processes."""
        self.is_inline = starts_inline
        self._inline = inline
        self._workers_pay = workers_pay
        self._restarts_workers = restarts_workers
        self._costs = WorkerCosts()
        self._stays_with_workers = False
        self._checks: Checks | None = None
        # How long each of the latest measurements took, as long as all have favoured workers.
        self._favouring_workers: list[float] = []
        self._batches_at_a_time = 1

    @property
    def needs_main_thread(self) -> bool:
        return self.is_inline and self._inline.stands_in_for_processes

    def run(self, tasks: Iterator[BatchTask], workers: Workers, steps: int | None) -> Iterator[Result]:
        """Start any workers now, on this thread. ``steps`` is the length of the pass, if it is known."""
        return started(self._results(_Tasks(tasks), workers, steps))

    def _results(self, tasks: _Tasks, workers: Workers, steps: int | None) -> Iterator[Result | None]:
        results = self._load_until_switch(tasks, workers, steps)
        try:
            yield None
            yield from results
            while not tasks.are_done:
                results = self._load_until_switch(tasks, workers, steps)
                yield from results
        finally:
            close(results)

    def _load_until_switch(self, tasks: _Tasks, workers: Workers, steps: int | None) -> Iterator[Result]:
        """Return the results up to the end of the pass, or until loading switches between inline and workers."""
        if self.is_inline:
            return self._load_inline(tasks)
        return started(self._load_on_workers(tasks, workers, steps))

    def _load_on_workers(self, tasks: _Tasks, workers: Workers, steps: int | None) -> Iterator[Result | None]:
        if self._checks is None or self._checks.under_way:  # An earlier pass may have ended without their results.
            self._checks = self._inline.new_checks()
        checks = self._checks
        began = time.perf_counter()
        results = workers.run(self._tasks_for_workers(tasks, checks))
        if self._restarts_workers and steps:
            self._costs.start = (time.perf_counter() - began) / steps
        try:
            yield None
            while True:
                cpu_began = time.thread_time()
                result = next(results, None)
                if result is None:
                    return
                if isinstance(result, LoadedBatch) and not self._stays_with_workers:
                    self._costs.note(result, receiving_seconds=time.thread_time() - cpu_began)
                    self._consider_inline(result, checks)
                yield result
                del result
        finally:
            close(results)
            if self.is_inline:
                workers.release()

    def _tasks_for_workers(self, tasks: _Tasks, checks: Checks | None) -> Iterator[BatchTask]:
        """When this ends, the workers finish the tasks that they have."""
        while not self.is_inline and not tasks.are_done:
            for task in tasks.take(1):
                yield task if checks is None or self._stays_with_workers else checks.added_to(task)

    def _consider_inline(self, loaded: LoadedBatch, checks: Checks | None) -> None:
        if loaded.has_side_effects:
            self._keep_workers()
            return
        if checks is not None and loaded.has_side_effects is not None:
            checks.under_way -= 1
        is_cheap = not self._workers_pay(self._costs.best_inline(), self._costs)
        if is_cheap and (checks is None or checks.are_complete) and self._inline.can_run_here():
            self.is_inline = True
        loaded.needs_inline = self._inline.stands_in_for_processes and (is_cheap or self.is_inline)

    def _load_inline(self, tasks: _Tasks) -> Iterator[Result]:
        while self.is_inline and not tasks.are_done:
            group = tasks.take(self._batches_at_a_time)
            if not group:
                return
            began = time.perf_counter()
            cpu_began = time.process_time()
            results = self._inline.load(group) if self._inline.can_run_here() else None
            loaded_at = time.perf_counter()
            if results is None:
                tasks.returned.extend(group)
                self._keep_workers()
                return
            while results:
                yield results.pop(0)
            load = (loaded_at - began) / len(group)
            step = (time.perf_counter() - loaded_at) / len(group)
            cpu = (time.process_time() - cpu_began) / len(group)
            if self._inline.stands_in_for_processes:
                fitting = int(_SECONDS_AT_A_TIME / max(load, 1e-9))
                self._batches_at_a_time = max(1, min(fitting, _MOST_BATCHES_AT_A_TIME))
            self._consider_workers(Cycle(load, step, cpu), len(group))

    def _consider_workers(self, cycle: Cycle, batches: int) -> None:
        if not self._workers_pay(cycle, self._costs):
            self._favouring_workers.clear()
            return
        self._favouring_workers.append(batches * (cycle.load + cycle.step))
        if len(self._favouring_workers) >= _LEAST_MEASUREMENTS and sum(self._favouring_workers) >= _LEAST_SECONDS:
            self._keep_workers()

    def _keep_workers(self) -> None:
        self.is_inline = False
        self._stays_with_workers = True
