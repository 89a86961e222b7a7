"""The trainer's own features work as they do without us."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch._adapters.lightning_signals import SIGTERM_POLL
from lit_prefetch.samplers import Sequential
from tests.helpers import Drawing, Numbers, Recorder, seed_all, trainer, write_folder

OURS = {
    "callback": lambda: (DataLoader(Numbers(8), 4), [PrefetchCallback()]),
    "datamodule": lambda: (PrefetchDataModule(Numbers(8), num_workers=0), []),
}


class Warmup(Callback):
    def on_train_epoch_end(self, trainer, _):
        for number, callback in enumerate(trainer.callbacks):
            if callback is self:
                trainer.callbacks.pop(number)


@pytest.mark.parametrize("name", OURS)
def test_a_callback_that_removes_itself(name):
    data, ours = OURS[name]()
    keep = Callback()
    runner = trainer(callbacks=[Warmup(), keep, *ours])
    runner.fit(Recorder(), data)
    assert runner.callbacks == [keep, *ours]


@pytest.mark.parametrize("name", OURS)
def test_the_list_of_callbacks_may_be_replaced(name):
    data, ours = OURS[name]()
    runner = trainer(callbacks=[LambdaCallback(on_train_start=lambda t, _: setattr(t, "callbacks", [])), *ours])
    runner.fit(Recorder(), data)
    assert (ours[0] if ours else data).stats["train"].epochs == 2
    assert runner.callbacks == []
    assert "process_dataloader" not in vars(runner.strategy)


def test_the_callbacks_can_be_copied_during_a_run():
    copies = []

    class Copier(Callback):
        def on_train_start(self, runner, _):
            copies.extend(copy.deepcopy(runner.callbacks))

    trainer(callbacks=[Copier()]).fit(Recorder(), PrefetchDataModule(Numbers(8), num_workers=0))
    assert [type(callback) for callback in copies] == [Callback, Copier]


def test_a_subclass_of_the_callback_keeps_its_step_hooks():
    steps = []

    class Counting(PrefetchCallback):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            steps.append(arguments[-1])

    trainer(callbacks=[Counting()], max_epochs=1).fit(Recorder(), DataLoader(Numbers(8), 4))
    assert steps == [0, 1]


def replaced_methods(runner):
    owners = [runner.strategy, runner.fit_loop, runner.fit_loop.epoch_loop, runner.fit_loop.epoch_loop.val_loop]
    owners += [runner._checkpoint_connector, runner._signal_connector, runner._logger_connector]
    return {name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))}


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({}, set()),
        ({"device_transform": abs}, {"batch_to_device"}),
        (
            {"resume": True},
            {"on_advance_start", "on_advance_end", "dump_checkpoint", "register_signal_handlers", "run"},
        ),
    ],
)
def test_a_run_replaces_only_the_methods_that_it_needs(options, needed):
    seen = set()
    look = LambdaCallback(on_train_batch_end=lambda runner, *_: seen.update(replaced_methods(runner)))
    runner = trainer(callbacks=[look, PrefetchCallback(**options)])
    runner.fit(Recorder(), DataLoader(Numbers(8), 4))
    seen.discard(SIGTERM_POLL)  # Not every version of Lightning has it.
    assert seen == {"process_dataloader", "advance", "reset", "restore_callbacks"} | needed
    assert replaced_methods(runner) == needed & {"dump_checkpoint"}


class OwnSetup(PrefetchDataModule):
    def setup(self, stage=None):
        pass


@pytest.mark.parametrize("kind", [PrefetchDataModule, OwnSetup])
def test_the_callbacks_option_wins(kind):
    data = kind(Numbers(8), num_workers=0, trace="datamodule.json")
    trainer(callbacks=[PrefetchCallback(trace="callback.json")]).fit(Recorder(), data)
    assert [path.name for path in Path().glob("*.json")] == ["callback.json"]


class Hooked(Recorder):
    """Also notes what the trainer says at each of its hooks."""

    batch_size = 4

    def __init__(self):
        super().__init__(dropout=0.5)
        self.seen["hooks"] = []

    def note(self, *_):
        runner = self.trainer
        place = (runner.state.stage, runner.current_epoch, runner.global_step, runner.is_last_batch)
        self.seen["hooks"].append((*place, runner.num_training_batches, runner.num_val_batches[:]))

    on_train_epoch_start = on_train_batch_end = on_validation_start = on_validation_end = on_train_epoch_end = note


FLAGS = [
    {"fast_dev_run": True},
    {"fast_dev_run": 2},
    {"overfit_batches": 2},
    {"overfit_batches": 0.5},
    {"limit_train_batches": 0.5, "limit_val_batches": 1},
    {"limit_train_batches": 0},
    {"limit_val_batches": 0},
    {"num_sanity_val_steps": -1},
    {"detect_anomaly": True},
    {"barebones": True},
    {"profiler": "simple"},
    {"inference_mode": False},
    {"max_epochs": 0},
    {"max_steps": 7, "max_epochs": -1},
    {"max_time": "00:00:00:00"},
    {"min_steps": 6, "max_time": "00:00:00:00"},
    {"check_val_every_n_epoch": 2},
    {"val_check_interval": 0.4},
    {"val_check_interval": 3, "check_val_every_n_epoch": None},
    {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
    {"precision": "64-true"},
    {"precision": "bf16-mixed"},
    {"use_distributed_sampler": False},
    {"reload_dataloaders_every_n_epochs": 1},
    {"enable_progress_bar": True, "enable_model_summary": True},
    {"callbacks": lambda: [GradientAccumulationScheduler({1: 2})]},
    {"callbacks": lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=1)]},
]


def observe(flags, data, *ours):
    seed_all(0)
    model = Hooked()
    runner = trainer(**{**flags, "callbacks": [*flags.get("callbacks", list)(), *ours]})
    if isinstance(data, PrefetchDataModule):
        runner.fit(model, data)
        runner.validate(model, data, verbose=False)
    else:
        runner.fit(model, *data)
        runner.validate(model, data[1], verbose=False)
    return model.seen, model.weights()


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: ",".join(flags))
def test_each_of_the_trainers_arguments(flags):
    def loaders(data, shuffle):
        return DataLoader(data(20), 4, shuffle), DataLoader(data(8), 4)

    exact = PrefetchCallback(resume=True)
    assert observe(flags, loaders(Drawing, True), exact) == observe(flags, loaders(Drawing, True))
    stock = observe(flags, loaders(Numbers, True))
    assert observe(flags, loaders(Numbers, True), PrefetchCallback()) == stock
    # A DataLoader draws a seed for each pass, and ours do not. So dropout differs, and only the batches are compared.
    module = PrefetchDataModule(Numbers(20), Numbers(8), batch_size=4, sampler=Sequential(), num_workers=0)
    assert observe(flags, module)[0] == observe(flags, loaders(Numbers, False))[0]


@pytest.mark.parametrize(
    "finder",
    [lambda: BatchSizeFinder(max_trials=2), lambda: LearningRateFinder(num_training_steps=3, update_attr=False)],
)
def test_the_tuners_callbacks_with_the_option(finder):
    class Tuned(Hooked):
        def train_dataloader(self):
            return DataLoader(Drawing(32), self.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(Drawing(4), 2)

    results = []
    for ours in ([], [PrefetchCallback(resume=True)]):
        seed_all(0)
        model = Tuned()
        trainer(callbacks=[finder(), *ours]).fit(model)
        results.append((model.seen, model.weights()))
    assert results[0] == results[1]


def built(path, **arguments):
    return {"class_path": path, "init_args": arguments}


def from_command_line(monkeypatch, config, *overrides):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(json.dumps({"data": config, "trainer": {"accelerator": "cpu"}}))
    arguments = ["--config", "config.yaml", *overrides]
    return LightningCLI(Recorder, PrefetchDataModule, run=False, args=arguments).datamodule


def test_lightning_cli_overrides_one_argument(monkeypatch, folder):
    write_folder(Path("large"), each=9)
    images = built("lit_prefetch.datasets.ImageFolder", root=str(folder), cache="1MB")
    config = {
        "train": images,
        "val": {"a": images, "b": built("lit_prefetch.Loader", dataset=images, batch_size=3)},
        "sampler": built("lit_prefetch.samplers.MultiFold", num_folds=2),
    }
    overrides = ["--data.train.init_args.root=large", "--data.sampler.init_args.num_folds=3"]
    data = from_command_line(monkeypatch, config, *overrides, "--data.val.b.init_args.batch_size=5")
    assert (len(data.train), len(data.val["a"]), data.sampler.num_folds) == (18, 12, 3)
    assert data.train._own_image_cache() is not None
    assert (data.val["b"].batch_size, len(data.val["b"].dataset)) == (5, 12)


@pytest.mark.parametrize("override", ["train.init_args.rot=large", "sampler.init_args.num_folds=many"])
def test_lightning_cli_never_passes_an_override_for_data(monkeypatch, folder, override):
    config = {
        "train": built("lit_prefetch.datasets.ImageFolder", root=str(folder)),
        "sampler": built("lit_prefetch.samplers.MultiFold", num_folds=2),
    }
    with pytest.raises(ValueError, match=f"the override {override.split('.')[-1]} cannot be applied"):
        from_command_line(monkeypatch, config, f"--data.{override}")


def test_a_loader_draws_stocks_numbers_when_the_step_draws_none():
    class DrawsEachBatch:
        def __len__(self):
            return 12

        def __iter__(self):
            return (torch.randperm(40)[:4].tolist() for _ in range(12))

    loaders = [
        lambda: DataLoader(Drawing(40), 4, shuffle=True),
        lambda: DataLoader(Numbers(40), batch_sampler=DrawsEachBatch()),
        lambda: DataLoader(Numbers(40), batch_sampler=DrawsEachBatch(), num_workers=2),
    ]
    for loader in loaders:
        for options in ({}, {"val_check_interval": 4}, {"limit_train_batches": 7}):
            seen = []
            for callbacks in ([], [PrefetchCallback()]):
                seed_all(0)
                model = Recorder()
                trainer(callbacks=callbacks, **options).fit(model, loader(), DataLoader(Drawing(20), 4))
                seen.append(model.seen)
            assert seen[0] == seen[1], options
