"""Find the loaders of any DataModule, and make ``Loader``s like them."""

import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, default_collate, default_convert

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._loader.loader import Loader
from lit_prefetch._user_loader.fusing import data_loaders

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule

_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}


def _flatten(loaders: object) -> Iterator[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        for loader in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flatten(loader)
    else:
        yield from getattr(loaders, "flattened", [loaders])


def has_split(datamodule: "LightningDataModule", split: str) -> bool:
    hook = getattr(type(datamodule), f"{split}_dataloader")
    if hook.__module__.startswith("lit_prefetch."):
        datamodule.setup(_STAGES[split])
        return getattr(datamodule, split) is not None
    return not lightning_internals.is_placeholder_hook(hook)


def is_datamodule(value: object) -> bool:
    return hasattr(value, "prepare_data")


def first_loader(given: Any, split: str) -> Any:
    """The first loader of a DataModule's ``split``; or else ``given`` itself, or the ``DataLoader`` that it wraps."""
    loader = loaders_of(given, split)[0] if is_datamodule(given) else given
    if isinstance(loader, Loader | DataLoader):
        return loader
    inner = data_loaders(loader)
    if not inner:
        raise TypeError(f"this needs a DataModule, a DataLoader or a Loader, not {type(loader).__name__}")
    return inner[0]


def loaders_of(datamodule: "LightningDataModule", split: str) -> list[Any]:
    if not is_datamodule(datamodule):
        raise TypeError(f"this needs a LightningDataModule, not {type(datamodule).__name__}")
    if split not in _STAGES:
        raise ValueError(f"split must be one of {', '.join(_STAGES)}, not {split!r}")
    datamodule.prepare_data()
    datamodule.setup(_STAGES[split])
    return list(_flatten(getattr(datamodule, f"{split}_dataloader")()))


def with_workers(loader: object, count: int | str, kind: str) -> Loader:
    """A ``Loader`` with the same batches as ``loader``, and other workers."""
    if isinstance(loader, Loader):
        clone = copy.copy(loader)
        clone.num_workers = count
        clone.worker_type = kind
        return clone
    if not isinstance(loader, DataLoader):
        raise TypeError(f"this needs a Loader or a DataLoader, not {type(loader).__name__}")
    own_batches = loader.batch_size is None and loader.batch_sampler is not None
    plain = isinstance(loader.sampler, RandomSampler | SequentialSampler) or not hasattr(loader.dataset, "__len__")
    stream = hasattr(loader.dataset, "__iter__") and not hasattr(loader.sampler, "__len__")
    return Loader(
        loader.dataset,
        1 if own_batches else loader.batch_size,
        shuffle=not own_batches and isinstance(loader.sampler, RandomSampler),
        sampler=None if own_batches or plain or stream else loader.sampler,
        batch_sampler=loader.batch_sampler if own_batches else None,
        num_workers=count,
        collate_fn=None if loader.collate_fn in (default_collate, default_convert) else loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        worker_type=kind,
    )
