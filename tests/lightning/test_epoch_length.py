"""Epochs whose length changes."""

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.samplers import Sampler
from tests.helpers import Numbers, Recorder, flat, trainer
from tests.lightning.test_resume import SaveEverywhere


class Sized(Sampler):
    def __init__(self, *sizes):
        self.sizes = sizes

    def indices(self, dataset, seed, epoch):
        return np.random.default_rng([seed, epoch]).permutation(self.sizes[epoch])


class Counting(Recorder):
    def __init__(self):
        super().__init__()
        self.samples, self.told, self.validated_after = [], [], []

    def on_train_epoch_start(self):
        self.told.append(self.trainer.num_training_batches)

    def on_train_epoch_end(self):
        self.samples.append(len(flat(self.seen["train"])) - sum(self.samples))

    def on_validation_start(self):
        self.validated_after.append(len(self.seen["train"]))


def module(*sizes):
    return PrefetchDataModule(Numbers(40), Numbers(2), batch_size=4, sampler=Sized(*sizes), num_workers=0, seed=0)


def fit(data, val=None, checkpoint=None, **options):
    model = Counting()
    trainer(**{"max_epochs": 3, "num_sanity_val_steps": 0, **options}).fit(model, data, val, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("sizes", [(8, 16, 40), (40, 32, 24), (16, 4, 40)])
def test_every_sample_is_served_and_every_epoch_is_validated(sizes, reload):
    model = fit(module(*sizes), reload_dataloaders_every_n_epochs=reload)
    assert model.samples == list(sizes)
    assert model.told == [size // 4 for size in sizes]
    assert model.validated_after == (np.cumsum(sizes) // 4).tolist()


@pytest.mark.parametrize(
    ("options", "samples", "validated_after"),
    [
        ({"limit_train_batches": 0.5}, [4, 8, 20], [1, 3, 8]),
        ({"limit_train_batches": 3}, [8, 12, 12], [2, 5, 8]),
        ({"val_check_interval": 0.5}, [8, 16, 40], [1, 2, 4, 6, 11, 16]),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, [8, 16, 40], [5, 10, 15]),
    ],
)
def test_limits_and_intervals_follow_the_length(options, samples, validated_after):
    model = fit(module(8, 16, 40), **options)
    assert (model.samples, model.validated_after) == (samples, validated_after)


@pytest.mark.skipif(not hasattr(trainer(), "_val_check_time_interval"), reason="this Lightning has no such interval")
def test_an_interval_of_time():
    model = fit(module(8, 16, 40), val_check_interval="01:00:00:00")
    assert (model.samples, model.validated_after) == ([8, 16, 40], [])


def test_an_empty_epoch_does_not_end_the_fit():
    assert fit(module(8, 0, 12)).samples == [8, 0, 12]


def test_a_dataset_that_grows_in_a_hook_under_the_callback():
    train, val = Numbers(4), Numbers(4)

    def grow(*_):
        train.size += 4
        val.size += 4

    callbacks = [LambdaCallback(on_train_epoch_start=grow), PrefetchCallback()]
    model = fit(Loader(train, 4), Loader(val, 4), callbacks=callbacks)
    assert model.samples == [8, 12, 16]
    assert flat(model.seen["val"]) == [*range(8), *range(12), *range(16)]


def test_a_validation_is_the_same_in_every_epoch():
    model = fit(Loader(Numbers(4), 4), Loader(Numbers(12), 4, sampler=Sized(12, 4, 8)), callbacks=[PrefetchCallback()])
    assert len(flat(model.seen["val"])) == 36


@pytest.mark.parametrize("sizes", [(4, 12, 8), (12, 4, 8)])
def test_every_point_resumes(sizes):
    saver = SaveEverywhere()
    unbroken = fit(module(*sizes), callbacks=[saver])
    for path, trained in saver.saved:
        resumed = fit(module(*sizes), checkpoint=path)
        assert resumed.seen["train"] == unbroken.seen["train"][trained:], path
        assert len(resumed.validated_after) == 3 - saver.validated[path], path


def test_an_interval_that_no_longer_fits_is_named():
    with pytest.warns(UserWarning, match="2 batches in this epoch, fewer than val_check_interval=4"):
        fit(module(16, 8, 8), val_check_interval=4)


@pytest.mark.parametrize(("size", "effect"), [(12, "leaves out the rest"), (4, "may skip this epoch's validation")])
def test_a_users_loader_stays_as_in_stock_with_a_warning(size, effect):
    def run(*callbacks):
        train = Numbers(8)
        resize = LambdaCallback(on_train_epoch_end=lambda *_: setattr(train, "size", size))
        return fit(DataLoader(train, 4), DataLoader(Numbers(2)), callbacks=[resize, *callbacks]).seen

    with pytest.warns(
        UserWarning, match=f"now has {size // 4} batches, but Lightning still goes by 2, and so {effect}"
    ):
        assert run(PrefetchCallback()) == run()
