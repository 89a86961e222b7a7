"""Find code that shares changing state with the step, and so must not run ahead of it."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.code_use import Use, names_global_generators, use_of, use_of_loader
from lit_prefetch._utils.object_graph import is_a, own_attributes, reachable

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

_STEPS = {
    "train": "training_step on_train_batch_start on_train_batch_end on_before_backward backward on_after_backward "
    "on_before_optimizer_step optimizer_step on_before_zero_grad",
    "val": "validation_step on_validation_batch_start on_validation_batch_end",
    "test": "test_step on_test_batch_start on_test_batch_end",
    "predict": "predict_step on_predict_batch_start on_predict_batch_end",
}
_IN_EVERY_STAGE = "forward __call__ on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer"
_LOADER_ATTRIBUTES = {
    "train": "train_dataloader",
    "val": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
# Sharing one of these changes no batch.
_CODE = (FunctionType, MethodType, BuiltinMethodType, functools.partial, ModuleType, type)
_HARMLESS = (*_CODE, tuple, frozenset, logging.Logger)
# A dataset's own `dataset` attribute may lead in a circle.
_MAX_LEVELS = 8
_MADE_FOR_SHARING = ("threading", "_thread", "queue", "_queue", "multiprocessing")


def _may_change(value: object) -> bool:
    return not is_a(value, _HARMLESS) and type(value).__module__.partition(".")[0] not in _MADE_FOR_SHARING


class Step:
    """The user's code that runs between two batches of a loader: the module's and the callbacks' hooks."""

    def __init__(self, trainer: Trainer, stage: str, loader: object) -> None:
        self._trainer = trainer
        self._stage = stage
        self._loader = loader
        self._home = type(trainer.lightning_module).__module__.partition(".")[0]

    @functools.cached_property
    def _use(self) -> Use:
        trainer = self._trainer
        # It stands for the trainer, which would lead to everything.
        attributes = SimpleNamespace(datamodule=trainer.datamodule, **{_LOADER_ATTRIBUTES[self._stage]: self._loader})
        roots = [trainer.lightning_module, *trainer.callbacks, trainer.datamodule, attributes]
        hooks = f"{_STEPS[self._stage]} {_IN_EVERY_STAGE}".split()
        return use_of(roots, hooks, lightning_internals.is_trainer, home=self._home)

    def may_draw(self) -> bool:
        return names_global_generators(self._use)

    def shared_with(self, code: Iterable[object]) -> str | None:
        """Name what this code uses that the step may change."""
        roots = [part for part in code if part is not None]
        if not roots:
            return None
        module = self._trainer.lightning_module
        with_weights = {id(part) for part in module.modules() if next(part.parameters(), None) is not None}
        for value in reachable(roots, lightning_internals.is_trainer):
            if value is module:
                return "the module"
            if id(value) in with_weights:
                return f"the module's {type(value).__name__}"
        use = use_of_loader(roots, self._home)
        step = self._use
        for key, value in use.objects.items():
            if key in step.objects and _may_change(value):
                return f"an object of the class {type(value).__name__}"
        variables = step.assigned & use.variables
        variables |= step.assigned_attributes & use.names
        return f"the variable {min(variables)}" if variables else None


def _datasets(loader: object) -> Iterator[object]:
    owner = loader
    for level in range(_MAX_LEVELS):
        owner = own_attributes(owner).get("dataset") if level else getattr(owner, "dataset", None)
        if owner is None:
            return
        yield from dataset_parts.parts(owner)


class DatasetLocks:
    """Loaders without workers that share a dataset take turns at it, as they would on one thread."""

    def __init__(self) -> None:
        # By the id of a dataset.
        self._locks: dict[int, threading.RLock] = {}

    def for_loader(self, loader: object) -> AbstractContextManager[Any]:
        """Return the lock to hold while a batch of this loader is read."""
        ids = [] if getattr(loader, "num_workers", 0) else [id(dataset) for dataset in _datasets(loader)]
        if not ids:
            return nullcontext()
        existing = [self._locks[key] for key in ids if key in self._locks]
        lock = existing[0] if existing else threading.RLock()
        self._locks.update(dict.fromkeys(ids, lock))
        return lock
