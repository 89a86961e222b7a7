"""What the code of a loader does in this process, as far as that shows before it runs."""

from collections.abc import Iterable
from typing import Any

from torch.utils import data

from lit_prefetch._adapters import lightning_internals, torch_internals
from lit_prefetch._prefetch.code_use import Use, use_of
from lit_prefetch._rng.generators import is_generator
from lit_prefetch._utils.object_graph import is_a, is_proxy

_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
# These use the process's generators for their first batch alone, and run no user's code.
_TORCHS_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def use_of_loader(code: Iterable[object], home: str = "") -> Use:
    """A ``DataLoader`` is not entered, as its dataset may run in other processes."""

    def closed(value: object) -> bool:
        return is_a(value, data.DataLoader) or lightning_internals.is_trainer(value)

    return use_of(code, _METHODS, closed, enters_libraries=True, home=home)


def names_global_generators(use: Use) -> bool:
    """Those of numpy and ``random``, that is. A draw from torch's can be caught as it happens."""
    return bool(use.modules & {"random", "numpy.random"})


def may_draw(code: Iterable[object]) -> bool:
    """Whether the code holds a generator or names a global one, however rarely it draws."""
    use = use_of_loader(code)
    if names_global_generators(use):
        return True
    return any(not is_proxy(value) and is_generator(value) for value in use.objects.values())


def own_samplers(loader: data.DataLoader[Any]) -> tuple[object, ...]:
    """Return the loader's samplers, unless they are torch's own."""
    sampler = torch_internals.index_sampler(loader)
    inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
    is_torchs = isinstance(loader.dataset, data.IterableDataset) or type(inner) in _TORCHS_SAMPLERS
    return () if is_torchs else (inner,)


def loading_code(loader: data.DataLoader[Any]) -> tuple[object, ...]:
    """Return the objects whose code loads the loader's samples in this process."""
    only_stacks = type(loader.dataset) is data.TensorDataset and loader.collate_fn is data.default_collate
    return () if loader.num_workers or only_stacks else (loader.dataset, loader.collate_fn)


def makes_new_batches(loader: Any) -> bool:
    """Whether a batch is sure to share no memory that the loader writes to again."""
    if type(loader) in (list, tuple, range):
        return True
    if not torch_internals.iterates_as_data_loader(loader):
        return False
    if loader.num_workers or (loader.collate_fn is data.default_collate and loader.batch_sampler is not None):
        return True
    return loader.collate_fn is data.default_convert and type(loader.dataset) in (list, tuple)
