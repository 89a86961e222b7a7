"""Build the data, model and trainer that a config names, and run its mode."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import BasePredictionWriter
from omegaconf import DictConfig, OmegaConf

from lit_prefetch import diagnose
from lit_prefetch._core.errors import check_int
from lit_prefetch._lightning.datamodule import refuse_multirun_with_subprocesses
from lit_prefetch._storage import files
from lit_prefetch._workers import inspection

MODES = ("fit", "validate", "test", "predict", "profile", "check", "preview")
_DEMO_MODEL = "lit_prefetch.app.model.ConvNet"
_TRAINER_COUNTS = ("max_epochs", "max_steps", "num_nodes", "accumulate_grad_batches", "log_every_n_steps")
_DEMO_KEYS = ("num_classes", "width", "lr")


class PredictionSaver(BasePredictionWriter):
    """Writes each rank's predictions, with the index of each sample, from the process that made them."""

    def __init__(self, path: str) -> None:
        super().__init__("epoch")
        self._path = Path(path).absolute()

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: object, predictions: object, batch_indices: Sequence[Any]
    ) -> None:
        path = files.for_rank(self._path, trainer.global_rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"predictions": predictions, "indices": batch_indices[0] if batch_indices else []}, path)
        print(f"Wrote {path}")


def _model(config: DictConfig, datamodule: LightningDataModule) -> Any:
    options: Any = OmegaConf.to_container(config, resolve=True)
    if options["_target_"] != _DEMO_MODEL:
        # The demo's settings are not a user's module's, unless the command line sets them.
        overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
        named = {override.lstrip("+").partition("=")[0] for override in overrides}
        from_demo_file = "model._target_" in named
        options = {
            k: v for k, v in options.items() if not (from_demo_file and k in _DEMO_KEYS) or f"model.{k}" in named
        }
    elif options["num_classes"] is None:
        parts = inspection.parts(getattr(datamodule, "train", None))
        options["num_classes"] = next((max(2, len(part.classes)) for part in parts if hasattr(part, "classes")), 1000)
    return instantiate(options, _convert_="all")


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
    mode, checkpoint = config.mode, config.ckpt_path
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
    """The exit status."""
    _check(config)
    mode, checkpoint = config.mode, config.ckpt_path
    if config.seed is not None:
        seed_everything(config.seed, workers=True, verbose=False)
    datamodule = instantiate(config.data)
    if mode in ("profile", "check", "preview"):
        return _diagnose(config, datamodule)
    model, trainer = _model(config.model, datamodule), instantiate(config.trainer, _convert_="all")
    refuse_multirun_with_subprocesses(trainer)
    if mode == "predict":
        trainer.callbacks.append(PredictionSaver(config.predictions_path))
    getattr(trainer, mode)(model, datamodule=datamodule, ckpt_path=checkpoint)
    if mode == "fit" and trainer.is_global_zero:
        print(*(f"{name}: {float(value):.4f}" for name, value in trainer.callback_metrics.items()), sep="\n")
        if saved := getattr(trainer.checkpoint_callback, "best_model_path", None):
            print(f"Checkpoint: {saved}")
    return 0
