"""Strategies and plugins that need other hardware, with Lightning's own methods on a stand-in."""

import contextlib
import os
import signal
import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._lightning.feeding.feed import Feed
from lit_prefetch._utils import limits
from tests.helpers import Numbers, Recorder, Stream, flat, trainer


@pytest.mark.parametrize("train", [Numbers(8), Stream(8), {"a": Numbers(8), "b": Numbers(8)}])
def test_deepspeed_finds_the_batch_size(train):
    class Probing(SingleDeviceStrategy):
        _auto_select_batch_size = DeepSpeedStrategy._auto_select_batch_size

        def setup(self, runner):
            self.found = self._auto_select_batch_size()
            super().setup(runner)

    model, strategy = Recorder(), Probing()
    trainer(strategy=strategy).fit(model, PrefetchDataModule(train, batch_size=4, num_workers=0))
    assert strategy.found == 4 and len(model.seen["train"]) == 4


def test_any_precision_that_changes_the_default_dtype_pauses_the_threads():
    class Quantized(Precision):
        @contextlib.contextmanager
        def forward_context(self):
            torch.set_default_dtype(torch.bfloat16)
            try:
                threading.Event().wait(0.005)
                yield
            finally:
                torch.set_default_dtype(torch.float32)

    class Slow(Numbers):
        def __getitem__(self, index):
            threading.Event().wait(0.002)
            return torch.tensor([1001.0] * 3)

    model = Recorder()
    trainer(plugins=[Quantized()], callbacks=[PrefetchCallback()]).fit(model, DataLoader(Slow(40), 2))
    assert set(flat(model.seen["train"])) == {1001}


def test_xlas_loader_stays_on_the_loops_thread():
    threads = set()

    class MpDeviceLoader:
        __module__ = "torch_xla.distributed.parallel_loader"

        def __iter__(self):
            for batch in DataLoader(Numbers(8), 2):
                threads.add(threading.current_thread())
                yield batch

    model = Recorder()
    trainer(callbacks=[PrefetchCallback(timeout=30)]).fit(model, MpDeviceLoader())
    assert threads == {threading.current_thread()} and flat(model.seen["train"]) == list(range(8)) * 2


@pytest.mark.parametrize("moment", ["hand-over", "after the optimizer", "validation"])
def test_slurms_requeue_signal_trains_each_batch_once(monkeypatch, tmp_path, moment):
    def fit(model, checkpoint=None, **options):
        data = PrefetchDataModule(Numbers(12, True), Numbers(2), batch_size=2, num_workers=0, seed=1)
        trainer(default_root_dir=tmp_path, num_sanity_val_steps=0, **options).fit(model, data, ckpt_path=checkpoint)
        return model

    def send_at(now):
        if now == moment and len(first.seen["train"]) >= 3 and not sent:
            sent.append(now)
            os.kill(os.getpid(), signal.SIGUSR1)

    class Signalled(Recorder):
        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            send_at("after the optimizer")

    torch.manual_seed(0)
    whole, sent, note = fit(Recorder()), [], Feed._record
    torch.manual_seed(0)
    first, before = Signalled(), signal.getsignal(signal.SIGUSR1)
    with monkeypatch.context() as slurm:
        slurm.setenv("SLURM_JOB_ID", "1")
        slurm.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda *_, **__: 0)
        slurm.setattr(Feed, "_record", lambda feed, item: (note(feed, item), send_at("hand-over"))[0])
        in_validation = LambdaCallback(on_validation_batch_start=lambda *_: send_at("validation"))
        fit(first, plugins=[SLURMEnvironment()], callbacks=[in_validation])
    signal.signal(signal.SIGUSR1, before)
    resumed = fit(Recorder(), tmp_path / "hpc_ckpt_1.ckpt")
    assert 0 < len(resumed.seen["train"]) < 12 and resumed.weights() == whole.weights()


def test_a_dead_worker_does_not_leave_shutdown_waiting_for_the_pin_thread():
    class Pinning(DataLoader):
        def __iter__(self):
            self.inner = inner = super().__iter__()
            inner._pin_memory_thread_done_event = threading.Event()
            inner._pin_memory_thread = threading.Thread(target=never.wait, daemon=True)
            inner._pin_memory_thread.start()
            return inner

    class Fatal(Numbers):
        def __getitem__(self, index):
            return os.kill(os.getpid(), signal.SIGKILL) if index == 30 else index

    never, loader = threading.Event(), Pinning(Fatal(40), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match=r"killed|exited unexpectedly"), Prefetcher(loader, "cpu") as batches:
        list(batches)
    (closing := threading.Thread(target=loader.inner._shutdown_workers, daemon=True)).start()
    closing.join(20)
    ended = not closing.is_alive()
    never.set()
    assert ended


@pytest.mark.parametrize(("cpuset", "workers"), [("0-95", 11), ("0-5,48-53", 1)])
def test_cpus_that_numactl_has_divided_are_not_divided_again(monkeypatch, tmp_path, cpuset, workers):
    (tmp_path / "cpuset.cpus.effective").write_text(f"{cpuset}\n")
    monkeypatch.setattr(limits.cpus_of_job, "__defaults__", (tmp_path,))
    monkeypatch.delenv("SLURM_CPUS_ON_NODE")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    assert limits.auto_workers(8) == workers
