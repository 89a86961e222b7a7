"""A signal is held until the optimizer step or the validation has ended."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from benchmarks.soak import signals as soak
from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch._lightning import stopping
from lit_prefetch._utils.ranks import StopAgreement
from tests.helpers import Numbers, Recorder, nothing_left, trainer, until
from tests.lightning.preemption import Job, Stop, Stopper
from tests.scripts import run_script

TERM, INT = signal.SIGTERM, signal.SIGINT


def fit(*callbacks, data=None, model=None, **options):
    """Return the module, and the exception that the callbacks were told of."""
    told = []
    model = model or Recorder()
    listener = LambdaCallback(on_exception=lambda _, __, exception: told.append(exception))
    runner = trainer(callbacks=[PrefetchCallback(resume=True, report=False), *callbacks, listener], **options)
    try:
        runner.fit(model, data or DataLoader(Numbers(16), 4), DataLoader(Numbers(6), 2))
    except SystemExit:
        assert told
    return model, next(iter(told), None)


@pytest.mark.parametrize(("number", "kind"), [(TERM, SIGTERMException), (INT, KeyboardInterrupt)])
@pytest.mark.parametrize(
    ("hook", "call", "options", "trained", "validated"),
    [
        ("on_before_optimizer_step", 2, {}, 2, 0),
        ("on_train_batch_start", 1, {"accumulate_grad_batches": 3}, 3, 0),
        ("on_train_batch_start", 4, {}, 4, 0),
        ("on_validation_batch_start", 1, {}, 4, 3),
        ("on_train_epoch_end", 1, {}, 4, 3),
        ("on_train_batch_start", 3, {"max_steps": 3}, 3, 0),
        ("on_train_end", 1, {}, 8, 6),
    ],
)
def test_where_a_fit_stops(number, kind, hook, call, options, trained, validated):
    before = signal.getsignal(TERM), signal.getsignal(INT)
    with nothing_left():
        model, exception = fit(Stopper(Stop(number, hook, call)), num_sanity_val_steps=0, **options)
    assert type(exception) is kind
    assert (len(model.seen["train"]), len(model.seen["val"])) == (trained, validated)
    assert (signal.getsignal(TERM), signal.getsignal(INT)) == before


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_start", None])
def test_the_handlers_come_back_after_any_ending(hook):
    before = signal.getsignal(TERM), signal.getsignal(INT)
    callbacks = [LambdaCallback(**{hook: lambda *_, **__: 1 / 0})] if hook else []
    try:
        fit(*callbacks)
    except ZeroDivisionError:
        assert hook
    assert (signal.getsignal(TERM), signal.getsignal(INT)) == before


@pytest.mark.parametrize("number", [TERM, INT])
@pytest.mark.parametrize(("echo_seconds", "trained"), [(-1, 0), (60, 1)])
def test_a_second_signal_stops_at_once_unless_it_is_an_echo(monkeypatch, number, echo_seconds, trained):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", echo_seconds)
    model, _ = fit(Stopper(Stop(number, "on_train_batch_start")), Stopper(Stop(number, "on_train_batch_start")))
    assert len(model.seen["train"]) == trained


@pytest.mark.parametrize(("number", "trained"), [(TERM, 2), (INT, 8)])
def test_a_scripts_own_handler_runs_after_the_step(number, trained):
    model, calls = Recorder(), []
    before = signal.signal(number, lambda *_: calls.append(len(model.seen["train"])))
    try:
        fit(Stopper(Stop(number, "on_train_batch_start", 2)), model=model)
    finally:
        signal.signal(number, before)
    assert (calls, len(model.seen["train"])) == ([2], trained)


def test_a_pipe_that_the_signal_has_closed_costs_no_checkpoint(monkeypatch):
    def broken(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(stopping.os, "write", broken)
    monkeypatch.setattr("builtins.print", broken)
    with pytest.raises(SIGTERMException):
        Job("DataModule").fit("job", Stop(TERM, "on_before_backward", 2))
    assert torch.load("job/on_exception.ckpt")["global_step"] == 2


def test_without_the_option_ctrl_c_stops_at_once():
    model = Recorder()
    with pytest.raises(SystemExit):
        callbacks = [PrefetchCallback(), Stopper(Stop(INT, "on_train_batch_start"))]
        trainer(callbacks=callbacks).fit(model, DataLoader(Numbers(8), 4))
    assert model.seen["train"] == []


def test_a_fit_on_another_thread_holds_nothing():
    with ThreadPoolExecutor(1) as pool:
        model, exception = pool.submit(fit).result()
    assert (len(model.seen["train"]), exception) == (8, None)


def test_a_process_that_a_hook_forks_can_be_terminated():
    def fork_and_terminate(*_):
        context = multiprocessing.get_context("fork")
        has_begun = context.Event()
        child = context.Process(target=lambda: (has_begun.set(), time.sleep(60)))
        child.start()
        has_begun.wait(20)
        child.terminate()
        child.join(20)
        codes.append(child.exitcode)

    codes = []
    fit(LambdaCallback(on_train_start=fork_and_terminate))
    assert codes == [-TERM]


def loaders_with_workers(method):
    options = {"num_workers": 1, "multiprocessing_context": method}
    return {
        "DataLoader": DataLoader(Numbers(40), 1, prefetch_factor=1, **options),
        "DataModule": PrefetchDataModule(Numbers(40), batch_size=1, worker_type="process", **options),
    }


@pytest.mark.parametrize(
    ("kind", "method", "number"),
    [
        ("DataLoader", "fork", TERM),
        ("DataLoader", "fork", INT),
        ("DataModule", "fork", TERM),
        pytest.param("DataLoader", "spawn", TERM, marks=pytest.mark.slow),
    ],
)
def test_workers_that_get_the_signal_too_serve_the_rest_of_the_step(kind, method, number):
    def signal_everyone(*_):
        for worker in set(multiprocessing.active_children()) - others:
            os.kill(worker.pid, number)
        signal.raise_signal(number)

    others, model = set(multiprocessing.active_children()), Recorder()
    callbacks = [PrefetchCallback(resume=True), LambdaCallback(on_train_batch_start=signal_everyone)]
    with pytest.raises(SystemExit):
        trainer(callbacks=callbacks, accumulate_grad_batches=30).fit(model, loaders_with_workers(method)[kind])
    assert len(model.seen["train"]) == 30
    until(lambda: set(multiprocessing.active_children()) <= others)


def test_persistent_workers_can_be_terminated_after_the_fit():
    others = set(multiprocessing.active_children())
    loader = DataLoader(Numbers(8), 4, num_workers=1, persistent_workers=True)
    fit(LambdaCallback(on_train_start=lambda *_: list(loader)))
    (worker,) = set(multiprocessing.active_children()) - others
    worker.terminate()
    worker.join(20)
    assert worker.exitcode == 0


@pytest.fixture
def agreements(monkeypatch):
    """Three ranks in one process, with the signals of each."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    monkeypatch.setattr(
        "lit_prefetch._utils.ranks.new_store_connection", lambda: dist.TCPStore("127.0.0.1", server.port)
    )
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    signals = [set(), set(), set()]
    ranks = [StopAgreement("job", own) for own in signals]
    yield ranks, signals
    for rank in ranks:
        rank.close()


def test_ranks_that_are_far_apart_act_at_one_point(agreements):
    ranks, signals = agreements
    points = [0, 50, 7]
    for rank, passed in zip(ranks, points, strict=True):  # None waits for another.
        assert not any(rank.pass_point() for _ in range(passed))
    for number in (signal.SIGUSR1, TERM):
        signals[0].add(number)
        expected = max(points) + 1
        for index, rank in enumerate(ranks):
            acted_on = ()
            while not acted_on:
                acted_on = rank.pass_point()
                points[index] += 1
            assert (points[index], acted_on) == (expected, {number})


def test_a_rank_that_is_gone_is_not_waited_for_long(agreements, monkeypatch):
    ranks, signals = agreements
    ranks[2].close()
    monkeypatch.setattr("lit_prefetch._utils.ranks._PATIENCE", 0.5)
    signals[0].add(TERM)
    with pytest.raises(RuntimeError, match="of 3 ranks answered"):
        ranks[0].pass_point()


class OnRankOne(Stopper):
    def count(self, trainer, *_, **__):
        if trainer.global_rank == 1:
            super().count(trainer)


def two_forked_ranks_stop_together_and_resume(hook):
    for folder in ("stopped", "unbroken"):
        shutil.rmtree(folder, ignore_errors=True)
    job = Job("scaled", "plateau on the train epoch", "averaging", has_hooks=True)
    options = {"devices": 2, "strategy": "ddp_fork"}
    with pytest.raises(SIGTERMException):
        job.fit("stopped", callbacks=[OnRankOne(Stop(TERM, hook, 1 if hook == "on_train_end" else 2))], **options)
    assert torch.load("stopped/on_exception.ckpt")["global_step"] > 0
    resumed, unbroken = job.fit("stopped", **options), job.fit("unbroken", **options)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


class CountsExchanges(Recorder):
    """Notes each call into torch.distributed that the training thread makes between two steps."""

    def on_train_batch_end(self, *_):
        self.calls, self.stock = [], {}
        for name in ("broadcast", "all_reduce", "all_gather", "barrier"):
            self.stock[name] = getattr(dist, name)
            setattr(dist, name, lambda *_, name=name, **__: self.calls.append(name))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx:
            vars(dist).update(self.stock)
            assert self.calls == []
            self.checked += 1
        if batch_idx == 2:
            self.on_train_batch_end = lambda *_: None


def ranks_exchange_nothing_between_steps():
    model = CountsExchanges()
    model.register_buffer("checked", torch.zeros(()))
    runner = trainer(callbacks=[PrefetchCallback(resume=True)], devices=2, strategy="ddp_fork", max_epochs=1)
    runner.fit(model, DataLoader(Numbers(24), 4))
    assert model.checked == 2


@pytest.mark.slow
def test_two_forked_ranks():
    """In a new process, as one that has used autograd's threads cannot train in a fork."""
    code = """
from tests.lightning.test_signals import *
for hook in ("on_before_backward", "on_validation_batch_end", "on_train_end"):
    two_forked_ranks_stop_together_and_resume(hook)
ranks_exchange_nothing_between_steps()
"""
    run_script("-c", code)


@pytest.mark.slow
@pytest.mark.extra
def test_a_real_job_on_two_ranks_is_stopped_from_outside():
    job = Job("workers", "plateau on validation", "averaging")
    seconds = soak.stop_and_resume("Lightning's launcher, two ranks", job, random.Random(0), most_stops=1)
    assert len(seconds) == 1
