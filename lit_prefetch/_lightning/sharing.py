"""Find a loader that shares changing state with the module, and so must not run beside the step."""

import inspect

import torch

from lit_prefetch._core.reach import reachable


def _is_tokenizer(value: object) -> bool:
    return any(word in kind.__name__.lower() for kind in type(value).__mro__ for word in ("tokenizer", "processor"))


def _closed(value: object) -> bool:
    return _is_tokenizer(value) or any(kind.__name__ == "Trainer" for kind in type(value).__mro__)


def shared_with(module: torch.nn.Module, loader_code: list[object]) -> str | None:
    """What the loader holds of the module's: itself, a part with weights, or a tokenizer, which has settings."""
    weighted = {id(part) for part in module.modules() if part is module or next(part.parameters(), None) is not None}
    tokenizers = set[int]()
    for value in reachable(loader_code, _closed):
        if id(value) in weighted:
            return "the module" if value is module else f"the module's {type(value).__name__}"
        tokenizers.update([id(value)] * _is_tokenizer(value))
    own_classes = (
        kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch", "lightning", "pytorch_l"))
    )
    methods = [member for kind in own_classes for member in vars(kind).values() if inspect.isfunction(member)]
    held = reachable([*vars(module).values(), *methods], _closed) if tokenizers else ()
    return "the module's tokenizer" if any(id(value) in tokenizers for value in held) else None
