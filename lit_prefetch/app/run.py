"""Build the data, model and trainer that a config names, and run its mode."""

import pickle
import shlex
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule, seed_everything
from omegaconf import DictConfig, OmegaConf

from lit_prefetch import diagnose
from lit_prefetch._core import dataset_parts
from lit_prefetch._core.errors import check_int
from lit_prefetch._lightning.datamodule import refuse_multirun_with_subprocesses
from lit_prefetch.app.overrides import MODES, refuse_unread
from lit_prefetch.app.predictions import PredictionSaver
from lit_prefetch.datasets import IndexFile, TarImages
from lit_prefetch.datasets._attributes import current_records

_DEMO_MODEL = "lit_prefetch.app.model.ConvNet"
_TRAINER_COUNTS = ("max_epochs", "max_steps", "num_nodes", "accumulate_grad_batches", "log_every_n_steps")
_DEMO_KEYS = ("num_classes", "width", "lr")


def _class_names(train: object) -> list[str]:
    """Return the names of the classes, or an empty list if the labels are plain numbers."""
    parts = [
        part
        for split in (train.values() if isinstance(train, dict) else [train])
        for part in dataset_parts.parts(split)
    ]
    if stated := next((part.classes for part in parts if hasattr(part, "classes")), None):
        return list(map(str, stated))
    texts = [
        part.targets
        for part in parts
        if isinstance(part, IndexFile)
        or (isinstance(part, TarImages) and isinstance(current_records(part).label(0), str))
    ]
    names = sorted({str(name) for targets in texts if targets is not None for name in np.unique(targets)})
    return [] if all(name.strip().lstrip("-").isdigit() for name in names) else names


def _model(config: DictConfig, datamodule: LightningDataModule, checkpoint: str | None) -> Any:
    options: Any = OmegaConf.to_container(config, resolve=True)
    if options["_target_"] != _DEMO_MODEL:
        # The demo's settings are not a user's module's, unless the command line sets them.
        overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
        named = {override.lstrip("+").partition("=")[0] for override in overrides}
        from_demo_file = "model._target_" in named
        options = {
            k: v for k, v in options.items() if not (from_demo_file and k in _DEMO_KEYS) or f"model.{k}" in named
        }
        return instantiate(options, _convert_="all")
    saved = {}
    if checkpoint is not None and Path(checkpoint).is_file():  # The data to predict may have no classes.
        with suppress(pickle.UnpicklingError):
            saved = torch.load(checkpoint, "cpu", weights_only=True, mmap=True).get("hyper_parameters", {})
    names = options.pop("classes", None) or saved.get("classes") or _class_names(getattr(datamodule, "train", None))
    if options["num_classes"] is None:
        options["num_classes"] = saved.get("num_classes", max(2, len(names)) if names else 1000)
    return instantiate(options, _convert_="all", _partial_=True)(classes=list(map(str, names)))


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
    checkpoint = config.ckpt_path
    if HydraConfig.initialized():
        refuse_unread(config, HydraConfig.get().overrides.task)
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if mode in ("validate", "test", "predict") and checkpoint is None:
        raise ValueError(f"mode={mode} needs a checkpoint; add ckpt_path=FILE")
    if checkpoint is not None and Path(checkpoint).is_file() and not zipfile.is_zipfile(checkpoint):
        raise ValueError(f"{checkpoint} is not a checkpoint, or is cut short")
    for key in ("seed", *(f"trainer.{name}" for name in _TRAINER_COUNTS)):
        if (value := OmegaConf.select(config, key)) is not None:
            check_int(key, value, -1)


def run(config: DictConfig) -> int:
    """Run the config's mode, and return the exit status."""
    _check(config)
    mode = config.mode
    checkpoint = config.ckpt_path
    if config.seed is not None:
        seed_everything(config.seed, workers=True, verbose=False)
    datamodule = instantiate(config.data)
    if mode == "index":
        return _write_indexes(datamodule)
    if mode in ("profile", "check", "preview"):
        return _diagnose(config, datamodule)
    model = _model(config.model, datamodule, checkpoint)
    trainer = instantiate(config.trainer, _convert_="all")
    refuse_multirun_with_subprocesses(trainer)
    if mode == "predict":
        trainer.callbacks.append(PredictionSaver(config.predictions_path))
    getattr(trainer, mode)(model, datamodule=datamodule, ckpt_path=checkpoint)
    if mode == "fit" and trainer.is_global_zero:
        print(*(f"{name}: {float(value):.4f}" for name, value in trainer.callback_metrics.items()), sep="\n")
        if saved := getattr(trainer.checkpoint_callback, "best_model_path", None):
            print(f"Checkpoint: {shlex.quote(saved)}")
    return 0
