"""The command's progress. A terminal gets bars, and a log file or any other output gets lines."""

import logging
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lit_prefetch._lightning.splits import SPLITS_OF, sources_of
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.progress import ProgressLines, progress_log

_USES = {"train": "to train on", "val": "to validate on", "test": "to test on", "predict": "to label"}


def _log_file() -> str | None:
    handlers = logging.getLogger().handlers
    return next((handler.baseFilename for handler in handlers if isinstance(handler, logging.FileHandler)), None)


def _add_handlers(log_file: str | None, prints: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)] if prints else []
    if log_file is not None:
        handlers.append(logging.FileHandler(log_file, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        progress_log.addHandler(handler)
    progress_log.setLevel(logging.INFO)
    progress_log.propagate = False


@contextmanager
def logging_progress(trainer: Any, wants_bar: bool) -> Iterator[None]:
    """``wants_bar`` keeps the trainer's bar outside a terminal, where some bars show nothing until they end."""
    is_terminal = sys.stdout.isatty()
    prints = not is_terminal
    if trainer is not None:
        if not is_terminal and not wants_bar:
            trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, ProgressBar)]
        prints = trainer.progress_bar_callback is None or not is_terminal
        trainer.callbacks.append(LogProgress(_log_file(), prints))
    _add_handlers(_log_file(), prints)
    try:
        yield
    finally:
        while progress_log.handlers:
            progress_log.handlers.pop().close()
        progress_log.setLevel(logging.NOTSET)
        progress_log.propagate = True


class LogProgress(Callback):
    """Writes a line for each epoch of a fit, and others inside a long epoch of any mode."""

    def __init__(self, log_file: str | None, prints: bool) -> None:
        self._log_file = log_file
        self._prints = prints
        self._lines = ProgressLines()
        self._epoch_began = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
        if not progress_log.handlers:  # A spawned rank starts with no logging.
            _add_handlers(self._log_file, self._prints)

    def on_train_epoch_start(self, *_: object) -> None:
        self._epoch_began = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: object) -> None:
        metrics = trainer.callback_metrics  # A collective.
        if trainer.is_global_zero:
            seconds = time.monotonic() - self._epoch_began
            values = "".join(f", {name} {float(value):.4f}" for name, value in metrics.items())
            progress_log.info(
                "Epoch %d: step %d, %.0f s%s", trainer.current_epoch, trainer.global_step, seconds, values
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: object, batch: object, batch_idx: int) -> None:
        if trainer.is_global_zero:
            self._lines.update(f"Epoch {trainer.current_epoch}, batches", batch_idx, trainer.num_training_batches)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: object, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        if trainer.predicting:
            title, totals = "Predicting", trainer.num_predict_batches
        elif trainer.testing:
            title, totals = "Testing", trainer.num_test_batches
        else:
            title, totals = "Validating", trainer.num_val_batches
        self._lines.update(f"{title}, batches", batch_idx, totals[dataloader_idx])

    on_test_batch_start = on_validation_batch_start
    on_predict_batch_start = on_validation_batch_start


def _count(split: object) -> int | None:
    datasets = sources_of(split)
    sized = [dataset for dataset in map(_dataset_of, datasets) if isinstance(dataset, Sized)]
    return sum(map(len, sized)) if len(sized) == len(datasets) else None


def _dataset_of(source: object) -> object:
    is_loader = hasattr(source, "batch_size") and hasattr(source, "dataset")
    return getattr(source, "dataset") if is_loader else source  # noqa: B009


def say_what_was_found(datamodule: LightningDataModule, mode: str, classes: list[str], noun: str) -> None:
    """``noun`` is the plural for the samples. A split without a length is left out."""
    counts = {_USES[name]: _count(getattr(datamodule, name, None)) for name in SPLITS_OF[mode]}
    parts = [f"{count:,} {noun} {use}" for use, count in counts.items() if count is not None]
    if parts:
        in_classes = f", in {len(classes):,} classes" if classes and mode == "fit" else ""
        log.info("Found %s%s.", " and ".join(parts), in_classes)
