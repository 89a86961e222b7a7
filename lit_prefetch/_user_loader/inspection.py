"""What can be told of a user's loader without iterating it."""

import inspect
import math
from typing import Any

from torch.utils import data

from lit_prefetch._adapters import accelerate, dali_internals, libraries, torch_internals
from lit_prefetch._prefetch.source import is_stateful
from lit_prefetch._user_loader.fusing import data_loaders

# These use the process's generators for their first batch alone, and run no user's code.
_TORCHS_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
# A rank's last two, as Accelerate looks at the other ranks' batches before it gives one.
_BATCHES_THAT_MAY_RUN_OUT = 2


def iter_only_returns_self(loader: object) -> bool:
    """A second pass over such a loader goes on from the first. An ``__iter__`` that names nothing cannot rewind."""
    if not hasattr(loader, "__next__"):
        return False
    method = getattr(type(loader), "__iter__", None)
    return not inspect.isfunction(method) or not method.__code__.co_names


def reads_ahead(loader: object) -> bool:
    return dali_internals.is_iterator(loader) or getattr(type(loader), "reads_ahead", False) is True


def _is_plain(loader: object) -> bool:
    is_data_loader = torch_internals.iterates_as_data_loader(loader) or libraries.is_torchdatas_loader(loader)
    return is_data_loader or type(loader) in (list, tuple, range)


def inline_reason(loader: object) -> str | None:
    if libraries.is_xla_loader(loader):
        return "each of its batches ends the XLA device's step"
    if accelerate.is_in_pass() and not _is_plain(loader):
        return "it may read a loader of Accelerate's, whose flags for the last batch must not run ahead"
    return "it reads ahead by itself" if reads_ahead(loader) else None


def has_one_iterator(loader: object) -> bool:
    if hasattr(loader, "__next__") or is_stateful(loader):
        return True
    # A wrapper, such as timm's, may not pass on the attributes of the DataLoader inside it.
    return any(getattr(inner, "persistent_workers", False) for inner in (loader, *data_loaders(loader)))


def outer_code(loader: object) -> tuple[object, ...]:
    """Return the loader if it has code of its own, as a wrapper or a subclass does."""
    if type(loader) in (list, tuple, range) or torch_internals.iterates_as_data_loader(loader):
        return ()
    # A search does not enter a DataLoader, so it is given a subclass's method.
    return (type(loader).__iter__,) if isinstance(loader, data.DataLoader) else (loader,)


def _sampler_of(loader: data.DataLoader[Any]) -> object:
    sampler = accelerate.batch_sampler_inside(torch_internals.index_sampler(loader))
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler


def _is_torchs(sampler: object) -> bool:
    return type(sampler) in _TORCHS_SAMPLERS or accelerate.is_seedable_sampler(sampler)


def own_samplers(loader: data.DataLoader[Any]) -> tuple[object, ...]:
    """Return the loader's samplers, unless they are torch's own."""
    sampler = _sampler_of(loader)
    return () if isinstance(loader.dataset, data.IterableDataset) or _is_torchs(sampler) else (sampler,)


def batches_before_next_draw(loader: data.DataLoader[Any]) -> float:
    """Return how many batches of a pass leave a ``generator=`` as the first has left it.

    ``RandomSampler`` draws from it again as it runs out. A loop that ends early would not have got that far.
    """
    sampler = _sampler_of(loader)
    if not _is_torchs(sampler) or not isinstance(sampler, data.RandomSampler) or sampler.generator is None:
        return math.inf
    if sampler.replacement or len(sampler) > len(sampler.data_source):
        return 0
    sent_to_workers = loader.num_workers * (loader.prefetch_factor or 0)
    return len(loader) - sent_to_workers - _BATCHES_THAT_MAY_RUN_OUT


def loading_code(loader: data.DataLoader[Any]) -> tuple[object, ...]:
    """Return the objects whose code loads the loader's samples in this process."""
    only_stacks = type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate
    return () if loader.num_workers or only_stacks else (loader.dataset, loader.collate_fn)
