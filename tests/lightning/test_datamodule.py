import pickle

import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lit_prefetch import CombinedSources, DataError, Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.samplers import MultiFold
from tests.helpers import (
    Numbers,
    Recorder,
    Stream,
    flat,
    ids,
    nothing_left,
    our_threads,
    plain,
    producers_are_idle,
    trainer,
    unseen,
    until,
)


def module(train=None, val=None, **options):
    train = Numbers(10, True) if train is None else train
    return PrefetchDataModule(train, val, **{"batch_size": 4, "num_workers": 0, "seed": 1, **options})


def fit(data, **options):
    model = Recorder()
    with nothing_left():
        trainer(**options).fit(model, data)
    return model.seen


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "worker_type": "thread"}, {"num_workers": 2}])
def test_epochs_are_the_loaders_whatever_the_workers_and_overlap(workers, overlap):
    seen = fit(
        module(val=Numbers(5), overlap_epochs=overlap, persistent_workers=True, **workers),
        max_epochs=3,
        val_check_interval=2,
    )
    loader = Loader(Numbers(10, True), 4, True, seed=1)
    assert seen["train"] == plain([batch for _ in range(3) for batch in loader])
    assert flat(seen["val"]) == list(range(5)) * 4


def test_the_seed_comes_from_seed_everything_or_a_draw():
    assert fit(module(seed=None)) != fit(module(seed=None))
    seed_everything(1)
    assert fit(module(seed=None)) == fit(module())


def test_every_stage_and_the_prediction_writer():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.indices = indices

    data = module(test=[Numbers(3), Stream(2)], predict=lambda: Numbers(5), eval_batch_size=3)
    model, runner = Recorder(), trainer(callbacks=[writer := Writer("epoch")])
    with nothing_left():
        runner.test(model, data, verbose=False)
        assert flat(runner.predict(model, data)) == list(range(5))
    assert flat(model.seen["test"]) == [0, 1, 2, 0, 1] and writer.indices == [[[0, 1, 2], [3, 4]]]
    with pytest.raises(ValueError, match="no val data"):
        runner.validate(model, data)


def test_kinds_of_split():
    samples = [torch.tensor([n, 0.0, 0.0]) for n in range(4)]
    combined = CombinedSources({"x": Loader(Numbers(4), 2), "y": DataLoader(Numbers(4), 2)})
    for train in (samples, Stream(4), DataLoader(samples), Loader(samples), lambda: Numbers(4)):
        assert sorted(flat(fit(module(train), max_epochs=1)["train"])) == [0, 1, 2, 3]
    assert [flat([batch["x"], batch["y"]]) for batch in fit(module(combined))["train"]] == [[0, 1] * 2, [2, 3] * 2] * 2


def test_a_dict_cycles_its_short_source_with_a_new_shuffle():
    seen = fit(module({"short": Numbers(8), "long": Numbers(24)}, batch_size=8), max_epochs=1)["train"]
    assert len({tuple(flat([batch["short"]])) for batch in seen}) == 3
    assert sorted(flat(batch["long"] for batch in seen)) == list(range(24))


def test_with_a_callback_nothing_happens_twice():
    counts, callback = [], PrefetchCallback(device_transform=lambda batch: batch + 100)
    count = LambdaCallback(on_train_batch_end=lambda *_: counts.append(len(our_threads())))
    seen = fit(data := module(Numbers(40), overlap_epochs=False), callbacks=[callback, count], max_epochs=1)
    assert sorted(flat(seen["train"])) == list(range(100, 140))
    assert max(counts) == 1
    assert callback.stats["train"] is data.stats["train"]
    with pytest.raises(ValueError, match="two different"):
        fit(module(device_transform=abs), callbacks=[callback])


def test_a_subclass_that_sets_its_data_in_setup():
    class Mine(PrefetchDataModule):
        def setup(self, stage):
            self.train = Numbers(6)

    data = Mine(batch_size=2, num_workers=0, device_transform=lambda batch: batch + 1)
    assert sorted(flat(fit(data, max_epochs=1)["train"])) == [1, 2, 3, 4, 5, 6]


def test_it_pickles_and_reloads_with_another_dataset():
    data, runner = module(num_workers=1), trainer()
    runner.fit(model := Recorder(), data)
    assert fit(pickle.loads(pickle.dumps(data))) == model.seen
    runner.save_checkpoint("last.ckpt")
    loaded = PrefetchDataModule.load_from_checkpoint("last.ckpt", train=Numbers(4, first=50))
    assert loaded.batch_size == 4 and sorted(flat(fit(loaded, max_epochs=1)["train"])) == [50, 51, 52, 53]
    swap = LambdaCallback(on_train_epoch_end=lambda *_: setattr(data, "train", Numbers(3, first=70)))
    assert sorted(flat(fit(data, callbacks=[swap], reload_dataloaders_every_n_epochs=1)["train"][3:])) == [70, 71, 72]


def test_a_training_sample_is_replaced_and_an_evaluation_sample_never():
    seen = fit(data := module(Numbers(10, bad=[3]), max_bad_samples=1))
    assert len(flat(seen["train"])) == 20 and data.stats["train"].replaced_samples >= 2
    with pytest.raises(ValueError, match=r"sample 1.*never replaced"):
        fit(module(val=Numbers(4, bad=[1]), max_bad_samples=9))


def test_the_next_epoch_and_validation_are_ready_early_and_nothing_more_is_loaded():
    datasets = Numbers(8), Numbers(8)
    train, val = map(unseen, datasets)

    def before_the_first_epoch_ends(trainer, module, _, __, step):
        if (trainer.current_epoch, step) == (0, 1):
            until(lambda: len(train._loaded) == 16 and len(val._loaded) == 8)

    wait = LambdaCallback(on_train_batch_end=before_the_first_epoch_ends)
    fit(module(*datasets, persistent_workers=True), callbacks=[wait], num_sanity_val_steps=0)
    assert (len(train._loaded), len(val._loaded)) == (16, 16)


class ByEpoch(Numbers):
    def set_epoch(self, epoch):
        self.first = 100 * epoch


@pytest.mark.parametrize("why", ["set_epoch", "reload", "by_hand", "unknown"])
def test_overlap_is_off_where_data_may_change(why):
    train, loaded = (ByEpoch if why == "set_epoch" else Numbers)(8), []
    look = LambdaCallback(on_train_epoch_end=lambda *_: until(producers_are_idle) or loaded.append(len(train._loaded)))
    data = module(train, overlap_epochs=why != "by_hand", persistent_workers=why != "unknown" or "auto")
    seen = fit(data, callbacks=[look], reload_dataloaders_every_n_epochs=int(why == "reload"))
    assert loaded == [8, 16] and min(flat(seen["train"][2:])) == 100 * (why == "set_epoch")


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_loaded_early_are_dropped_if_the_dataset_was_changed(workers):
    train = Numbers(8)
    change = LambdaCallback(
        on_train_epoch_start=lambda t, _: until(producers_are_idle) or setattr(train, "first", 100 * t.current_epoch)
    )
    seen = fit(module(train, num_workers=workers, persistent_workers=True), callbacks=[change])
    assert sorted(flat(seen["train"][2:])) == list(range(100, 108))


def test_limits_overfitting_and_peeks():
    train = Numbers(99)
    assert len(fit(module(train), limit_train_batches=2, max_epochs=3)["train"]) == 6 and len(train._loaded) == 24
    assert flat(fit(module(Numbers(99)), overfit_batches=1)["train"]) == [0, 1, 2, 3] * 2
    peek = LambdaCallback(on_train_batch_end=lambda t, *_: next(iter(t.train_dataloader)))
    assert fit(module(num_workers=1), callbacks=[peek]) == fit(module())


def test_without_validation_lightning_has_nothing_to_warn_of(recwarn):
    class TrainOnly(Recorder):
        validation_step = LightningModule.validation_step

    trainer().fit(TrainOnly(), module())
    assert not [warning for warning in recwarn if "val_dataloader" in str(warning.message)]


def test_the_tuner():
    data, runner, model = module(Numbers(64), Numbers(4)), trainer(max_epochs=1), Recorder()
    with nothing_left():
        size = Tuner(runner).scale_batch_size(model, datamodule=data, max_trials=2)
        Tuner(runner).lr_find(model, datamodule=data, num_training=12)
        model.seen["train"].clear()
        runner.fit(model, data)
    assert model.seen["train"] == fit(module(Numbers(64), batch_size=size), max_epochs=1)["train"]


def test_mistakes_are_named():
    with pytest.raises(DataError, match="train dataset is empty"):
        fit(module([]))
    with pytest.raises(TypeError, match="some/folder"):
        fit(module("some/folder"))
    with pytest.raises(ValueError, match="order of its own"):
        fit(module(DataLoader(Numbers(2)), sampler=MultiFold(2)))
    with pytest.raises(TypeError, match="sampler"):
        module(sampler="shuffle")


EVAL_BATCHES = [[9, 0, 4], [1], [2, 3, 5, 6], [8, 7]]


def test_an_eval_batch_sampler_gives_each_validation_its_batches_and_leaves_training_alone():
    seen = fit(module(val=Numbers(10), eval_batch_sampler=EVAL_BATCHES), num_sanity_val_steps=0)
    assert list(map(ids, seen["val"])) == EVAL_BATCHES * 2
    assert seen["train"] == fit(module())["train"]


def test_an_eval_batch_sampler_also_serves_test_and_predict_and_may_be_a_function():
    def backwards(dataset):
        return [list(range(len(dataset)))[::-1]]

    model = Recorder()
    data = module(test=Numbers(3), predict=Numbers(2), eval_batch_sampler=backwards)
    trainer().test(model, data, verbose=False)
    trainer().predict(model, data)
    assert list(map(ids, model.seen["test"] + model.seen["predict"])) == [[2, 1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": Numbers(10), "eval_batch_size": 2}, "only one of eval_batch_size and eval_batch_sampler"),
        ({"val": Numbers(10), "test": Numbers(20)}, r"have \[10, 20\] samples; pass a function"),
        ({"val": Stream(10)}, "val is an iterable dataset"),
    ],
)
def test_an_eval_batch_sampler_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        module(eval_batch_sampler=EVAL_BATCHES, **options).val_dataloader()
