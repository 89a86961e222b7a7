"""`PrefetchCallback(resume=True)` with loaders that have no state of their own."""

import logging
import pickle
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule, Prefetcher
from tests.helpers import Drawing, Numbers, Recorder, flat, seed_all, trainer
from tests.lightning.test_resume import SaveEverywhere

pytestmark = pytest.mark.filterwarnings("error:.*could not be restored", "error:.*not resumable")


def fit(loader, checkpoint=None, val=None, callbacks=(), ours=True, dropout=0.5, save=None, **options):
    """`loader` and `val` are functions. A resumed run starts from other seeds."""
    seed_all(int(checkpoint is not None))
    model = Recorder(dropout)
    runner = trainer(callbacks=[*callbacks, *([PrefetchCallback(resume=True)] if ours else [])], **options)
    if options.get("reload_dataloaders_every_n_epochs"):
        model.train_dataloader = loader
        if val is not None:
            model.val_dataloader = val
        runner.fit(model, ckpt_path=checkpoint)
    else:
        runner.fit(model, loader(), val and val(), ckpt_path=checkpoint)
    if save:
        runner.save_checkpoint(save)
    return model


def assert_goes_on(resumed, unbroken, trained, note=None):
    assert resumed.seen["train"] == unbroken.seen["train"][trained:], note
    assert resumed.weights() == unbroken.weights(), note


class SaveAfterSteps(Callback):
    def __init__(self, *steps):
        self.saved = [(f"{step}.ckpt", step) for step in steps]

    def on_train_batch_end(self, trainer, *_):
        if (f"{trainer.global_step}.ckpt", trainer.global_step) in self.saved:
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


class DrawsEachBatch:
    def __len__(self):
        return 3

    def __iter__(self):
        for _ in range(3):
            yield torch.randperm(12)[:4].tolist()


class ShufflesInPlace:
    """Its order depends on all earlier passes, and on a generator of its own."""

    def __init__(self):
        self.order, self.rng = list(range(12)), np.random.default_rng(random.randrange(1000))

    def __len__(self):
        return 12

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(list(self.order))


class CountsEpochs(ShufflesInPlace):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(12), 12))


class OwnGenerator(Numbers):
    def __init__(self):
        super().__init__(12)
        self.rng = np.random.default_rng(random.randrange(1000))

    def __getitem__(self, index):
        return torch.tensor([index, self.rng.random(), 0.0], dtype=torch.float32)


class DrawingStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        share = range(12) if info is None else range(info.id, 12, info.num_workers)
        return (Drawing(12)[index] for index in random.sample(share, len(share)))


def shuffled(size=12, data=Drawing, **options):
    return lambda: DataLoader(data(size), 4, shuffle=True, **options)


def with_generator(**options):
    return lambda: shuffled(generator=torch.Generator().manual_seed(random.randrange(1000)), **options)()


def sampled(sampler, **options):
    return lambda: DataLoader(Drawing(12), 4, sampler=sampler(), **options)


def weighted():
    return WeightedRandomSampler(range(1, 13), 12)


def batches():
    return (torch.rand(4, 3) for _ in range(7))


def small_val(**options):
    return lambda: DataLoader(Drawing(2), 2, **options)


INLINE = {
    "shuffle": (shuffled(), {}),
    "no draws": (shuffled(10, Numbers), {}),
    "no dropout": (shuffled(20), {"dropout": 0.0}),
    "generator": (with_generator(), {}),
    "weighted": (sampled(weighted), {}),
    "replacement": (sampled(lambda: RandomSampler(range(12), True, 10)), {}),
    "distributed sampler": (sampled(lambda: DistributedSampler(range(12), 1, 0)), {}),
    "in place": (sampled(ShufflesInPlace), {}),
    "counter": (sampled(CountsEpochs), {}),
    "batch sampler": (lambda: DataLoader(Numbers(12), batch_sampler=DrawsEachBatch()), {}),
    "no batching": (lambda: DataLoader(torch.arange(36.0).view(3, 4, 3), None, shuffle=True), {}),
    "generator in the dataset": (lambda: DataLoader(OwnGenerator(), 4), {}),
    "stream": (lambda: DataLoader(DrawingStream(), 4), {}),
    "any iterable": (lambda: dict(enumerate(torch.arange(36.0).view(3, 4, 3))).values(), {}),
    "one shot": (batches, {"limit_train_batches": 3}),
    "validation": (shuffled(), {"val": small_val()}),
    "validation in mid-epoch": (shuffled(16), {"val": small_val(), "val_check_interval": 3}),
    "validation by steps": (shuffled(), {"val": small_val(), "val_check_interval": 2, "check_val_every_n_epoch": None}),
    "stream and validation": (lambda: DataLoader(DrawingStream(), 4), {"val": small_val(), "val_check_interval": 2}),
    "limit": (shuffled(20), {"limit_train_batches": 2}),
    "max_steps": (shuffled(), {"max_steps": 5, "max_epochs": -1}),
    "reload": (shuffled(), {"reload_dataloaders_every_n_epochs": 1}),
    "reload now and then": (shuffled(8), {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 3}),
    "cycled": (lambda: {"a": shuffled(8)(), "b": shuffled(20)()}, {}),
    "shortest": (lambda: CombinedLoader([shuffled(8)(), shuffled(20)()], "min_size"), {}),
    "beside ours": (lambda: [shuffled()(), Loader(Numbers(12, True), 4, True, seed=1)], {}),
}


@pytest.mark.parametrize("name", INLINE)
def test_every_point_of_a_run_without_workers(name):
    loader, options = INLINE[name]
    saver = SaveEverywhere()
    unbroken = fit(loader, callbacks=[saver], **options)
    assert_goes_on(unbroken, fit(loader, ours=False, **options), 0, "it differs from stock")
    for path, trained in saver.saved:
        assert_goes_on(fit(loader, path, **options), unbroken, trained, path)


FRESH = {"num_workers": 2}
KEPT = {"num_workers": 2, "persistent_workers": True}
WITH_WORKERS = {
    "fresh": (shuffled(**FRESH), {}),
    "kept": (shuffled(**KEPT), {}),
    "generator": (with_generator(**FRESH), {}),
    "kept with a generator": (with_generator(**KEPT), {}),
    "weighted": (sampled(weighted, **FRESH), {}),
    "batch sampler": (lambda: DataLoader(Drawing(12), batch_sampler=DrawsEachBatch(), prefetch_factor=1, **KEPT), {}),
    "generator in the dataset": (lambda: DataLoader(OwnGenerator(), 4, **KEPT), {}),
    "stream": (lambda: DataLoader(DrawingStream(), 4, **KEPT), {}),
    "limit": (shuffled(40, **KEPT), {"limit_train_batches": 3}),
    "kept for validation": (shuffled(), {"val": small_val(**KEPT), "check_val_every_n_epoch": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_with_workers(name):
    loader, options = WITH_WORKERS[name]
    saver = SaveAfterSteps(1, 3, 4, 5)
    unbroken = fit(loader, callbacks=[saver], max_epochs=3, **options)
    assert_goes_on(unbroken, fit(loader, ours=False, max_epochs=3, **options), 0, "it differs from stock")
    for path, trained in saver.saved:
        assert_goes_on(fit(loader, path, max_epochs=3, **options), unbroken, trained, path)


@pytest.mark.parametrize("workers", [{}, KEPT])
@pytest.mark.parametrize("first", [{"max_steps": 4}, {"max_steps": 6}, {"max_epochs": 1}])
def test_a_run_that_was_stopped_and_saved_afterwards(workers, first):
    loader = shuffled(**workers)
    before = fit(loader, val=small_val(), save="stopped.ckpt", **{"max_epochs": 3, **first})
    resumed = fit(loader, "stopped.ckpt", val=small_val(), max_epochs=3)
    assert_goes_on(resumed, fit(loader, val=small_val(), max_epochs=3), len(before.seen["train"]))


def stop_after(step):
    return LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == step))


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_the_validation_of_an_early_stop_does_not_count(step):
    options = {"val": small_val(), "val_check_interval": 2}
    saver = ModelCheckpoint(".", "stopped", enable_version_counter=False)
    fit(shuffled(), callbacks=[stop_after(step), saver], enable_checkpointing=True, save="after.ckpt", **options)
    for path in ("stopped.ckpt", "after.ckpt"):
        assert_goes_on(fit(shuffled(), path, **options), fit(shuffled(), **options), step, path)


def test_batches_whose_gradients_were_only_accumulated_are_served_again():
    saver = SaveEverywhere()
    unbroken = fit(shuffled(20), callbacks=[saver], accumulate_grad_batches=2)
    for path, _ in saver.saved:
        assert fit(shuffled(20), path, accumulate_grad_batches=2).weights() == unbroken.weights(), path


@pytest.mark.parametrize("workers", [{}, KEPT])
@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_train_batch_start"])
def test_a_chain_of_failed_steps(workers, hook):
    def fit_until_it_fails(path):
        divisors = iter([1, 1, 0])
        failing = LambdaCallback(**{hook: lambda *_, **__: 1 / next(divisors)})
        with pytest.raises(ZeroDivisionError):
            callbacks = [failing, OnExceptionCheckpoint(".")]
            fit(shuffled(**workers), path, callbacks=callbacks, enable_checkpointing=True, max_epochs=3)

    fit_until_it_fails(None)
    for _ in range(3):
        fit_until_it_fails("on_exception.ckpt")
    resumed = fit(shuffled(**workers), "on_exception.ckpt", max_epochs=3)
    assert_goes_on(resumed, fit(shuffled(**workers), max_epochs=3), 8)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_end"])
def test_sigterm(hook):
    term = LambdaCallback(**{hook: lambda *_, **__: signal.raise_signal(signal.SIGTERM)})
    options = {"val": lambda: DataLoader(Drawing(4), 2), "num_sanity_val_steps": 0, "enable_checkpointing": True}
    with pytest.raises(SystemExit):
        fit(shuffled(), callbacks=[term, OnExceptionCheckpoint(".")], **options)
    resumed = fit(shuffled(), "on_exception.ckpt", **options)
    assert_goes_on(resumed, fit(shuffled(), **options), 1 if hook == "on_train_batch_start" else 3)


def test_a_checkpoint_that_is_saved_after_fit_has_failed_in_validation():
    seed_all(0)
    options = {"num_sanity_val_steps": 0}
    failing = LambdaCallback(on_validation_batch_end=lambda *_, **__: 1 / 0)
    runner = trainer(callbacks=[failing, PrefetchCallback(resume=True)], **options)
    with pytest.raises(ZeroDivisionError):
        runner.fit(Recorder(0.5), shuffled()(), small_val()())
    runner.save_checkpoint("failed.ckpt")
    unbroken = fit(shuffled(), val=small_val(), **options)
    resumed = fit(shuffled(), "failed.ckpt", val=small_val(), **options)
    assert_goes_on(resumed, unbroken, 3)
    assert resumed.seen["val"] == unbroken.seen["val"]


class LogsLoads(Numbers):
    def __getitem__(self, index):
        with open("loads", "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_not_loaded(workers, tmp_path):
    loader = shuffled(400, LogsLoads, num_workers=workers)
    unbroken = fit(loader, callbacks=[SaveAfterSteps(89)], max_epochs=1)
    (tmp_path / "loads").unlink()
    assert_goes_on(fit(loader, "89.ckpt", max_epochs=1), unbroken, 89)
    loaded = map(int, (tmp_path / "loads").read_text().split())
    assert sorted(loaded) == sorted(flat(unbroken.seen["train"][89:]))


def test_workers_that_lightning_seeds(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    unbroken = fit(shuffled(**FRESH), callbacks=[SaveAfterSteps(4)])
    seed_everything(5, workers=True, verbose=False)
    assert_goes_on(fit(shuffled(**FRESH), "4.ckpt"), unbroken, 4)


def test_a_peek_and_a_schedule_that_reads_the_loader_early():
    def peek(trainer, _):
        next(iter(trainer.train_dataloader))

    early = LambdaCallback(on_fit_start=lambda t, _: t.estimated_stepping_batches, on_train_start=peek)
    each_epoch = LambdaCallback(on_train_epoch_start=peek)
    saver = SaveEverywhere()
    unbroken = fit(shuffled(), callbacks=[early, each_epoch, saver])
    assert_goes_on(unbroken, fit(shuffled(), callbacks=[early, each_epoch], ours=False), 0)
    for path, trained in saver.saved:
        assert_goes_on(fit(shuffled(), path, callbacks=[early, each_epoch]), unbroken, trained, path)


def test_a_checkpoint_from_before_the_restore_still_resumes():
    unbroken = fit(shuffled(), callbacks=[SaveAfterSteps(4)])
    fit(shuffled(), "4.ckpt", callbacks=[LambdaCallback(on_train_start=lambda t, _: t.save_checkpoint("again.ckpt"))])
    assert_goes_on(fit(shuffled(), "again.ckpt"), unbroken, 4)


def test_the_state_is_plain_and_versioned():
    fit(with_generator(**KEPT), callbacks=[SaveAfterSteps(4)])
    checkpoint = torch.load("4.ckpt", weights_only=True)
    assert checkpoint["lit_prefetch_resume"]["version"] == 1
    assert len(pickle.dumps(checkpoint["lit_prefetch_resume"])) < 100_000
    checkpoint["lit_prefetch_resume"]["version"] = 2
    torch.save(checkpoint, "future.ckpt")
    with pytest.raises(ValueError, match="upgrade lit_prefetch"):
        fit(shuffled(), "future.ckpt")


def test_a_weights_only_checkpoint_has_no_state_and_the_trainer_still_pickles():
    runner = trainer(callbacks=[PrefetchCallback(resume=True)])
    runner.fit(Recorder(), DataLoader(Numbers(4)))
    runner.save_checkpoint("weights.ckpt", weights_only=True)
    assert "lit_prefetch_resume" not in torch.load("weights.ckpt")
    assert b"interception" not in pickle.dumps(runner)


def warnings_of(function, match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught if match in str(warning.message)]


class Unseeded(ShufflesInPlace):
    def __iter__(self):
        return iter(random.Random().sample(range(12), 12))


class UnseededStream(IterableDataset):
    def __iter__(self):
        return (Numbers(99)[index] for index in random.Random().sample(range(99), 12))


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


LOSSES = {
    "a generator that it does not keep": (lambda: DataLoader(UnseededStream(), 4),) * 2,
    "its persistent workers were started": (lambda: OwnIter(Drawing(12), 4, **KEPT),) * 2,
    "its order, so this epoch may repeat": (sampled(Unseeded), sampled(Unseeded)),
    "its data, batch size or sampler has changed": (shuffled(12), shuffled(16)),
    "num_workers was 1 and is now 0": (shuffled(num_workers=1), shuffled()),
    "in_order=False": (shuffled(in_order=False, **FRESH),) * 2,
    "its own generators": (shuffled(), with_generator()),
    "there were 1 and are now 2": (shuffled(), lambda: [shuffled()(), shuffled()()]),
    "loads ahead by itself": (lambda: Prefetcher(shuffled()(), "cpu"),) * 2,
    "its own state_dict leaves out": (lambda: StatefulDataLoader(Drawing(12), 4, num_workers=1),) * 2,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_cannot_be_restored_is_named_once(loss):
    before, after = LOSSES[loss]
    fit(before, callbacks=[SaveAfterSteps(2)], max_steps=2)
    (warning,) = warnings_of(lambda: fit(after, "2.ckpt"), loss)
    assert "could not be restored" in warning


def test_a_checkpoint_from_without_the_option_opens_with_a_warning():
    fit(shuffled(), callbacks=[SaveAfterSteps(2)], ours=False)
    (warning,) = warnings_of(lambda: fit(shuffled(), "2.ckpt"), "could not be restored")
    assert "the random generators, and the order and draws of DataLoader(Drawing)" in warning


@pytest.mark.parametrize(("step", "said"), [(2, 1), (3, 0)])
def test_without_the_option_a_resume_in_mid_epoch_says_that_it_exists(step, said):
    fit(shuffled(), callbacks=[SaveAfterSteps(step)])
    callbacks = [PrefetchCallback()]
    found = warnings_of(lambda: fit(shuffled(), f"{step}.ckpt", ours=False, callbacks=callbacks), "resume=True")
    assert len(found) == said


def test_a_datamodule_logs_that_an_older_checkpoint_has_no_generators(caplog):
    def data():
        return PrefetchDataModule(Numbers(8), batch_size=4, num_workers=0)

    fit(data, callbacks=[SaveAfterSteps(1)], ours=False)
    checkpoint = torch.load("1.ckpt")
    del checkpoint["lit_prefetch_resume"]
    torch.save(checkpoint, "older.ckpt")
    with caplog.at_level(logging.WARNING, "lit_prefetch"):
        fit(data, "older.ckpt", ours=False)
    assert caplog.text.count("could not be restored: the random generators") == 1


def test_a_batch_sampler_of_torch_with_a_datamodule_and_the_option():
    def data():
        return PrefetchDataModule(DataLoader(Drawing(12), batch_sampler=BatchSampler(weighted(), 4, False)))

    unbroken = fit(data, callbacks=[SaveAfterSteps(4)])
    assert_goes_on(fit(data, "4.ckpt"), unbroken, 4)


def test_the_option_is_a_flag():
    with pytest.raises(ValueError, match=r"resume must be True or False, not 'last\.ckpt'"):
        PrefetchCallback(resume="last.ckpt")


class DrawsEachIndex:
    def __len__(self):
        return 140

    def __iter__(self):
        return (int(torch.randint(12, ())) for _ in range(140))


def test_a_sampler_that_takes_turns_with_the_step_for_longer_than_a_checkpoint_records():
    def loader():
        return DataLoader(Numbers(12), 1, sampler=DrawsEachIndex())

    unbroken = fit(loader, callbacks=[SaveAfterSteps(135)], max_epochs=1)
    assert_goes_on(fit(loader, "135.ckpt", max_epochs=1), unbroken, 135)


class DrawsLate(Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()).item() if index >= 20 else 0.0, 0.0])


def test_a_dataset_that_begins_to_draw_late():
    def loader():
        return DataLoader(DrawsLate(40), 2)

    assert_goes_on(fit(loader), fit(loader, ours=False), 0)
