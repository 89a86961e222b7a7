import itertools
import os
import signal
import threading
import traceback

import pytest
import torch

from lit_prefetch import BackgroundGenerator, PrefetchWarning, paused
from lit_prefetch._prefetch import fork_barrier
from tests.helpers import nothing_left, our_threads, run, until


def counting(log):
    for number in itertools.count():
        log.append(number)
        yield number


@pytest.mark.parametrize("items", [[], [None], [1, None, 3], list(range(200))])
@pytest.mark.parametrize("timeout", [None, 30])
def test_items_arrive_in_order_and_the_end_repeats(items, timeout):
    generator = BackgroundGenerator(items, timeout=timeout)
    assert list(generator) == items
    for _ in range(2):
        with pytest.raises(StopIteration):
            next(generator)


def test_the_bound_counts_the_item_in_flight():
    log = []
    with BackgroundGenerator(counting(log), depth=3) as generator:
        until(lambda: len(log) == 3)
        assert next(generator) == 0
        until(lambda: len(log) >= 4)
    assert len(log) == 4


def test_no_bound_reads_everything():
    log = []
    with BackgroundGenerator(itertools.islice(counting(log), 500), depth=None) as generator:
        until(lambda: len(log) == 500)
        assert list(generator) == log


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_an_error_comes_in_its_place_with_its_traceback(kind):
    def culprit():
        yield from range(5)
        raise kind("five")

    generator = BackgroundGenerator(culprit())
    assert list(itertools.islice(generator, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(kind, match="five") as caught:
        next(generator)
    assert "culprit" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert list(generator) == []


def test_close_with_and_break_end_the_thread():
    with nothing_left():
        BackgroundGenerator(itertools.count()).close()
    with nothing_left(), BackgroundGenerator(itertools.count()) as generator:
        next(generator)
    with nothing_left():
        for _ in BackgroundGenerator(itertools.count()):
            break


def test_ctrl_c_reaches_a_waiting_consumer_and_ends_the_thread():
    release, before = threading.Event(), our_threads()

    def source():
        yield 0
        asked.wait()
        os.kill(os.getpid(), signal.SIGINT)
        release.wait()
        yield from itertools.count()

    asked = threading.Event()
    generator = BackgroundGenerator(source())
    next(generator)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, asked.set).start()
        next(generator)
    release.set()
    until(lambda: our_threads() <= before)


@pytest.mark.slow
def test_an_unclosed_generator_lets_the_interpreter_exit():
    code = """
import itertools, threading, torch
from lit_prefetch import BackgroundGenerator
busy = BackgroundGenerator((torch.rand(99, 99).inverse() for _ in itertools.count()), depth=None)
stuck = BackgroundGenerator(iter(threading.Event().wait, 0))
next(busy)
"""
    assert run("-c", code).stderr == ""


def test_a_stuck_source_is_named_and_then_abandoned():
    release = threading.Event()

    class Stuck:
        def __iter__(self):
            yield release.wait()

    generator = BackgroundGenerator(Stuck(), timeout=0.05)
    with pytest.raises(TimeoutError, match="Stuck"):
        next(generator)
    with pytest.warns(PrefetchWarning, match="Stuck.*abandoned"):
        generator.close()
    release.set()
    until(lambda: not our_threads())


def test_the_thread_has_the_callers_modes():
    def modes():
        yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    with torch.inference_mode(), torch.autocast("cpu"):
        generator = BackgroundGenerator(modes(), timeout=30)
    assert next(generator) == (False, True, True)


def test_paused_holds_producers_and_still_serves_the_pausing_thread():
    log = []
    with BackgroundGenerator(counting(log), depth=None) as busy, paused():
        count = len(log)
        threading.Event().wait(0.05)
        assert len(log) == count
        busy.close()
        assert next(BackgroundGenerator([7])) == 7


def test_a_fork_waits_for_the_item_in_flight():
    lock, inside = threading.Lock(), threading.Event()

    def source():
        with lock:
            inside.set()
            threading.Event().wait(0.2)
        yield

    with BackgroundGenerator(source()):
        inside.wait()
        if not (child := os.fork()):
            os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 1.5}, {"timeout": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BackgroundGenerator([], **options)


def test_paused_says_when_it_gives_up_on_a_slow_item(monkeypatch):
    monkeypatch.setattr(fork_barrier, "_PATIENCE", 0.01)
    is_reading, may_end = threading.Event(), threading.Event()

    def slow():
        is_reading.set()
        may_end.wait(20)
        yield 1

    with BackgroundGenerator(slow()):
        assert is_reading.wait(20)
        with pytest.warns(PrefetchWarning, match="could not pause a loading thread"), paused():
            may_end.set()
