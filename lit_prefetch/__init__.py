"""Keep the accelerator fed in PyTorch Lightning.

Names load on first use, because Lightning imports this package for every ``Trainer`` it builds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_prefetch._core.errors import DataError
    from lit_prefetch._core.gate import paused
    from lit_prefetch._core.sample import sample_rng
    from lit_prefetch._core.version import __version__ as __version__
    from lit_prefetch._lightning.public import PrefetchCallback, PrefetchDataModule
    from lit_prefetch._loading.background import BackgroundGenerator
    from lit_prefetch._loading.combined import CombinedSources
    from lit_prefetch._loading.loader import Loader
    from lit_prefetch._loading.prefetcher import Prefetcher
    from lit_prefetch._workers.padding import pad_collate
    from lit_prefetch.images.decode import read_image

__all__ = [
    "BackgroundGenerator",
    "CombinedSources",
    "DataError",
    "Loader",
    "PrefetchCallback",
    "PrefetchDataModule",
    "Prefetcher",
    "pad_collate",
    "paused",
    "read_image",
    "sample_rng",
]

_HOMES = {
    "__version__": "_core.version",
    "BackgroundGenerator": "_loading.background",
    "CombinedSources": "_loading.combined",
    "DataError": "_core.errors",
    "Loader": "_loading.loader",
    "PrefetchCallback": "_lightning.public",
    "PrefetchDataModule": "_lightning.public",
    "Prefetcher": "_loading.prefetcher",
    "pad_collate": "_workers.padding",
    "paused": "_core.gate",
    "read_image": "images.decode",
    "sample_rng": "_core.sample",
}
_MODULES = ("dali", "datasets", "diagnose", "images", "pytorch_lightning", "samplers", "tensors", "threads")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
