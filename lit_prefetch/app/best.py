"""Keep the checkpoint with the best validation score beside the last one, also across resumes."""

import math
import re
import shutil
from collections.abc import Callable, Mapping
from typing import Any

import fsspec
from fsspec.core import url_to_fs
from lightning.pytorch import Callback, Trainer

from lit_prefetch._utils import files
from lit_prefetch.app import checkpoints

_NAME = re.compile(r"best-epoch=\d+-step=\d+(-v\d+)?\.ckpt$")


def is_named_best(path: str) -> bool:
    return _NAME.search(path) is not None


def _is_file(path: str) -> bool:
    store, name = url_to_fs(path)
    return bool(store.isfile(name))


def _exists(path: str) -> bool:
    store, name = url_to_fs(path)
    return bool(store.exists(name))


def _base_name(path: str) -> str:
    """The path may be of another operating system."""
    return re.split(r"[/\\]", path)[-1]


def _find(stored: str, checkpoint: str, exists: Callable[[str], bool]) -> str | None:
    """Find a file whose path ``checkpoint`` has stored. Their folder may have been moved since."""
    moved = files.beside(checkpoint, _base_name(stored))
    if exists(moved):
        return moved
    return stored if exists(stored) else None


def best_beside(path: str) -> str | None:
    """Return the best checkpoint of the fit that wrote this one: ours, or else that of a user's ``ModelCheckpoint``."""
    with checkpoints.local_copy(path) as file:
        states = checkpoints.load(file, path).get("callbacks", {})
    for state in (states.get(KeepBest.__name__), *states.values()):
        if isinstance(state, Mapping) and state.get("monitor") and state.get("best_model_path"):
            return _find(state["best_model_path"], path, _exists)
    return None


class KeepBest(Callback):
    """``ModelCheckpoint`` forgets its best score when a run resumes in another folder, as the command's runs do.

    Args:
        is_required: Whether it is an error if a validation does not log ``monitor``.
        resumed_from: The checkpoint that the fit goes on from.
    """

    def __init__(self, monitor: str, mode: str, is_required: bool, resumed_from: str | None) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"best.mode must be min or max, not {mode!r}")
        self._monitor = monitor
        self._mode = mode
        self._is_required = is_required
        self._resumed_from = resumed_from
        self._score: float | None = None
        self._path = ""

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor, "mode": self._mode, "score": self._score, "best_model_path": self._path}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (state_dict["monitor"], state_dict["mode"]) == (self._monitor, self._mode):
            self._score = state_dict["score"]
            self._path = state_dict["best_model_path"]

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        """Copy the earlier runs' best checkpoint here. This run never removes a file of theirs."""
        earlier = self._path
        if not earlier or self._resumed_from is None:
            return
        source = _find(earlier, self._resumed_from, _is_file)
        self._path = files.join(_folder(trainer), _base_name(earlier))
        if trainer.is_global_zero and source is not None and not _exists(self._path):
            with fsspec.open(source, "rb") as old, fsspec.open(self._path, "wb") as new:
                shutil.copyfileobj(old, new)

    def on_validation_end(self, trainer: Trainer, pl_module: object) -> None:
        if trainer.sanity_checking or getattr(trainer, "fast_dev_run", False):
            return
        value = trainer.callback_metrics.get(self._monitor)
        if value is None:
            if self._is_required:
                logged = ", ".join(trainer.callback_metrics) or "nothing"
                raise ValueError(f"best.monitor={self._monitor} is not logged; the model logs {logged}")
            return
        score = trainer.strategy.broadcast(float(value))
        if not self._is_better(score):
            return
        replaced = self._path
        self._score = score
        self._path = trainer.strategy.broadcast(_new_path(trainer))
        trainer.save_checkpoint(self._path, weights_only=False)
        if replaced:
            trainer.strategy.remove_checkpoint(replaced)

    def _is_better(self, score: float) -> bool:
        if math.isnan(score):
            return False
        if self._score is None:
            return True
        return score > self._score if self._mode == "max" else score < self._score


def _folder(trainer: Trainer) -> str:
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir)


def _new_path(trainer: Trainer) -> str:
    """Jobs may share a folder, so it is the name of no file there."""
    stem = files.join(_folder(trainer), f"best-epoch={trainer.current_epoch}-step={trainer.global_step}")
    path = f"{stem}.ckpt"
    version = 0
    while _exists(path):
        version += 1
        path = f"{stem}-v{version}.ckpt"
    return path
