"""Find a loader that shares changing state with the module, and so must not run beside the step."""

import inspect
from collections.abc import Iterable

import torch

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._adapters.hugging_face import is_tokenizer
from lit_prefetch._core.reach import reachable


def _is_opaque(value: object) -> bool:
    """Whether the search stops here. A trainer leads to everything."""
    return is_tokenizer(value) or lightning_internals.is_trainer(value)


def _own_methods(module: torch.nn.Module) -> list[object]:
    classes = [kind for kind in type(module).__mro__ if not lightning_internals.is_framework_class(kind)]
    return [member for kind in classes for member in vars(kind).values() if inspect.isfunction(member)]


def shared_with(module: torch.nn.Module, loader_code: Iterable[object]) -> str | None:
    """Name what the loader holds of the module's: itself, a part with weights, or a tokenizer."""
    with_weights = {id(part) for part in module.modules() if next(part.parameters(), None) is not None}
    tokenizers = set[int]()
    for value in reachable(loader_code, _is_opaque):
        if value is module:
            return "the module"
        if id(value) in with_weights:
            return f"the module's {type(value).__name__}"
        if is_tokenizer(value):
            tokenizers.add(id(value))
    if not tokenizers:
        return None
    held = reachable([*vars(module).values(), *_own_methods(module)], _is_opaque)
    return "the module's tokenizer" if any(id(value) in tokenizers for value in held) else None
