"""Run the mode that a config names."""

import shlex
from contextlib import ExitStack, suppress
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
from lit_prefetch._lightning.splits import SPLITS_OF, sources_of
from lit_prefetch._prefetch.transfer import STAGES
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.errors import check_int
from lit_prefetch.app import checkpoints
from lit_prefetch.app.best import KeepBest, best_beside
from lit_prefetch.app.build import Builder
from lit_prefetch.app.class_report import ClassReport
from lit_prefetch.app.classifier import Classifier
from lit_prefetch.app.job import was_requeued
from lit_prefetch.app.last import find_checkpoint
from lit_prefetch.app.overrides import MODES, key_of, refuse_unread
from lit_prefetch.app.predictions import PredictionSaver
from lit_prefetch.app.progress import logging_progress, say_what_was_found
from lit_prefetch.app.settings import Given, SettingsIO
from lit_prefetch.app.stopping import SaveOnStop, exiting_on_signals
from lit_prefetch.diagnose.sources import has_split

_TRAINER_MODES = tuple(SPLITS_OF)
_TRAINER_COUNTS = ("max_epochs", "max_steps", "num_nodes", "accumulate_grad_batches", "log_every_n_steps")


def _write_indexes(datamodule: LightningDataModule) -> int:
    datasets = {id(source): source for name in STAGES for source in sources_of(getattr(datamodule, name, None))}
    hooks = [hook for dataset in datasets.values() for hook in dataset_parts.hooks(dataset, "write_indexes")]
    written = [path for hook in hooks for path in hook()]
    if not written:
        raise ValueError("mode=index is for the shards of data=tar and data=tfrecord; this data needs no index")
    print(*(f"Wrote {path}" for path in dict.fromkeys(written)), sep="\n")
    return 0


def _diagnose(config: DictConfig, datamodule: LightningDataModule) -> int:
    if config.mode == "profile":
        print(diagnose.profile(datamodule, **instantiate(config.profile, _convert_="all")))
    elif config.mode == "preview":
        print(f"Wrote {diagnose.preview(datamodule, **instantiate(config.preview, _convert_='all'))}")
    else:
        wanted = SPLITS_OF.get(OmegaConf.select(config, "check.mode"), STAGES)
        datamodule.prepare_data()
        splits = [split for split in wanted if has_split(datamodule, split)]
        if not splits:
            raise ValueError(f"there is no {' or '.join(wanted)} data to check")
        bad = diagnose.check(datamodule, splits=splits)
        print(*bad, f"Bad samples: {len(bad)}", sep="\n")
        return int(bool(bad))
    return 0


def _check(config: DictConfig) -> None:
    """Catch the mistakes that Lightning and torch would report without naming the key."""
    mode = config.mode
    refuse_unread(config, HydraConfig.get().overrides.task)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    checked = OmegaConf.select(config, "check.mode")
    if checked not in (None, *_TRAINER_MODES):
        raise ValueError(f"check.mode must be one of {', '.join(_TRAINER_MODES)}, not {checked!r}")
    if mode in ("validate", "test", "predict") and config.ckpt_path is None:
        raise ValueError(f"mode={mode} needs a checkpoint; add ckpt_path=best, ckpt_path=last or ckpt_path=FILE")
    for key in ("seed", *(f"trainer.{name}" for name in _TRAINER_COUNTS)):
        if (value := OmegaConf.select(config, key)) is not None:
            check_int(key, value, -1)


def _keep_best(config: DictConfig, trainer: Any, model: object, resumed_from: str | None) -> None:
    """By default not if the user's own checkpoint callback follows a score, or saves only weights."""
    monitor = OmegaConf.select(config, "best.monitor")
    user_chooses_checkpoints = any(
        getattr(callback, option, None)
        for callback in trainer.checkpoint_callbacks
        for option in ("monitor", "save_weights_only")
    )
    if not trainer.checkpoint_callbacks or (user_chooses_checkpoints and monitor is None):
        return
    usual = ("val_top1", "max") if isinstance(model, Classifier) else ("val_loss", "min")
    mode = OmegaConf.select(config, "best.mode")
    if monitor is not None and mode is None:
        raise ValueError(f"best.monitor={monitor} needs best.mode=min or best.mode=max")
    trainer.callbacks.append(KeepBest(monitor or usual[0], mode or usual[1], monitor is not None, resumed_from))


def _report_fit(trainer: Any, builder: Builder, model: Any) -> None:
    print(*(f"{name}: {float(value):.4f}" for name, value in trainer.callback_metrics.items()), sep="\n")
    last = getattr(trainer.checkpoint_callback, "best_model_path", None)
    if not last:
        return
    print(f"Checkpoint: {shlex.quote(last)}")
    best = None
    with suppress(ValueError):  # A user's model has put more than data in its checkpoints.
        best = best_beside(last)
    if best not in (None, last):
        print(f"Best checkpoint: {shlex.quote(best)}")
    builder.export(model, best or last, _output_folder())


def _output_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def _run_trainer(config: DictConfig, builder: Builder, trainer: Any, path: str | None, file: str | None) -> int:
    """``file`` is the local copy of the checkpoint at ``path``."""
    mode = config.mode
    datamodule = builder.datamodule()
    classes = builder.classes(datamodule)
    model = builder.model(classes)
    if trainer.is_global_zero:
        say_what_was_found(datamodule, mode, classes, builder.name_of_samples)
    trainer.callbacks.append(SaveOnStop())
    predictions = PredictionSaver(config.predictions_path)
    if mode == "fit":
        if not isinstance(datamodule, PrefetchDataModule):  # Ours holds signals and resumes by itself.
            trainer.callbacks.insert(0, PrefetchCallback(resume=True, report=False, log=False))
        _keep_best(config, trainer, model, path)
        settings = builder.settings(datamodule, classes)
        trainer.strategy.checkpoint_io = SettingsIO(trainer.strategy.checkpoint_io, settings)
    elif mode == "predict":
        trainer.callbacks.append(predictions)
    elif isinstance(model, Classifier):
        trainer.callbacks.append(ClassReport(_output_folder()))
    with exiting_on_signals(trainer):
        getattr(trainer, mode)(model, datamodule=datamodule, ckpt_path=file)
    if mode == "fit" and trainer.is_global_zero:
        _report_fit(trainer, builder, model)
    elif mode == "predict" and trainer.is_global_zero:
        predictions.raise_for_failures()
    return 0


def run(config: DictConfig, swept: set[str]) -> int:
    """Run the config's mode, and return the exit status. ``swept`` are the keys that the command line varies."""
    _check(config)
    mode = config.mode
    hydra = HydraConfig.get()
    swept = swept | set(map(key_of, hydra.sweeper.get("params") or ()))
    given = Given(config, hydra.overrides.task, swept)
    path = None if config.ckpt_path is None else str(config.ckpt_path)
    if config.seed is not None:
        seed_everything(config.seed, workers=True, verbose=False)
    if path is not None or was_requeued():
        get_object(config.model._target_)  # Its module may declare classes as safe to load.
    trainer = None
    if mode in _TRAINER_MODES or path in ("last", "best"):
        trainer = instantiate(config.trainer, _convert_="all")
        refuse_multirun_with_subprocesses(trainer)
        path = find_checkpoint(trainer, given, mode, path)
    with ExitStack() as stack:
        stack.enter_context(logging_progress(trainer, wants_bar="trainer.enable_progress_bar" in given.typed))
        file = None
        saved = None
        if path is not None:
            file = stack.enter_context(checkpoints.local_copy(path))
            saved = checkpoints.settings_in(file, path, to_resume=mode == "fit")
        builder = Builder(config, given, saved)
        if trainer is None or trainer.is_global_zero:
            builder.explain()
        if mode in _TRAINER_MODES:
            return _run_trainer(config, builder, trainer, path, file)
        datamodule = builder.datamodule()
        return _write_indexes(datamodule) if mode == "index" else _diagnose(config, datamodule)
