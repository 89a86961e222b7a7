import time

import pytest

from lit_prefetch._lightning.feeding.backoff import Backoff


@pytest.mark.parametrize(
    ("load_cpu", "step_cpu", "threaded", "inline", "backs_off", "most_inline_steps"),
    [
        (10, 10, 27, 20, True, 300),  # Both hold the GIL.
        (10, 10, 20, 30, False, 25),  # It looks so, but the thread still hides a wait.
        (20, 1, 21, 41, False, 0),  # The step waits for a GPU: no trial is needed.
    ],
)
def test_backing_off(monkeypatch, load_cpu, step_cpu, threaded, inline, backs_off, most_inline_steps):
    clock, backoff, inline_steps = {"wall": 0, "cpu": 0}, Backoff(), 0
    monkeypatch.setattr(time, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(time, "thread_time", lambda: clock["cpu"])
    backoff.note_load(load_cpu)
    for _ in range(300):
        backoff.step(queued=0)
        inline_steps += backoff.inline
        clock["wall"] += inline if backoff.inline else threaded
        clock["cpu"] += step_cpu + load_cpu * backoff.inline
    assert backoff.backed_off == backs_off and 270 * backs_off <= inline_steps <= most_inline_steps


@pytest.mark.parametrize(("step_cpu", "threaded", "backs_off"), [(10, 21, True), (100, 100, False)])
def test_backing_off_on_a_machine_that_slows_down_during_the_trial(monkeypatch, step_cpu, threaded, backs_off):
    """In the second case the step spins on a GPU, and the thread hides all of the load."""
    clock, backoff = {"wall": 0, "cpu": 0}, Backoff()
    monkeypatch.setattr(time, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(time, "thread_time", lambda: clock["cpu"])
    backoff.note_load(10)
    for _ in range(40):
        backoff.step(queued=0)
        clock["wall"] += 1.5 * (step_cpu + 10) if backoff.inline else threaded
        clock["cpu"] += 1.5 * (step_cpu + 10) if backoff.inline else step_cpu
    assert backoff.backed_off == backs_off
