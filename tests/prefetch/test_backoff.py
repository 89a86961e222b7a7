"""When a loader goes without its thread, on a clock that the test sets. No batch depends on it."""

import itertools
import random
import time

import pytest
import torch
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._prefetch.backoff import Backoff
from lit_prefetch._prefetch.source import Item
from lit_prefetch._report.meter import Meter, Timed
from tests.helpers import Drawing, Numbers, Recorder, seed_all, trainer

pytestmark = pytest.mark.usefixtures("backing_off")


def fake_clock(monkeypatch):
    """Return the milliseconds of wall and CPU time, for the test to advance."""
    clock = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: clock["wall"] / 1000)
    monkeypatch.setattr(time, "thread_time", lambda: clock["cpu"] / 1000)
    return clock


def inline_steps(monkeypatch, load, step_cpu, threaded, inline, *, has_workers=False, slowdown=1.0):
    """Return how many of 300 steps load inline, and whether the user is told. All times are milliseconds."""
    clock, told, count = fake_clock(monkeypatch), [], 0
    backoff = Backoff(None, lambda: told.append(True))
    backoff.begin_pass(has_workers)
    load_wall, load_cpu = load
    for _ in range(300):
        is_inline = backoff.step()
        backoff.record(Item(None, load_seconds=load_wall / 1000, cpu_seconds=load_cpu / 1000), not is_inline)
        count += is_inline
        clock["wall"] += slowdown * inline if is_inline else threaded
        clock["cpu"] += slowdown * (step_cpu + load_cpu) if is_inline else step_cpu
    return count, bool(told)


@pytest.mark.parametrize(
    ("load", "step_cpu", "threaded", "inline", "options", "backs_off", "is_told"),
    [
        pytest.param((10, 10), 10, 27, 20, {}, True, True, id="both hold the GIL"),
        pytest.param((10, 10), 10, 21, 20, {"slowdown": 1.5}, True, True, id="the machine slows down"),
        pytest.param((0.02, 0.02), 0.3, 0.5, 0.32, {}, True, False, id="ready batches"),
        pytest.param((0.3, 0.3), 1, 1.5, 1.3, {"has_workers": True}, True, False, id="workers load ahead"),
        pytest.param((10, 10), 10, 12, 20, {}, False, False, id="loading releases the GIL"),
        pytest.param((20, 20), 1, 21, 41, {}, False, False, id="the step waits for a device"),
        pytest.param((20, 1), 20, 21, 40, {}, False, False, id="loading waits for a disk"),
        pytest.param((10, 10), 100, 100, 110, {"slowdown": 1.5}, False, False, id="the step spins on a device"),
    ],
)
def test_the_choice(monkeypatch, load, step_cpu, threaded, inline, options, backs_off, is_told):
    count, told = inline_steps(monkeypatch, load, step_cpu, threaded, inline, **options)
    assert count > 270 if backs_off else count < 20
    assert told == is_told


def test_steps_that_only_empty_a_full_queue_are_no_gain_of_the_threads(monkeypatch):
    clock = fake_clock(monkeypatch)
    backoff = Backoff(None, lambda: None)
    for step in range(40):
        is_inline = backoff.step()
        fill = 0.0 if is_inline else max(0.0, 1 - step / 4)
        backoff.record(Item(None, load_seconds=0.001, cpu_seconds=0.001, queue_fill=fill), not is_inline)
        # The thread gets no turn while the queue has batches. After that it competes with the step.
        clock["wall"] += 2 if is_inline else 1 if fill else 2.3
        clock["cpu"] += 2 if is_inline else 1
    assert backoff.is_inline


@pytest.mark.parametrize(("load", "step", "share"), [(20, 2, 0.9), (20, 10, 0.5), (10, 20, 0)])
def test_a_step_that_waits_for_the_gil_counts_as_waiting_though_each_batch_is_ready(monkeypatch, load, step, share):
    clock = fake_clock(monkeypatch)
    backoff = Backoff(None, lambda: None)

    def items():
        while True:
            is_inline = backoff.step()
            item = Item(None, load_seconds=load / 1000, cpu_seconds=load / 1000, queue_fill=1.0)
            backoff.record(item, not is_inline)
            yield item
            clock["wall"] += load + step if is_inline else max(load, step)
            clock["cpu"] += load + 1 if is_inline else 1

    meter = Meter()
    stats = meter.add_stage("train", torch.device("cpu"))
    list(itertools.islice(Timed(items(), meter, "train"), 200))
    assert not backoff.is_inline
    assert stats.wait_fraction == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(("taking", "queue_fill", "share"), [(0.2, 0.0, 0), (1, 0.5, 0), (1, 0.0, 0.5)])
def test_the_time_to_hand_a_batch_over_is_no_wait_for_data(monkeypatch, taking, queue_fill, share):
    clock = fake_clock(monkeypatch)

    def items():
        while True:
            clock["wall"] += taking
            yield Item(None, queue_fill=queue_fill)

    meter = Meter()
    stats = meter.add_stage("train", torch.device("cpu"))
    for _ in itertools.islice(Timed(items(), meter, "train"), 200):
        clock["wall"] += 1
    assert stats.wait_fraction == pytest.approx(share, abs=0.01)


def flip_at_random(monkeypatch):
    choices = random.Random(0)

    def step(backoff):
        backoff.is_inline ^= choices.random() < 0.3
        return backoff.is_inline

    monkeypatch.setattr(Backoff, "step", step)


@pytest.mark.parametrize("dataset", [Numbers, Drawing])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.each_value_once
def test_a_fit_is_stocks_however_often_the_choice_changes(monkeypatch, dataset, workers):
    flip_at_random(monkeypatch)
    results = []
    for callbacks in ([], [PrefetchCallback()]):
        seed_all(0)
        model = Recorder(dropout=0.5)
        loaders = DataLoader(dataset(120), 2, shuffle=True, num_workers=workers), DataLoader(dataset(20), 2)
        trainer(callbacks=callbacks, val_check_interval=25).fit(model, *loaders)
        results.append((model.seen, model.weights()))
    assert results[0] == results[1]


def test_a_datamodule_gives_the_same_batches_however_often_the_choice_changes(monkeypatch):
    flip_at_random(monkeypatch)
    seen = []
    for depth in (0, 4):
        model = Recorder()
        trainer().fit(model, PrefetchDataModule(Drawing(120), Drawing(9), batch_size=2, seed=0, depth=depth))
        seen.append(model.seen)
    assert seen[0] == seen[1]


def test_a_source_that_reuses_its_memory_never_overwrites_the_batch_in_use(monkeypatch):
    flip_at_random(monkeypatch)
    buffer = torch.zeros(1)
    source = (buffer.fill_(number) for number in range(300))
    for number, batch in zip(itertools.count(), Prefetcher(source, "cpu")):
        time.sleep(0)  # Let the thread run.
        assert batch.item() == number
