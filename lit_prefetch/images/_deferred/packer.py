"""``Packer``: the part of collation that defers a batch's images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from lit_prefetch._adapters.torch_internals import collate_with, collates_as_stock, stack_for_collate
from lit_prefetch._core.deferred import PLAIN_CONTAINERS, Deferred
from lit_prefetch.images._context import current
from lit_prefetch.images._deferred.floats import defer_floats
from lit_prefetch.images._origins import FloatOrigins


def _has_plain_containers(sample: object) -> bool:
    if isinstance(sample, Mapping):
        return type(sample) in PLAIN_CONTAINERS and _has_plain_containers([*sample.values()])
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        is_named_tuple = type(sample).__bases__ == (tuple,) and "_fields" in vars(type(sample))
        return (type(sample) in (list, tuple) or is_named_tuple) and all(map(_has_plain_containers, sample))
    return True


class Packer:
    """There is one for each batch."""

    def __init__(self) -> None:
        self.origins = FloatOrigins()
        self.has_packed = False

    def may_pack(self, samples: object) -> bool:
        if not self.origins or not isinstance(samples, list) or not samples:
            return False
        return _has_plain_containers(samples[0]) and collates_as_stock()

    def pack(self, values: Sequence[object]) -> Deferred | None:
        floats = defer_floats(self.origins, values)
        if floats is not None:
            self.has_packed = True
            if current.fetch is not None:
                current.fetch.work.packed_images += len(values) - len(floats.changed_rows)
        return floats

    def collate(self, samples: list[Any]) -> Any:
        """``default_collate``, with images deferred where that is possible."""
        if not self.may_pack(samples):
            return default_collate(samples)
        return collate_with(samples, {torch.Tensor: lambda values, **_: self.pack(values) or stack_for_collate(values)})
