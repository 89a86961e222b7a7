"""``Packer``: the part of collation that defers a batch's images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from lit_prefetch._adapters.torch_internals import collate_with, collates_as_stock, stack_for_collate
from lit_prefetch._prefetch.deferred import PLAIN_CONTAINERS
from lit_prefetch._utils.batch_reader import Row
from lit_prefetch.images._context import current
from lit_prefetch.images._deferred.file_packer import FilePacker
from lit_prefetch.images._deferred.floats import DeferredFloats, defer_floats
from lit_prefetch.images._table import FloatOrigins


def _has_plain_containers(sample: object) -> bool:
    if isinstance(sample, Mapping):
        return type(sample) in PLAIN_CONTAINERS and _has_plain_containers([*sample.values()])
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        is_named_tuple = type(sample).__bases__ == (tuple,) and "_fields" in vars(type(sample))
        return (type(sample) in (list, tuple) or is_named_tuple) and all(map(_has_plain_containers, sample))
    return True


class Packer:
    """There is one for each batch. It has ``files`` if a GPU will decode them."""

    def __init__(self, files: FilePacker | None = None) -> None:
        self.origins = FloatOrigins()
        self.files = files
        self.has_packed = False
        self._may_pack_floats = False

    def may_pack(self, samples: object) -> bool:
        if self.origins and isinstance(samples, list) and samples:
            self._may_pack_floats = _has_plain_containers(samples[0]) and collates_as_stock()
        return self._may_pack_floats or (self.files is not None and self.files.has_files)

    def pack(self, values: Sequence[object]) -> object | None:
        packed: object = None if self.files is None else self.files.pack(values)
        if packed is None and self._may_pack_floats:
            packed = self._pack_floats(values)
        self.has_packed = self.has_packed or packed is not None
        return packed

    def collate(self, samples: list[Any]) -> Any:
        """``default_collate``, with images deferred where that is possible."""
        if not self.may_pack(samples):
            return default_collate(samples)
        return collate_with(samples, {torch.Tensor: self._stack, Row: self._stack})

    def _pack_floats(self, values: Sequence[object]) -> DeferredFloats | None:
        floats = defer_floats(self.origins, values)
        if floats is not None and current.fetch is not None:
            current.fetch.stats.packed_images += len(values) - len(floats.changed_rows)
        return floats

    def _stack(self, values: Sequence[Any], **_: object) -> object:
        packed = self.pack(values)
        return stack_for_collate(values) if packed is None else packed
