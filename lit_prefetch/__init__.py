"""Keep the accelerator fed in PyTorch Lightning.

Names load on first use, because Lightning imports this package for every ``Trainer`` it builds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_prefetch._cached import cached
    from lit_prefetch._lightning.public_callback import PrefetchCallback
    from lit_prefetch._lightning.public_datamodule import PrefetchDataModule
    from lit_prefetch._loader.combined import CombinedSources
    from lit_prefetch._loader.loader import Loader
    from lit_prefetch._loader.workers.padding import pad_collate
    from lit_prefetch._prefetch.background import BackgroundGenerator
    from lit_prefetch._prefetch.fork_barrier import paused
    from lit_prefetch._prefetcher import Prefetcher
    from lit_prefetch._rng.sample import sample_rng
    from lit_prefetch._utils.errors import DataError, PrefetchWarning
    from lit_prefetch.images.decode import read_image

__version__ = "0.3.0"
__all__ = [
    "BackgroundGenerator",
    "CombinedSources",
    "DataError",
    "Loader",
    "PrefetchCallback",
    "PrefetchDataModule",
    "PrefetchWarning",
    "Prefetcher",
    "cached",
    "pad_collate",
    "paused",
    "read_image",
    "sample_rng",
]

_HOMES = {
    "BackgroundGenerator": "_prefetch.background",
    "CombinedSources": "_loader.combined",
    "DataError": "_utils.errors",
    "Loader": "_loader.loader",
    "PrefetchCallback": "_lightning.public_callback",
    "PrefetchDataModule": "_lightning.public_datamodule",
    "PrefetchWarning": "_utils.errors",
    "Prefetcher": "_prefetcher",
    "cached": "_cached",
    "pad_collate": "_loader.workers.padding",
    "paused": "_prefetch.fork_barrier",
    "read_image": "images.decode",
    "sample_rng": "_rng.sample",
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
