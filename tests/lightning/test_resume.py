import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_prefetch import CombinedSources, Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch import samplers as s
from tests.helpers import Numbers, Recorder, Stream, flat, nothing_left, trainer
from tests.samplers.cases import CASES
from tests.scripts import run_script

FIXTURES = Path(__file__).parent.parent / "fixtures"


def module(train=None, val=None, **options):
    train = Numbers(14, True) if train is None else train
    return PrefetchDataModule(train, val, **{"batch_size": 4, "num_workers": 0, **options})


class Model(Recorder):
    def __init__(self, one_cycle=False, dropout=0.0):
        super().__init__(dropout)
        self.one_cycle = one_cycle

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if not self.one_cycle:
            return optimizer
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(data, checkpoint=None, one_cycle=False, save=None, dropout=0.0, **options):
    torch.manual_seed(int(checkpoint is not None))
    model, runner = Model(one_cycle, dropout), trainer(**options)
    with nothing_left():
        runner.fit(model, data, ckpt_path=checkpoint)
    if save:
        runner.save_checkpoint(save)
    return model


class SaveEverywhere(Callback):
    """Saves at every kind of point, and notes how many batches had been trained on."""

    def __init__(self):
        self.saved, self.validations, self.validated = [], 0, {}

    def save(self, trainer, model, *_):
        if not trainer.sanity_checking:
            self.saved.append((f"{len(self.saved)}.ckpt", len(model.seen["train"])))
            self.validated[self.saved[-1][0]] = self.validations
            trainer.save_checkpoint(self.saved[-1][0])

    def on_validation_end(self, trainer, model):
        self.validations += not trainer.sanity_checking
        self.save(trainer, model)

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = on_train_epoch_end = save
    on_validation_start = on_validation_batch_end = save


def stateful():
    torch.manual_seed(7)
    return StatefulDataLoader(Numbers(10), 4, True)


def combined():
    return CombinedSources({"a": Loader(Numbers(6), 2, True), "b": DataLoader(Numbers(6), 2, True)})


POINTS = {
    "no_validation": (module, {}),
    "validation": (lambda: module(val=Numbers(6)), {"num_sanity_val_steps": 0}),
    "max_steps": (lambda: module(val=Numbers(2)), {"max_steps": 8, "max_epochs": -1}),
    "one_cycle": (module, {"one_cycle": True}),
    "limit": (module, {"limit_train_batches": 2}),
    "mid_epoch_validation": (lambda: module(val=Numbers(6)), {"val_check_interval": 3, "num_sanity_val_steps": 0}),
    "reload": (module, {"reload_dataloaders_every_n_epochs": 1}),
    "stream": (lambda: module(Stream(10), Numbers(2)), {}),
    "stream_alone": (lambda: module(Stream(10)), {}),
    "cycled": (lambda: module({"a": Numbers(6, True), "b": Numbers(18, True)}), {}),
    "combined": (lambda: module(combined()), {}),
    "loader_and_callback": (lambda: Loader(Numbers(10, True), 4, True), {"ours": True}),
    "loader_and_option": (lambda: Loader(Numbers(10, True), 4, True), {"exact": True}),
    "stateful_and_option": (stateful, {"exact": True}),
    "stateful": (stateful, {"ours": True}),
    "stateful_one_cycle": (stateful, {"ours": True, "one_cycle": True}),
    "stateful_stream": (lambda: StatefulDataLoader(Stream(10), 4), {"ours": True}),
}


@pytest.mark.parametrize("name", POINTS)
def test_every_point_of_a_run_resumes_exactly(name):
    data, options = POINTS[name][0], dict(POINTS[name][1])
    ours = [PrefetchCallback(resume=True)] if options.pop("exact", False) else []
    if options.pop("ours", False):
        ours = [PrefetchCallback()]
    else:  # The generators are restored too.
        options["dropout"] = 0.5
    saver = SaveEverywhere()
    unbroken = fit(data(), callbacks=[saver, *ours], **options)
    for path, trained in saver.saved:
        resumed = fit(data(), path, callbacks=ours, **options)
        assert resumed.seen["train"] == unbroken.seen["train"][trained:], path
        assert resumed.weights() == unbroken.weights(), path
        if name.endswith("validation"):  # All the validations that had not ended, and no other.
            assert flat(resumed.seen["val"]) == list(range(6)) * (saver.validations - saver.validated[path]), path


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_sampler_resumes_with_other_workers_and_loads_no_skipped_sample(name):
    def data(**options):
        train, sampler = CASES[name]()
        return module(train, sampler=sampler, **options)

    unbroken = fit(data()).seen["train"]
    for steps, workers in ((7, {"num_workers": 2}), (len(unbroken) - 4, {"num_workers": 2, "worker_type": "thread"})):
        fit(data(), max_steps=steps, save="stopped.ckpt")
        resumed = data(**workers)
        assert fit(resumed, "stopped.ckpt").seen["train"] == unbroken[steps:]
    datasets = resumed.train.values() if isinstance(resumed.train, dict) else [resumed.train]
    assert sum(len(dataset._loaded) for dataset in datasets) == len(flat(unbroken[steps:]))


@pytest.mark.parametrize("first", [{"max_steps": 2}, {"max_steps": 4}, {"max_steps": 5}, {"max_epochs": 1}])
@pytest.mark.parametrize("then", [{}, {"max_steps": 8}])
def test_a_run_that_was_stopped_goes_on_from_the_default_checkpoint(first, then):
    unbroken, saver = fit(module(val=Numbers(2))), ModelCheckpoint(".")
    before = fit(module(val=Numbers(2)), enable_checkpointing=True, callbacks=[saver], **first)
    after = fit(module(val=Numbers(2)), saver.best_model_path, **then)
    assert before.seen["train"] + after.seen["train"] == unbroken.seen["train"]
    assert after.weights() == unbroken.weights()


def test_a_chain_of_failed_steps():
    def fail_second(trainer, model, *_):
        assert len(model.seen["train"]) < 2, "the step failed"

    unbroken, trained, path = fit(module(), max_epochs=3), [], None
    for _ in range(5):
        torch.manual_seed(0)
        model, callbacks = Model(), [LambdaCallback(on_train_batch_start=fail_second), OnExceptionCheckpoint(".")]
        with pytest.raises(AssertionError, match="the step failed"):
            trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True).fit(model, module(), ckpt_path=path)
        trained, path = trained + model.seen["train"], "on_exception.ckpt"
    last = fit(module(), path, max_epochs=3)
    assert trained + last.seen["train"] == unbroken.seen["train"] and last.weights() == unbroken.weights()


def test_batches_whose_gradients_were_only_accumulated_are_served_again():
    saver = SaveEverywhere()
    unbroken = fit(module(Numbers(20, True)), callbacks=[saver], accumulate_grad_batches=2)
    for path, _ in saver.saved:
        assert fit(module(Numbers(20, True)), path, accumulate_grad_batches=2).weights() == unbroken.weights(), path


@pytest.mark.slow
def test_after_kill_9():
    code = """
import os, signal
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from tests.lightning.test_resume import fit, module
kill = LambdaCallback(on_train_batch_start=lambda t, *_: t.global_step == 7 and os.kill(os.getpid(), signal.SIGKILL))
fit(module(), enable_checkpointing=True, callbacks=[kill, ModelCheckpoint(".", "at-{step}", every_n_train_steps=3)])
"""
    assert run_script("-c", code, check=False).returncode == -signal.SIGKILL
    unbroken, resumed = fit(module()), fit(module(), "at-step=6.ckpt")
    assert resumed.seen["train"] == unbroken.seen["train"][6:] and resumed.weights() == unbroken.weights()


@pytest.mark.parametrize("batch_size", [1, 3, 9, 64])
@pytest.mark.parametrize("hook", [True, False])
def test_another_batch_size_serves_the_rest_once_and_still_validates(batch_size, hook):
    saver = ModelCheckpoint(".", "first", every_n_train_steps=3)
    before = fit(module(Numbers(30)), max_steps=3, enable_checkpointing=True, callbacks=[saver], save="end.ckpt")
    after = fit(
        module(Numbers(30), Numbers(1), batch_size=batch_size),
        "first.ckpt" if hook else "end.ckpt",
        num_sanity_val_steps=0,
    )
    served = flat(before.seen["train"] + after.seen["train"])
    assert sorted(served[:30]) == sorted(served[30:]) == list(range(30)) and len(after.seen["val"]) == 2


def test_what_cannot_be_exact_is_said():
    fit(module(Numbers(40), sampler=s.Identity(2)), max_steps=2, save="stopped.ckpt")
    with pytest.raises(ValueError, match="global batch size of 6 in place of 4"):
        fit(module(Numbers(40), sampler=s.Identity(2), batch_size=6), "stopped.ckpt")
    with pytest.warns(UserWarning, match="dataset has changed from Numbers of 40 to Numbers of 41"):
        fit(module(Numbers(41), sampler=s.Identity(2)), "stopped.ckpt")
    with pytest.warns(UserWarning, match=r"sampler has changed from Identity.* to Shuffle"):
        fit(module(Numbers(40)), "stopped.ckpt")
    with pytest.warns(UserWarning, match="checkpoint's seed"):
        fit(module(Numbers(40), sampler=s.Identity(2), seed=99), "stopped.ckpt")


def test_a_sampler_with_a_generator_of_its_own_is_reported():
    class OwnGenerator(RandomSampler):
        def __iter__(self):
            return iter(random.Random().sample(range(40), 40))

    fit(module(Numbers(40), sampler=OwnGenerator), max_steps=2, save="stopped.ckpt")
    with pytest.warns(UserWarning, match="gives epoch 0 another order"):
        fit(module(Numbers(40), sampler=OwnGenerator), "stopped.ckpt")


def test_the_state_is_small_plain_and_versioned():
    fit(module(Numbers(100_000), sampler=s.Weighted(range(100_000))), max_steps=2, save="stopped.ckpt")
    checkpoint = torch.load("stopped.ckpt", weights_only=True)
    (state,) = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert (state["version"], state["position"]) == (1, 8) and len(repr(state)) < 400
    state["version"] = 2
    torch.save(checkpoint, "future.ckpt")
    with pytest.raises(ValueError, match="upgrade lit_prefetch"):
        fit(module(), "future.ckpt")


@pytest.mark.parametrize("name", ["version-1-during-fit.ckpt", "version-1-after-fit.ckpt"])
def test_a_version_1_checkpoint(name):
    """Saved after 2 steps of `module()`. The batches below pin the order and the augmentation for good."""
    seen = fit(module(), shutil.copy(FIXTURES / name, "old.ckpt")).seen["train"]
    assert flat(seen) == [9, 0, 10, 12, 7, 2, 9, 4, 1, 12, 7, 2, 0, 8, 3, 11, 5, 13, 6, 10]
    assert seen[0][0][1:] == pytest.approx([0.874599, 0.3173631])


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("added", [True, False])
def test_a_checkpoint_loads_after_the_callback_is_added_or_removed(kind, added):
    before, after = ([], [PrefetchCallback()])[:: 1 if added else -1]
    saver = ModelCheckpoint(".", "mid", every_n_train_steps=2)
    fit(kind(Numbers(10), 2), max_steps=2, enable_checkpointing=True, callbacks=[saver, *before])
    seen = flat(fit(kind(Numbers(10), 2), "mid.ckpt", max_epochs=1, callbacks=after).seen["train"])
    assert seen == list(range(4, 10) if kind is StatefulDataLoader else range(6))


def test_a_checkpoint_loads_after_the_datamodule_is_added_or_removed():
    plain_loader = DataLoader(Numbers(14), 4)
    for name, before, after in (("removed", module(), plain_loader), ("added", plain_loader, module())):
        fit(
            before,
            max_steps=2,
            enable_checkpointing=True,
            callbacks=[ModelCheckpoint(".", name, every_n_train_steps=2)],
        )
        with pytest.warns(UserWarning, match="not resumable|no loader state"):
            assert len(fit(after, f"{name}.ckpt").seen["train"]) == 6


def test_the_first_resumed_epoch_has_its_own_order_with_workers():
    def loader():
        return DataLoader(Numbers(12), 4, sampler=DistributedSampler(range(12), 1, 0), num_workers=1)

    fit(loader(), max_epochs=1, save="one.ckpt")
    assert fit(loader(), "one.ckpt", callbacks=[PrefetchCallback()]).seen["train"] == fit(loader()).seen["train"][3:]


def test_a_stop_in_mid_accumulation_and_a_later_checkpoint():
    options = {"accumulate_grad_batches": 3, "max_epochs": 1}
    stop = LambdaCallback(on_train_batch_end=lambda t, m, *_: setattr(t, "should_stop", len(m.seen["train"]) == 4))
    unbroken = fit(module(Numbers(12), batch_size=2), **options)
    fit(module(Numbers(12), batch_size=2), callbacks=[stop], save="stopped.ckpt", **options)
    resumed = fit(module(Numbers(12), batch_size=2), "stopped.ckpt", **options)
    assert (resumed.seen["train"], resumed.weights()) == (unbroken.seen["train"][3:], unbroken.weights())


def test_a_validation_that_an_error_broke_off_runs():
    def data():
        return module(val=Numbers(12))

    failing = LambdaCallback(on_validation_batch_end=lambda *_, **__: 1 / 0)
    options = {"num_sanity_val_steps": 0, "enable_checkpointing": True}
    with pytest.raises(ZeroDivisionError):
        fit(data(), callbacks=[failing, OnExceptionCheckpoint(".")], **options)
    resumed, unbroken = fit(data(), "on_exception.ckpt", **options), fit(data(), **options)
    assert (resumed.seen["train"], resumed.seen["val"]) == (unbroken.seen["train"][4:], unbroken.seen["val"])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_litdatas_loader_resumes_from_every_point(workers, tmp_path):
    litdata = pytest.importorskip("litdata")
    from litdata.streaming import Cache

    cache = Cache(str(tmp_path / "chunks"), chunk_size=4)
    for number in range(12):
        cache[number] = torch.tensor([number, 0.0, 0.0])
    cache.done(), cache.merge()

    def loader():
        data = litdata.StreamingDataset(str(tmp_path / "chunks"), shuffle=True)
        return litdata.StreamingDataLoader(data, batch_size=4, num_workers=workers)

    saver = SaveEverywhere()
    unbroken = fit(loader(), callbacks=[saver, PrefetchCallback()], max_epochs=3).seen["train"]
    assert unbroken[:3] != unbroken[3:6]
    for path, trained in saver.saved[8 : 16 : 1 + 2 * workers]:
        assert fit(loader(), path, callbacks=[PrefetchCallback()], max_epochs=3).seen["train"] == unbroken[trained:], (
            path
        )


def row_of(example):
    return torch.tensor([example["n"], 0.0, 0.0])


def stack_rows(examples):
    return torch.stack([row_of(example) for example in examples])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_hugging_face_stream_is_whole_again_in_the_next_epoch(workers):
    datasets = pytest.importorskip("datasets")

    def loader():
        stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=4)
        return StatefulDataLoader(stream, 4, collate_fn=stack_rows, **workers)

    saver = SaveEverywhere()
    unbroken = fit(loader(), callbacks=[saver, PrefetchCallback()], max_epochs=3).seen["train"]
    assert flat(unbroken) == list(range(40)) * 3
    # Step 4, and from the end of epoch 0 into epoch 1.
    for path, trained in (saver.saved[8], *saver.saved[20:25]):
        assert fit(loader(), path, callbacks=[PrefetchCallback()], max_epochs=3).seen["train"] == unbroken[trained:], (
            path
        )


def test_a_change_at_the_end_of_an_epoch_speaks_of_no_interrupted_epoch():
    fit(module(Numbers(8)), max_epochs=1, save="one.ckpt")
    with pytest.warns(UserWarning, match=r"Training goes on in the new order\.$"):
        fit(module(Numbers(9)), "one.ckpt")
