import functools
import gc
import json
import logging
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import Compose

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._loader.epochs import source_of
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._report import advice as advice_module
from lit_prefetch._report import reporter
from lit_prefetch._report.advice import Loading, advice
from lit_prefetch._report.reporter import Finding, lines
from lit_prefetch._report.stats import StageStats
from lit_prefetch._utils import profiler
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._datasets import Reception
from lit_prefetch.images._fusing.loader_fusing import Fusing
from tests.helpers import Numbers, Recorder, Stream, plain, trainer
from tests.scripts import run_script
from tests.selection import extra


def loading_of(loader, **options):
    return Loading(loader, source_of(loader), Reception(Receiver.HOST), **options)


class Slow(Numbers):
    def __getitem__(self, index):
        time.sleep(0.1)
        return super().__getitem__(index)


@pytest.mark.slow
def test_the_report_names_the_bottleneck(no_earlier_loaders, capsys):
    trainer(callbacks=[callback := PrefetchCallback()], max_epochs=1).fit(Recorder(), DataLoader(Slow(8)))
    text = capsys.readouterr().out
    assert "data-bound" in text and "raise num_workers" in text and callback.stats["train"].wait_fraction > 0.5
    slow_step = LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.1))
    trainer(callbacks=[callback, slow_step], max_epochs=1).fit(Recorder(), DataLoader(Numbers(8)))
    assert "compute-bound" in capsys.readouterr().out and callback.stats["train"].queue_fill > 0
    trainer(callbacks=[PrefetchCallback(report=False)]).fit(Recorder(), DataLoader(Numbers(2)))
    assert capsys.readouterr().out == ""


def test_stats_reach_the_logger_and_the_trace(tmp_path):
    data = PrefetchDataModule(
        Numbers(10), Numbers(3), batch_size=4, num_workers=0, device_transform=abs, trace="t/run.json"
    )
    trainer(logger=(logger := CSVLogger(".")), log_every_n_steps=2).fit(Recorder(), data)
    counts = {stage: (stats.steps, stats.samples, stats.epochs) for stage, stats in data.stats.items()}
    assert counts == {"sanity_check": (1, 3, 1), "train": (6, 20, 2), "val": (2, 6, 2)}
    columns = (tmp_path / logger.log_dir / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {f"prefetch/{stage}/{name}" for stage in ("train", "val") for name in StageStats().as_dict()} <= set(columns)
    spans = [event for event in json.loads((tmp_path / "t/run.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert all(span["dur"] >= 0 and span["ts"] >= 0 for span in spans)
    assert [sum(span["name"] == name for span in spans) for name in ("load", "copy", "wait", "step")] == [9] * 4


def test_the_slowest_rank_and_the_gain():
    waits = {"a": 1, "buy disks": 7.5, "c": 2}
    ranks = [{"train": Finding(StageStats(steps=10, seconds=10, wait_seconds=waits[x]), x)} for x in waits]
    text = "\n".join(lines(ranks))
    assert all(part in text for part in ("data-bound", "75%", "4.00x", "rank 1", "buy disks"))


def small(image):
    return np.array(image.resize((8, 8)))


@pytest.mark.parametrize(
    ("loader", "first_batch", "expected"),
    [
        (lambda _: DataLoader([0], num_workers=2), 0.9, "persistent_workers"),
        (lambda _: DataLoader([0], num_workers=1), 0, "from 1 to 2"),
        (lambda _: DataLoader(Stream(2)), 0, "each worker its own samples"),
        (lambda _: Loader(torch.arange(4), num_workers="auto"), 0, "workers would cost more than they save"),
        (lambda root: Loader(ImageFolder(root, small), num_workers=2), 0, "cache="),
        (lambda root: Loader(ImageFolder(root, small, "1GB"), num_workers=2), 0, "profile"),
        (lambda root: Loader(ImageFolder(root, CenterCrop(8)), num_workers=2), 0, "cache="),
    ],
)
def test_the_advice(folder, loader, first_batch, expected):
    stats = StageStats(steps=20, epochs=2, seconds=2, wait_seconds=1, first_batch_seconds=first_batch)
    loader = loader(folder)
    if isinstance(loader, Loader):
        with loader:
            list(loader)
    assert expected in advice(stats, loading_of(loader))


@pytest.mark.parametrize(
    ("workers", "seconds", "expected"), [(2, 0.01, "set num_workers=0"), (0, 0.01, "No change"), (1, 1, "from 1 to 2")]
)
def test_cheap_samples_need_no_workers(workers, seconds, expected):
    stats = StageStats(steps=20, samples=1000, epochs=2, seconds=2, wait_seconds=1)
    loading = loading_of(DataLoader([0], num_workers=workers))
    loading.fusings[0].count(FusionStats(fetches=20, seconds=seconds))
    assert expected in advice(stats, loading)


@pytest.mark.parametrize(
    ("phase", "options", "expected"),
    [
        ("Blur", {}, "speed up Blur, which takes 90%"),
        ("load_clip", {}, "@lit_prefetch.cached and pass cache='auto', as load_clip takes 90%"),
        ("load_clip", {"repeats": False}, "speed up load_clip"),
        ("decode with nibabel", {}, "@lit_prefetch.cached"),
        ("decode", {}, "pass cache='auto'"),
        ("decode", {"repeats": False}, "more CPUs"),
        ("collate", {}, "smaller samples"),
        ("idle", {}, "raise num_workers from 2 to 4, as the workers mostly wait"),
    ],
)
def test_the_advice_follows_the_profile(phase, options, expected):
    times = profiler.SampleTimes({"dataset": 0.1, phase: 0.9}, {"Blur"}, idle_seconds=0.9 * (phase == "idle"))
    loading = loading_of(DataLoader([0], num_workers=2), **options)
    loading.fusings[0].count(FusionStats(times=times))
    assert expected in advice(StageStats(steps=20, epochs=2, seconds=2, wait_seconds=1), loading)


def test_the_advice_is_for_the_stage_that_loses_the_most_time():
    train = Finding(StageStats(steps=10, seconds=10, wait_seconds=1.5), "for training")
    val = Finding(StageStats(steps=10, seconds=5, wait_seconds=4.2), "for validation")
    text = "\n".join(lines([{"train": train, "val": val}]))
    assert "Validation waited 84%" in text and "Validation lost the most time" in text
    assert text.endswith("Most likely to help: for validation.")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reporter, "_FIRST_PROFILE_SECONDS", 0.01)
    monkeypatch.setattr(reporter, "NOTICE_SECONDS", 0.0)


class Blur:
    def __call__(self, row):
        time.sleep(0.02)
        return row


class Blurred(Numbers):
    transform = Compose([Blur()])

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Blurred(16)),
        lambda: DataLoader(Blurred(16), num_workers=1),
        lambda: DataLoader(Blurred(32), num_workers=1, multiprocessing_context="forkserver"),
        extra(lambda: DataLoader(Blurred(32), num_workers=1, multiprocessing_context="spawn")),
        lambda: PrefetchDataModule(Blurred(24), batch_size=1, num_workers=1, worker_type="thread"),
        lambda: PrefetchDataModule(Blurred(24), batch_size=1, num_workers=1, worker_type="process"),
    ],
)
def test_a_run_that_waits_hears_so_once_and_its_slow_step_is_named(impatient, capsys, monkeypatch, data):
    monkeypatch.setattr(reporter, "DATA_BOUND", 0.001)  # Spawning takes longer than the rest.
    monkeypatch.setattr(advice_module, "_on_start_up", lambda *_: None)
    trainer(callbacks=[PrefetchCallback()], max_epochs=1).fit(model := Recorder(), loader := data())
    notice, summary = capsys.readouterr().out.split("lit_prefetch: training was data-bound")
    assert notice.count("lit_prefetch: training is waiting for data") == notice.count("Most likely to help") == 1
    assert "A sample's time goes to: Blur " in summary
    assert len(model.seen["train"]) == len(loader.dataset if isinstance(loader, DataLoader) else loader.train)


def test_a_profile_that_the_end_of_the_run_cuts_short_does_not_replace_a_whole_one():
    fusing = Fusing()

    def collate_the_last_batch():
        fusing.ask_for_profile()
        with fusing.caching():
            default_collate([1])

    profiler._event_cost()
    collate_the_last_batch()
    assert fusing.sample_times().total == 0
    with fusing.caching():
        Compose([Blur()] * 10)(0)
    collate_the_last_batch()
    assert fusing.sample_times().shares()["Blur"] > 0.5


def test_a_run_that_does_not_wait_is_not_profiled(monkeypatch, capsys):
    monkeypatch.setattr(reporter, "NOTICE_SECONDS", 0.0)
    monkeypatch.setattr(sys, "setprofile", pytest.fail)
    trainer(callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Numbers(8)))
    assert "is waiting" not in capsys.readouterr().out


def test_profiling_changes_no_batch_and_leaves_another_profiler_alone(impatient):
    def batches(wrap):
        torch.manual_seed(0)
        return plain(list(wrap(DataLoader(Blurred(8, noisy=True), shuffle=True))))

    def other(*_):
        pass

    assert batches(lambda loader: Prefetcher(loader, report=True)) == batches(lambda loader: loader)
    sys.setprofile(other)
    try:
        batches(lambda loader: Prefetcher(loader, report=True, depth=0))
        assert sys.getprofile() is other
    finally:
        sys.setprofile(None)


def many_small_calls():
    return sum(number for number in range(2000))


def test_code_of_many_small_calls_is_in_the_profile_though_the_overhead_was_overestimated(monkeypatch):
    cost = profiler._event_cost()._replace(overhead=1e-3)
    monkeypatch.setattr(profiler, "_event_cost", lambda: cost)
    recorded = []
    with profiler.profiling(recorded.append):
        many_small_calls()
    assert recorded[0].seconds["many_small_calls"] >= 2000 * cost.unprofiled > 0


def test_a_profile_stops_at_its_limit_of_calls():
    recorded = []
    with profiler.profiling(recorded.append, max_events=1000):
        many_small_calls()
        assert sys.getprofile() is None
    assert "many_small_calls" in recorded[0].seconds


class SlowToCollect:
    """Garbage whose collection takes 100 seconds on a clock."""

    def __init__(self, clock):
        self.clock = clock
        self.cycle = self

    def __del__(self):
        self.clock.seconds += 100


def collects():
    gc.collect()


def meets_a_collection():
    # A profiler sees no call that a built-in makes, just as it sees none when Python starts a collection.
    functools.partial(gc.collect)()


def meets_another_threads_collection():
    thread = threading.Thread(target=gc.collect)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("step", "expected"), [(collects, 100), (meets_a_collection, 0), (meets_another_threads_collection, 0)]
)
def test_a_full_collection_counts_only_for_the_code_that_asks_for_it(monkeypatch, step, expected):
    clock = SimpleNamespace(seconds=0, thread_time=time.thread_time)
    clock.perf_counter = lambda: time.perf_counter() + clock.seconds
    monkeypatch.setattr(profiler, "time", clock)
    callbacks = list(gc.callbacks)
    garbage = [SlowToCollect(clock)]
    gc.collect()  # Now only a full collection can find it.
    recorded = []
    with profiler.profiling(recorded.append):
        garbage.clear()
        step()
    assert clock.seconds == 100
    assert recorded[0].total == pytest.approx(expected, abs=50)
    assert gc.callbacks == callbacks


def test_compiled_code_ends_a_profile():
    recorded = []
    double = torch.compile(lambda value: 2 * value, backend="eager")
    with profiler.profiling(recorded.append):
        assert double(torch.ones(())) == 2
    assert recorded == []


@pytest.mark.parametrize(
    ("stage", "name"), [("validate", "validation"), ("test", "testing"), ("predict", "prediction")]
)
def test_each_stage_has_a_report(no_earlier_loaders, capsys, stage, name):
    loader = DataLoader(Blurred(24))  # In a shorter run, most of the wait can be start-up.
    getattr(trainer(callbacks=[PrefetchCallback()]), stage)(Recorder(), loader)
    text = capsys.readouterr().out
    assert text.count(f"lit_prefetch: {name} was data-bound") == 1
    assert "raise num_workers" in text


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_ctrl_c_ends_has_a_report(capsys, resume):
    stop = LambdaCallback(on_train_epoch_end=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        trainer(callbacks=[PrefetchCallback(resume=resume), stop]).fit(Recorder(), DataLoader(Numbers(4)))
    assert capsys.readouterr().out.count("lit_prefetch: training was") == 1


def test_the_report_goes_through_logging(capsys, caplog, monkeypatch):
    monkeypatch.delattr(logging.getLogger("lit_prefetch.report"), "hasHandlers")
    trainer(callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Numbers(4)))
    assert [record.levelname for record in caplog.records if "training was" in record.message] == ["INFO"]
    caplog.clear()
    for has_handlers in (True, False):
        logging.getLogger("lit_prefetch.report").hasHandlers = lambda answer=has_handlers: answer
        with caplog.at_level(logging.WARNING, "lit_prefetch"):
            trainer(callbacks=[PrefetchCallback()]).fit(Recorder(), DataLoader(Numbers(4)))
    assert "training was" not in caplog.text + capsys.readouterr().out


def test_a_prefetcher_has_stats_and_reports_when_asked(capsys):
    with Prefetcher(DataLoader(Blurred(6), 2), stage="val") as silent:
        next(iter(silent))
        list(silent)
    assert (silent.stats.steps, silent.stats.samples, silent.stats.epochs) == (4, 8, 2)
    assert silent.stats.wait_fraction > 0.5
    assert capsys.readouterr().out == ""
    with Prefetcher(DataLoader(Blurred(6), 2), stage="val", report=True) as loader:
        list(loader)
    loader.close()
    assert capsys.readouterr().out.count("lit_prefetch: validation was data-bound") == 1


@pytest.mark.slow
def test_a_prefetcher_that_is_never_closed_reports_at_exit():
    code = "import lit_prefetch, torch; list(loader := lit_prefetch.Prefetcher([torch.ones(2)] * 3, report=True))"
    assert run_script("-c", code).stdout.count("lit_prefetch: training was") == 1
