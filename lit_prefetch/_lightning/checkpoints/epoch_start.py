"""Run ``on_train_epoch_start`` again for an epoch that had begun, so that it sets up what no checkpoint holds."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lit_prefetch._adapters import lightning_callbacks, lightning_internals

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer

# By a parameter's or a submodule's name and the attribute's, as in "backbone.0.weight.requires_grad".
Flags = dict[str, bool]
_HOOK = "on_train_epoch_start"


def _flag_owners(module: nn.Module) -> Iterator[tuple[str, object, str]]:
    for name, parameter in module.named_parameters():
        yield f"{name}.requires_grad", parameter, "requires_grad"
    for name, part in module.named_modules():
        for attribute in ("training", "track_running_stats"):
            if attribute in vars(part):
                yield f"{name}.{attribute}", part, attribute


def read_flags(module: nn.Module) -> Flags:
    """Return what freezes and unfreezes layers. Fine-tuning changes it in one epoch for all later ones."""
    return {key: bool(getattr(owner, attribute)) for key, owner, attribute in _flag_owners(module)}


def set_flags(module: nn.Module, flags: Flags) -> None:
    for key, owner, attribute in _flag_owners(module):
        if key in flags:
            setattr(owner, attribute, flags[key])


@contextmanager
def loaded_state_kept(trainer: Trainer, weight_names: Collection[str], attributes: Collection[str]) -> Iterator[None]:
    """Undo what the hooks inside do to anything that the checkpoint holds, as they have done that once already.

    ``attributes`` are those of the module that its ``on_load_checkpoint`` has set.
    """
    module = trainer.lightning_module
    owners = [owner for owner in trainer.callbacks if lightning_internals.overrides(trainer, owner, _HOOK)]
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", lightning_callbacks.ALREADY_UNFROZEN)
        stack.callback(_saved_weights(module, weight_names))
        stack.callback(_saved_attributes(module, attributes))
        stack.callback(_saved_optimizers(trainer))
        stack.callback(_saved_schedulers(trainer))
        for owner in (*owners, trainer.datamodule):
            if owner is not None and (state := owner.state_dict()):
                stack.callback(owner.load_state_dict, copy.deepcopy(state))
        yield


def _is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


# Each of these returns the function that puts back what it has saved.


def _saved_weights(module: nn.Module, names: Collection[str]) -> Callable[[], None]:
    def weights() -> dict[str, torch.Tensor]:
        named = (*module.named_parameters(), *module.named_buffers())
        return {name: tensor for name, tensor in named if name in names and _is_plain(tensor)}

    saved = {name: _on_host(tensor) for name, tensor in weights().items()}

    def put_back() -> None:
        for name, tensor in weights().items():
            if name in saved and saved[name].shape == tensor.shape:
                tensor.detach().copy_(saved[name])

    return put_back


def _saved_attributes(module: nn.Module, names: Collection[str]) -> Callable[[], None]:
    saved = {name: value for name, value in vars(module).items() if name in names}
    # A hook may empty a container in place.
    saved |= {name: copy.copy(value) for name, value in saved.items() if isinstance(value, list | dict | set)}
    return lambda: vars(module).update(saved)


def _saved_optimizers(trainer: Trainer) -> Callable[[], None]:
    """Not by ``state_dict``, which is a collective for sharded optimizers. A hook may also make new ones."""
    saved: list[tuple[type, list[dict[str, Any]], dict[Any, Any]]] = []
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []
    for optimizer in trainer.optimizers:
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        states = {key: copy.copy(state) for key, state in optimizer.state.items()}
        saved.append((type(optimizer), copy.deepcopy(groups), states))
        values = [value for state in states.values() if isinstance(state, dict) for value in state.values()]
        copies += [(value, _on_host(value)) for value in values if _is_plain(value)]

    def put_back() -> None:
        for tensor, value in copies:
            tensor.detach().copy_(value)
        for optimizer, (kind, groups, states) in zip(trainer.optimizers, saved, strict=False):
            if type(optimizer) is kind:
                optimizer.state.update(states)
                for group, settings in zip(optimizer.param_groups, groups, strict=False):
                    group.update(settings)

    return put_back


def _saved_schedulers(trainer: Trainer) -> Callable[[], None]:
    def schedulers() -> list[Any]:
        return [config.scheduler for config in trainer.lr_scheduler_configs]

    saved = [(type(scheduler), copy.deepcopy(scheduler.state_dict())) for scheduler in schedulers()]

    def put_back() -> None:
        for scheduler, (kind, state) in zip(schedulers(), saved, strict=False):
            if type(scheduler) is kind:
                scheduler.load_state_dict(state)

    return put_back
