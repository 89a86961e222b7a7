"""The callback against stock Lightning: the same batches, weights and errors, and nothing left."""

import multiprocessing
import pickle
import threading

import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, LambdaCallback
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, WeightedRandomSampler

from lit_prefetch import Loader, PrefetchCallback, Prefetcher, PrefetchWarning
from lit_prefetch._prefetch import fork_barrier
from lit_prefetch._prefetch.pipeline import _Loading
from tests.helpers import (
    Numbers,
    Recorder,
    Stream,
    flat,
    is_waiting_in,
    nothing_left,
    our_threads,
    plain,
    producers_are_idle,
    trainer,
    unseen,
    until,
)


def shuffled(size=14, **options):
    return DataLoader(Numbers(size), 2, shuffle=True, **options)


def in_order(size=6, **options):
    return DataLoader(Numbers(size, first=100), 2, **options)


def unsized(size=9):
    return DataLoader(Stream(size), 2)


def combined(mode):
    return CombinedLoader({"a": shuffled(6), "b": shuffled(14)}, mode)


class Data(LightningDataModule):
    def __init__(self, train=shuffled, val=in_order):
        super().__init__()
        self.train_dataloader, self.val_dataloader = train, val


def same_every_time(loader):
    return lambda: loader


class TakesIterator(Recorder):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0], "train")


class WithTransferHooks(Recorder):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert threading.current_thread() is threading.main_thread()
        return batch + 1

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch * 2

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch - 3


def peek():
    return LambdaCallback(
        on_train_batch_end=lambda t, m, _, __, n: n == 2 and m.loss(next(iter(t.train_dataloader)), "test")
    )


def stop_at(step):
    return LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step >= step))


SCENARIOS = {
    "shuffle": lambda: {},
    "weighted": lambda: {"train": lambda: DataLoader(Numbers(9), 2, sampler=WeightedRandomSampler(range(9), 9))},
    "workers": lambda: {"train": lambda: DataLoader(Numbers(14, True), 2, True, num_workers=2)},
    "persistent": lambda: {"train": lambda: shuffled(num_workers=1, persistent_workers=True), "limit_train_batches": 3},
    "unsized": lambda: {"train": unsized, "val": unsized},
    "unsized_limited": lambda: {"train": unsized, "limit_train_batches": 2},
    "generator": lambda: {
        "train": lambda: (row[None] for row in Stream(99)),
        "limit_train_batches": 3,
        "max_epochs": 4,
    },
    "min_size": lambda: {"train": lambda: combined("min_size")},
    "max_size": lambda: {"train": lambda: combined("max_size"), "val": lambda: combined("max_size")},
    "max_size_cycle": lambda: {"train": lambda: combined("max_size_cycle")},
    "sequential": lambda: {"val": lambda: combined("sequential"), "limit_val_batches": 4},
    "limits": lambda: {"limit_train_batches": 0.5, "limit_val_batches": 1},
    "val_check_interval": lambda: {"val_check_interval": 3, "val": shuffled},
    "max_steps": lambda: {"max_steps": 5, "accumulate_grad_batches": 2},
    "reload": lambda: {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3},
    "reload_combined": lambda: {"train": same_every_time(combined("min_size")), "reload_dataloaders_every_n_epochs": 1},
    "early_stopping": lambda: {"callbacks": [EarlyStopping("val", min_delta=9, patience=1)], "max_epochs": 9},
    "should_stop": lambda: {"callbacks": [stop_at(9)]},
    "overfit": lambda: {"overfit_batches": 2},
    "fast_dev_run": lambda: {"fast_dev_run": 2},
    "dataloader_iter": lambda: {"model": TakesIterator},
    "transfer_hooks": lambda: {"model": WithTransferHooks},
    "bf16": lambda: {"precision": "bf16-true"},
    "bf16_mixed": lambda: {"precision": "bf16-mixed"},
    "peek": lambda: {"callbacks": [peek()]},
    "peek_persistent": lambda: {
        "callbacks": [peek()],
        "train": lambda: shuffled(num_workers=1, persistent_workers=True),
    },
}


def fit(ours, *, train=shuffled, val=in_order, model=Recorder, callbacks=(), **options):
    seed_everything(3, workers=True)
    model = model(dropout=0.5)
    with nothing_left():
        trainer(callbacks=[*callbacks, *ours], **options).fit(model, Data(train, val))
    return model.seen, model.weights(), torch.rand(()).item()


@pytest.mark.parametrize("name", SCENARIOS)
def test_fit_is_stock_lightnings(name):
    stock = fit([], **SCENARIOS[name]())
    assert stock[0]["train"] and fit([PrefetchCallback()], **SCENARIOS[name]()) == stock


def test_a_timeout_changes_no_batch():
    assert fit([PrefetchCallback(timeout=60)]) == fit([])


def test_validate_test_and_predict_with_a_writer():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.append((plain(prediction), indices))

    results = []
    for ours in ([], [PrefetchCallback()]):
        torch.manual_seed(0)
        model, written, runner = Recorder(), [], trainer(callbacks=[Writer(), *ours])
        with nothing_left():
            runner.test(model, [in_order(), unsized()], verbose=False)
            metrics = runner.validate(model, in_order(num_workers=1), verbose=False)
            results.append((plain(runner.predict(model, [in_order(), in_order(3)])), metrics, written, model.seen))
    assert results[0] == results[1] and written[-1][1] == [2]


@pytest.mark.slow
def test_the_tuner():
    class Tunable(Recorder):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(Numbers(40), self.batch_size, True)

        def val_dataloader(self):
            return in_order()

    results = []
    for ours in ([], [PrefetchCallback()]):
        seed_everything(0)
        model, runner = Tunable(), trainer(callbacks=ours)
        with nothing_left():
            Tuner(runner).scale_batch_size(model, max_trials=2)
            Tuner(runner).lr_find(model, num_training=15)
            runner.fit(model)
        results.append((model.batch_size, model.lr, model.seen, model.weights()))
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_is_stocks_and_comes_at_the_same_step(workers):
    results = []
    for ours in ([], [PrefetchCallback()]):
        model = Recorder()
        with pytest.raises(ValueError, match="broken on purpose"):
            trainer(callbacks=ours).fit(model, DataLoader(Numbers(20, bad=[5]), num_workers=workers))
        results.append(model.seen)
        assert not our_threads()
    assert results[0] == results[1]


def test_an_error_in_the_step_leaves_nothing_and_the_trainer_usable():
    crash = LambdaCallback(on_train_batch_end=lambda t, *_: 1 / (t.global_step - 2))
    runner, model = trainer(callbacks=[crash, PrefetchCallback()]), Recorder()
    with nothing_left(), pytest.raises(ZeroDivisionError):
        runner.fit(model, shuffled(num_workers=1))
    runner.test(model, in_order(), verbose=False)
    assert flat(model.seen["test"]) == list(range(100, 106))


def test_reloading_keeps_threads_and_processes_flat():
    counts = []
    count = LambdaCallback(
        on_train_batch_end=lambda *_: counts.append(len(our_threads()) + len(multiprocessing.active_children()))
    )
    options = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 10, "callbacks": [count]}
    fit([PrefetchCallback()], train=lambda: shuffled(4, num_workers=1), **options)
    assert len(counts) == 20 and max(counts[2:]) <= max(counts[:2])


@pytest.mark.parametrize("limit", [{"limit_train_batches": 3}, {"max_steps": 3}])
def test_it_reads_no_further_than_the_loop_will(limit):
    data, wait = Numbers(99), LambdaCallback(on_train_batch_end=lambda *_: until(producers_are_idle))
    trainer(callbacks=[PrefetchCallback(), wait], max_epochs=1, **limit).fit(Recorder(), DataLoader(data))
    assert data._loaded == [0, 1, 2]


def test_it_loads_during_the_step():
    loaded = threading.Event()

    class Signals(Numbers):
        def __getitem__(self, index):
            if index == 2:
                loaded.set()
            return super().__getitem__(index)

    waits = []
    wait = LambdaCallback(on_train_batch_start=lambda *_: waits.append(loaded.wait(20)))
    trainer(callbacks=[PrefetchCallback(), wait], max_epochs=1).fit(Recorder(), DataLoader(Signals(3)))
    assert waits == [True] * 3


def test_loaders_that_share_a_dataset_never_enter_it_together():
    inside, validating = threading.Lock(), threading.Event()

    class OneAtATime(Numbers):
        def __getitem__(self, index):
            assert inside.acquire(blocking=False)
            if index == 3 and not validating.is_set():  # Stay inside until validation has asked for a batch.
                assert validating.wait(20)
                until(lambda: is_waiting_in(threading.main_thread(), _Loading.read))
            inside.release()
            return super().__getitem__(index)

    def stop(trainer, *_):
        """Lightning validates before it stops, which no reader can foresee."""
        if trainer.global_step == 3:
            until(inside.locked)
            trainer.should_stop = True

    data = OneAtATime(12)
    begin = LambdaCallback(on_train_batch_end=stop, on_validation_start=lambda *_: validating.set())
    options = {"num_sanity_val_steps": 0, "callbacks": [begin]}
    seen, *_ = fit([PrefetchCallback()], train=lambda: DataLoader(data), val=lambda: DataLoader(data), **options)
    assert (len(seen["train"]), len(seen["val"])) == (3, 12)


def test_the_users_objects_come_back_as_they_were():
    loaders, kinds = combined("min_size"), []
    originals, callback = list(loaders.flattened), PrefetchCallback()
    look = LambdaCallback(on_train_start=lambda t, _: kinds.append(isinstance(t.train_dataloader["a"], DataLoader)))
    runner = trainer(callbacks=[callback, look])
    runner.fit(Recorder(), loaders)
    assert all(a is b for a, b in zip(loaders.flattened, originals, strict=True)) and kinds == [True]
    assert runner.callbacks == [callback, look] and "process_dataloader" not in vars(runner.strategy)
    assert pickle.loads(pickle.dumps(callback)).stats["train"].steps == 6


def test_a_run_on_the_cpu_never_initialises_cuda(monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: touched.append(1))
    for name in ("Stream", "Event", "set_device", "current_device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name, **__: touched.append(name))
    fit([])
    by_lightning = len(touched)
    fit([PrefetchCallback(device_transform=abs)])
    assert len(touched) == 2 * by_lightning


@pytest.mark.parametrize(
    "case", ["early", "transfer_off", "hooks", "dataloader_iter", "combined", "combined_late", "unsized_late"]
)
def test_the_device_transform_runs_once_after_the_transfer_in_the_trainers_precision(case):
    class Model({"hooks": WithTransferHooks, "dataloader_iter": TakesIterator}.get(case, Recorder)):
        def loss(self, batch, stage):
            batch = batch["b"] if isinstance(batch, dict) else batch
            assert batch.dtype == torch.bfloat16
            return super().loss(batch, stage)

    def train():
        loader = unsized(6) if case == "unsized_late" else DataLoader(Numbers(6), 2)
        return {"a": in_order(), "b": loader} if case.startswith("combined") else loader

    transforms = {"train": lambda batch: batch.float() + 10, "val": lambda batch: batch.float() - 100}
    callback = PrefetchCallback(device_transform=transforms, transfer=not case.endswith(("off", "late")))
    seen, *_ = fit([callback], model=Model, train=train, precision="bf16-true", max_epochs=1, num_sanity_val_steps=0)
    moved = [(n + 1) * 2 - 3 if case == "hooks" else n for n in range(6)]
    assert flat(seen["train"]) == [n + 10 for n in moved]
    assert flat(seen["val"]) == [n + 100 * (case == "hooks") for n in moved]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_true_precision_does_not_leak_into_the_dataset(precision):
    dtypes = set()

    class Watching(Numbers):
        def __getitem__(self, index):
            if index == 1:  # Go on once the step has either begun, or is waiting for this thread.
                until(
                    lambda: (
                        torch.get_default_dtype() != torch.float32 or is_waiting_in(main, fork_barrier.working.pause)
                    )
                )
            dtypes.add(torch.zeros(1).dtype)
            return super().__getitem__(index)

    class SlowStep(Recorder):
        def on_train_batch_start(self, *_):
            until(lambda: any(is_waiting_in(thread, until) for thread in our_threads()) or len(watched._loaded) > 1)

        def training_step(self, batch):
            until(lambda: len(watched._loaded) > 1)
            return super().training_step(batch)

    data, main = Watching(8), threading.main_thread()
    watched = unseen(data)
    trainer(callbacks=[PrefetchCallback()], precision=precision, max_epochs=1).fit(SlowStep(), DataLoader(data))
    assert dtypes == {torch.float32}


def test_a_stuck_loader_is_named():
    release = threading.Event()

    class Stuck(Numbers):
        def __getitem__(self, index):
            release.wait()

    with pytest.warns(PrefetchWarning, match="abandoned"), pytest.raises(TimeoutError, match=r"DataLoader\(Stuck\)"):
        trainer(callbacks=[PrefetchCallback(timeout=0.1)]).fit(Recorder(), DataLoader(Stuck(2)))
    release.set()
    until(lambda: not our_threads())


def test_a_prefetcher_is_not_prefetched_again():
    counts = []
    count = LambdaCallback(on_train_batch_end=lambda *_: counts.append(len(our_threads())))
    fit([PrefetchCallback(), PrefetchCallback()], train=lambda: Prefetcher(shuffled(), "cpu"), callbacks=[count])
    assert max(counts) == 1


def test_a_loader_gives_the_same_epochs_with_and_without_the_callback():
    def train():
        return Loader(Numbers(10, True), 4, True)

    seen = fit([], train=train)[0]["train"]
    assert fit([PrefetchCallback()], train=train)[0]["train"] == seen and seen[:3] != seen[3:]
