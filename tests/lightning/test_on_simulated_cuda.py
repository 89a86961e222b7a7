"""Faults that a real GPU has shown, on stand-ins. `tests/gpu/cases` has each for a real one."""

import gc
import os
import threading

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_prefetch import BackgroundGenerator, Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._prefetch.backoff import Backoff
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop
from tests.helpers import Numbers, Recorder, trainer
from tests.loader.test_loader import Computed
from tests.prefetch.simulated_cuda import SimulatedCuda

GPU = torch.device("cuda:0")


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class BatchesOnTheGpu(SingleDeviceStrategy):
    def model_to_device(self):
        pass


def on_the_gpu(*callbacks, **options):
    strategy = BatchesOnTheGpu(GPU, accelerator=AnyDevice())
    return trainer(callbacks=list(callbacks), strategy=strategy, accelerator="auto", **options)


class Steps(LightningModule):
    def __init__(self, step=lambda batch: None):
        super().__init__()
        self.step, self.weight, self.batch_size = step, torch.nn.Parameter(torch.ones(1)), 2

    def training_step(self, batch):
        self.step(batch)
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_run_on_the_cpu_makes_no_cuda_context(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    data = PrefetchDataModule(Numbers(8), batch_size=2, num_workers=2, worker_type="thread", device_transform=abs)
    trainer().fit(Recorder(), data)
    assert chosen == []


def test_a_thread_takes_the_current_gpu_of_its_creator(monkeypatch):
    cuda = SimulatedCuda(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    torch.cuda.set_device(1)
    assert list(BackgroundGenerator(cuda.current_device() for _ in range(3))) == [1, 1, 1]


class Pixels:
    def __init__(self, moves=0):
        self.moves = moves

    def to(self, device):
        return Pixels(self.moves + 1)


@pytest.mark.parametrize("make_trainer", [on_the_gpu, lambda *callbacks: trainer(callbacks=list(callbacks))])
@pytest.mark.parametrize("transform", [None, lambda batch: [batch[0].moves]])
@pytest.mark.parametrize("is_sized", [True, False])
def test_the_to_of_a_batch_runs_once(monkeypatch, make_trainer, transform, is_sized):
    SimulatedCuda(monkeypatch)
    batches, seen = [[Pixels()] for _ in range(6)], []
    loader = DataLoader(batches, None) if is_sized else iter(batches)
    model = Steps(lambda batch: seen.append(batch[0] if transform else batch[0].moves))
    make_trainer(PrefetchCallback(device_transform=transform)).fit(model, loader)
    assert set(seen) == {1}


def test_each_batch_is_transformed_once_if_only_some_can_be_moved_early():
    class Mixed:
        def __iter__(self):
            return ([torch.zeros(1), Pixels() if number % 3 == 1 else None] for number in range(9))

    seen = []
    callback = PrefetchCallback(device_transform=lambda batch: [batch[0] + 1])
    trainer(callbacks=[callback]).fit(Steps(lambda batch: seen.append(int(batch[0]))), Mixed())
    assert seen == [1] * 18


def test_a_transform_sees_what_was_queued_before_its_pass(monkeypatch):
    cuda, seen = SimulatedCuda(monkeypatch, "copy"), []
    strength = torch.zeros(1)  # The simulated `*` reads it when its stream gets there.
    prefetcher = Prefetcher([torch.ones(1)] * 3, GPU, device_transform=lambda batch: batch * strength)
    for epoch in (1, 2, 3):
        cuda.current_stream(GPU).work.append(lambda epoch=epoch: strength.fill_(epoch))
        for batch in prefetcher:
            batch.read(seen)
    cuda.synchronize()
    assert seen == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_a_transform_is_not_run_ahead_of_an_epochs_hooks():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("strength", torch.zeros(()))

        def forward(self, batch):
            return batch * self.strength

    scale, model = Scale(), Recorder()
    data = PrefetchDataModule(torch.ones(8, 3), batch_size=1, device_transform=scale, persistent_workers=True)
    schedule = LambdaCallback(on_train_epoch_start=lambda t, _: scale.strength.fill_(t.current_epoch + 1))
    trainer(callbacks=[schedule], max_epochs=3).fit(model, data)
    assert [batch[0][0] for batch in model.seen["train"]] == [1] * 8 + [2] * 8 + [3] * 8


@pytest.mark.parametrize("is_busy", [True, False])
def test_no_step_is_measured_while_the_gpu_has_work(monkeypatch, backing_off, is_busy):
    cuda, measured = SimulatedCuda(monkeypatch), []
    monkeypatch.setattr(cuda.Stream, "query", lambda _: not is_busy)
    monkeypatch.setattr(Backoff, "_consider_trial", lambda _, times: measured.append(times))
    on_the_gpu(PrefetchCallback(), max_epochs=1).fit(Steps(), DataLoader(Numbers(30)))
    assert bool(measured) != is_busy


def test_a_trial_of_the_tuner_holds_as_many_batches_as_a_full_queue(monkeypatch):
    cuda, live = SimulatedCuda(monkeypatch), []

    class Tuned(Steps):
        def train_dataloader(self):
            return DataLoader(torch.ones(8, 2), self.batch_size)

    model = Tuned(lambda _: live.append(cuda.live))
    tuning = on_the_gpu(PrefetchCallback(device_depth=3))
    Tuner(tuning).scale_batch_size(model, steps_per_trial=1, max_trials=2)
    assert min(live) == 1 + 3 + 1
    live.clear()
    cuda.synchronize()
    tuning.fit(model)
    assert min(live) <= 3


def test_a_forked_child_collects_none_of_its_parents_garbage(monkeypatch):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            collected_in.append(os.getpid())

    SimulatedCuda(monkeypatch)
    collected_in = []
    assert len(list(Prefetcher([torch.ones(1)], GPU))) == 1
    gc.collect()
    Garbage()
    if not (child := os.fork()):
        gc.collect()
        os._exit(bool(collected_in) or not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
    assert gc.isenabled()


def test_after_a_cuda_error_the_loggers_are_finalised(monkeypatch):
    cuda, statuses = SimulatedCuda(monkeypatch), []

    def fail(*_):
        raise RuntimeError("a later call met the device-side assert")

    def step(_):
        monkeypatch.setattr(cuda.Event, "query", fail)
        raise RuntimeError("a label is out of range")

    class Logger(CSVLogger):
        def finalize(self, status):
            statuses.append(status)

    with pytest.raises(RuntimeError, match="a label is out of range"):
        on_the_gpu(PrefetchCallback(), logger=Logger(".")).fit(Steps(step), DataLoader(Numbers(8)))
    assert statuses == ["failed"]


@pytest.mark.parametrize(
    "batches",
    [
        lambda: Prefetcher([torch.ones(2)] * 4, "meta", device_transform=lambda batch: batch + torch.rand(2)),
        lambda: Loader(Computed(lambda _: torch.rand(2)), 2, num_workers=2, worker_type="thread"),
        lambda: Loader(Computed(lambda _: torch.ones(2)), 2, shuffle=True, num_workers="auto"),
        lambda: BackgroundGenerator(torch.ones(2) for _ in range(4)),
    ],
)
def test_threads_have_the_default_device(batches):
    with torch.device("meta"):
        if torch.get_default_device().type != "meta":
            pytest.skip("this torch reports only set_default_device")
        assert {batch.device.type for batch in batches()} == {"meta"}


def test_a_built_in_dataset_gives_the_same_pixels_whatever_the_default_device(folder):
    def pixels():
        return [images for images, _ in Loader(ImageFolder(folder, RandomResizedCrop(8)), 4, seed=0, num_workers=2)]

    expected = pixels()
    with torch.device("meta"):
        got = pixels()
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("nested", [False, True])
def test_a_compiled_transform_runs_on_the_training_thread(nested):
    threads = set()

    @torch.compiler.disable
    def note():
        threads.add(threading.current_thread())

    def transform(batch):
        note()
        return batch + 1

    compiled = torch.compile(transform, backend="eager")
    callback = PrefetchCallback(device_transform=(lambda batch: compiled(batch)) if nested else compiled)
    trainer(callbacks=[callback], max_epochs=1).fit(model := Recorder(), DataLoader(Numbers(8)))
    assert [batch[0][0] for batch in model.seen["train"]] == list(range(1, 9))
    assert threads == {threading.main_thread()}
