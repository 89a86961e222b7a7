"""What a trainer tells each loader."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._sources.base import Binding

if TYPE_CHECKING:
    from lit_prefetch._adapters.lightning_internals import Trainer
    from lit_prefetch.images.cache import ImageCache


def binding_of(
    trainer: Trainer, *, seed: int | None = None, fuse: bool | None = None, cache: ImageCache | None = None
) -> Binding:
    return Binding(
        ranks=lightning_internals.data_ranks(trainer),
        seed=seed,
        device=trainer.strategy.root_device,
        local_ranks=trainer.num_devices,
        fuse=fuse,
        cache=cache,
    )
