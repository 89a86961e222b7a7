"""Run the mode that a config names."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object, instantiate
from lightning.pytorch import LightningDataModule, seed_everything
from omegaconf import DictConfig, OmegaConf

from lit_prefetch import diagnose
from lit_prefetch._lightning.datamodule import refuse_multirun_with_subprocesses
from lit_prefetch._lightning.public_callback import PrefetchCallback
from lit_prefetch._lightning.public_datamodule import PrefetchDataModule
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import check_int
from lit_prefetch.app import checkpoints
from lit_prefetch.app.build import Builder
from lit_prefetch.app.class_report import ClassReport
from lit_prefetch.app.classifier import Classifier
from lit_prefetch.app.last import find_last
from lit_prefetch.app.overrides import MODES, refuse_unread
from lit_prefetch.app.predictions import PredictionSaver
from lit_prefetch.app.settings import Given, SettingsIO
from lit_prefetch.app.stopping import SaveOnStop, exiting_on_signals

_TRAINER_MODES = ("fit", "validate", "test", "predict")
_TRAINER_COUNTS = ("max_epochs", "max_steps", "num_nodes", "accumulate_grad_batches", "log_every_n_steps")


def _write_indexes(datamodule: LightningDataModule) -> int:
    splits = [getattr(datamodule, name, None) for name in ("train", "val", "test", "predict")]
    datasets = [part for split in splits for part in (split.values() if isinstance(split, dict) else [split])]
    hooks = [
        hook
        for dataset in {id(d): d for d in datasets}.values()
        for hook in dataset_parts.hooks(dataset, "write_indexes")
    ]
    if not (written := [path for hook in hooks for path in hook()]):
        raise ValueError("mode=index is for the shards of data=tar and data=tfrecord; this data needs no index")
    print(*(f"Wrote {path}" for path in dict.fromkeys(written)), sep="\n")
    return 0


def _diagnose(config: DictConfig, datamodule: LightningDataModule) -> int:
    if config.mode == "profile":
        print(diagnose.profile(datamodule, **instantiate(config.profile, _convert_="all")))
    elif config.mode == "preview":
        print(f"Wrote {diagnose.preview(datamodule, **instantiate(config.preview, _convert_='all'))}")
    else:
        bad = diagnose.check(datamodule)
        print(*bad, f"Bad samples: {len(bad)}", sep="\n")
        return int(bool(bad))
    return 0


def _check(config: DictConfig) -> None:
    """Catch the mistakes that Lightning and torch would report without naming the key."""
    mode = config.mode
    refuse_unread(config, HydraConfig.get().overrides.task)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if mode in ("validate", "test", "predict") and config.ckpt_path is None:
        raise ValueError(f"mode={mode} needs a checkpoint; add ckpt_path=FILE, or ckpt_path=last")
    for key in ("seed", *(f"trainer.{name}" for name in _TRAINER_COUNTS)):
        if (value := OmegaConf.select(config, key)) is not None:
            check_int(key, value, -1)


def _run_trainer(config: DictConfig, builder: Builder, trainer: Any, checkpoint: str | None) -> int:
    mode = config.mode
    datamodule = builder.datamodule()
    classes = builder.classes(datamodule)
    model = builder.model(classes)
    trainer.callbacks.append(SaveOnStop())
    if mode == "fit":
        if not isinstance(datamodule, PrefetchDataModule):  # Ours holds signals and resumes by itself.
            trainer.callbacks.insert(0, PrefetchCallback(resume=True, report=False, log=False))
        settings = builder.settings(datamodule, classes)
        trainer.strategy.checkpoint_io = SettingsIO(trainer.strategy.checkpoint_io, settings)
    elif mode == "predict":
        trainer.callbacks.append(PredictionSaver(config.predictions_path))
    elif isinstance(model, Classifier):
        trainer.callbacks.append(ClassReport(Path(HydraConfig.get().runtime.output_dir)))
    with exiting_on_signals(trainer):
        getattr(trainer, mode)(model, datamodule=datamodule, ckpt_path=checkpoint)
    if mode == "fit" and trainer.is_global_zero:
        print(*(f"{name}: {float(value):.4f}" for name, value in trainer.callback_metrics.items()), sep="\n")
        if saved := getattr(trainer.checkpoint_callback, "best_model_path", None):
            print(f"Checkpoint: {shlex.quote(saved)}")
    return 0


def run(config: DictConfig) -> int:
    """Run the config's mode, and return the exit status."""
    _check(config)
    mode = config.mode
    given = Given(config, HydraConfig.get().overrides.task)
    path = None if config.ckpt_path is None else str(config.ckpt_path)
    if config.seed is not None:
        seed_everything(config.seed, workers=True, verbose=False)
    trainer = None
    if mode in _TRAINER_MODES or path == "last":
        trainer = instantiate(config.trainer, _convert_="all")
        refuse_multirun_with_subprocesses(trainer)
    if path is not None:
        get_object(config.model._target_)  # Its module may declare classes as safe to load.
    if trainer is not None and path == "last":
        path = find_last(trainer, given, mode)
    with ExitStack() as stack:
        file = None
        saved = None
        if path is not None:
            file = stack.enter_context(checkpoints.local_copy(path))
            saved = checkpoints.settings_in(file, path, to_resume=mode == "fit")
        builder = Builder(config, given, saved)
        if trainer is None or trainer.is_global_zero:
            builder.explain()
        if mode in _TRAINER_MODES:
            return _run_trainer(config, builder, trainer, file)
    datamodule = builder.datamodule()
    return _write_indexes(datamodule) if mode == "index" else _diagnose(config, datamodule)
