"""Lightning's own callbacks that need help to resume exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lit_prefetch._adapters.libraries import has_base_named
from lit_prefetch._adapters.lightning_internals import package

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

# `WeightAveraging` calls this before and after each validation.
SWAP = "_swap_models"
# The start of a warning from `BaseFinetuning`, when it unfreezes the same layers a second time.
ALREADY_UNFROZEN = "The provided params to be frozen already exist"


def of_class(trainer: Trainer, name: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if has_base_named(callback, name)]


class AveragedWeights:
    """During a validation, ``WeightAveraging`` saves the trained weights as the averaged ones, and the reverse."""

    def __init__(self) -> None:
        self._is_swapped = False

    def swap(self, stock: Callable[[object], None], module: object) -> None:
        stock(module)
        self._is_swapped = not self._is_swapped

    def correct(self, checkpoint: dict[str, Any]) -> None:
        if self._is_swapped and "current_model_state" in checkpoint:
            trained = checkpoint["state_dict"]
            checkpoint["state_dict"] = checkpoint["current_model_state"]
            checkpoint["current_model_state"] = trained


def finish_averaging(trainer: Trainer) -> None:
    """Give the module its averaged weights. For a resumed fit with nothing left, as that has no ``on_train_end``."""
    stochastic = of_class(trainer, "StochasticWeightAveraging")
    # With batch norm, it gave them before its last epoch.
    waiting = [one for one in stochastic if not one.pl_module_contains_batch_norm(trainer.lightning_module)]
    for callback in (*of_class(trainer, "WeightAveraging"), *waiting):
        callback.on_train_end(trainer, trainer.lightning_module)


def prepare_for_loading(trainer: Trainer) -> None:
    """``SpikeDetection`` loads its running mean into an attribute that it does not have."""
    for callback in of_class(trainer, "SpikeDetection"):
        vars(callback).setdefault("running", getattr(callback, "running_mean", None))


def finders(trainer: Trainer) -> list[tuple[Any, str]]:
    """Return the callbacks that search for a setting and then train on, each with the name of its method for that."""
    searches = {"LearningRateFinder": "lr_find", "BatchSizeFinder": "scale_batch_size"}
    found = [(finder, search) for kind, search in searches.items() for finder in of_class(trainer, kind)]
    return [(finder, search) for finder, search in found if not getattr(finder, "_early_exit", False)]


def found_settings(trainer: Trainer) -> dict[str, dict[str, float]]:
    """Return, by each finder's state key, the attributes that it sets on the module or the DataModule."""
    parsing = package(trainer, ".utilities.parsing")
    module = trainer.lightning_module
    settings = {}
    for finder, _ in finders(trainer):
        given = getattr(finder, "_batch_arg_name", None) or getattr(finder, "_attr_name", None)
        names = [given] if given else ["lr", "learning_rate"]
        present = [name for name in names if parsing.lightning_hasattr(module, name)]
        values = {name: parsing.lightning_getattr(module, name) for name in present}
        settings[finder.state_key] = {name: value for name, value in values.items() if type(value) in (int, float)}
    return settings


def restore_found_settings(trainer: Trainer, settings: dict[str, float]) -> None:
    for name, value in settings.items():
        package(trainer, ".utilities.parsing").lightning_setattr(trainer.lightning_module, name, value)


def keys_of_early_stops(trainer: Trainer) -> list[str]:
    """Return the state keys of the ``EarlyStopping`` callbacks that have asked the trainer to stop."""
    stoppers = of_class(trainer, "EarlyStopping") if trainer.should_stop else []
    return [one.state_key for one in stoppers if one.stopped_epoch or one.wait_count >= max(1, one.patience)]


def lost_by_callbacks(trainer: Trainer, epoch: int) -> list[str]:
    """Describe what Lightning's callbacks depend on from this epoch on, and no checkpoint holds."""
    module = trainer.lightning_module
    lost = []
    if of_class(trainer, "ModelPruning") and any(name.endswith("_orig") for name, _ in module.named_parameters()):
        lost.append("ModelPruning's masks, which it does not store")
    for averaging in of_class(trainer, "StochasticWeightAveraging"):
        # Its extra epoch for batch norm ends in an optimizer step, with gradients that no validation has cleared.
        is_extra_epoch = epoch == getattr(averaging, "swa_end", epoch) + 1
        has_gradients = any(parameter.grad is not None for parameter in module.parameters())
        if is_extra_epoch and has_gradients and averaging.pl_module_contains_batch_norm(module):
            lost.append("the gradients that StochasticWeightAveraging applies a second time in its last epoch")
    return lost
