"""Read ahead inside a loader that Accelerate has prepared.

Its flags for accumulation and metrics, its state and its collectives all follow its own ``next``. So that stays on the
loop's thread, and only the ``DataLoader`` inside is read ahead.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from lit_prefetch._adapters.libraries import has_base_from, is_instance
from lit_prefetch._adapters.patching import Patch

_LOADERS = "accelerate.data_loader"
_INNER = "base_dataloader"
_END = object()


def inner_loader(loader: Any) -> DataLoader[Any] | None:
    """Return ``None`` unless this is a prepared loader."""
    return vars(loader).get(_INNER) if has_base_from(loader, _LOADERS) else None


def device_of(prepared: Any) -> torch.device | None:
    """Return where it moves its batches, if it does."""
    is_dispatcher = is_instance(prepared, _LOADERS, "DataLoaderDispatcher")
    device: torch.device | None = prepared.state.device if is_dispatcher else vars(prepared).get("device")
    return device


def is_in_pass() -> bool:
    """Whether any prepared loader has begun a pass, and not reached its end."""
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    return state is not None and bool(state().in_dataloader)


def batch_sampler_inside(sampler: Any) -> object:
    """Look through the wrappers that only deal out or skip a batch sampler's batches."""
    kinds = [getattr(sys.modules.get(_LOADERS), name, None) for name in ("BatchSamplerShard", "SkipBatchSampler")]
    while type(sampler) in kinds:
        sampler = sampler.batch_sampler
    return sampler


def is_seedable_sampler(sampler: object) -> bool:
    """It is torch's ``RandomSampler``, seeded as each pass begins."""
    return type(sampler) is getattr(sys.modules.get(_LOADERS), "SeedableRandomSampler", None)


def is_preparing(caller: FrameType | None) -> bool:
    """Whether this is one of the ``Accelerator``'s methods that prepare a loader."""
    return _is_in(caller, "accelerate.accelerator", "prepare")


def is_skipping(caller: FrameType | None) -> bool:
    """Whether this is ``skip_first_batches``, which makes a new loader from the attributes of its argument."""
    return _is_in(caller, _LOADERS, "skip_first_batches")


def _is_in(frame: FrameType | None, module: str, part_of_name: str) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == module and part_of_name in frame.f_code.co_name


class _InnerStandIn:
    def __init__(self, inner: Any, new_pass: Callable[[], Iterator[Any]], state_dict: Callable[[], Any]) -> None:
        self._inner = inner
        self._new_pass = new_pass
        if hasattr(inner, "state_dict"):
            self.state_dict = lambda: copy.deepcopy(state_dict())  # Accelerate edits it.

    def __iter__(self) -> Iterator[Any]:
        return self._new_pass()

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def iterate(prepared: Any, new_pass: Callable[[], Iterator[Any]], state_dict: Callable[[], Any]) -> Iterator[Any]:
    """Yield the prepared loader's batches, while it takes them from ``new_pass`` in place of its inner loader."""
    patch = Patch(prepared, _INNER, _InnerStandIn(inner_loader(prepared), new_pass, state_dict))
    batches = iter(prepared)
    while True:
        with patch.applied():
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch
