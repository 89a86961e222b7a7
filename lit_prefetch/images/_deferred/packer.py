"""``Packer``: the part of collation that defers a batch's images."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from lit_prefetch._adapters import libraries
from lit_prefetch._adapters.lazy_tensors import recipe_of
from lit_prefetch._adapters.torch_internals import collate_with, collates_as_stock, stack_for_collate
from lit_prefetch._prefetch.deferred import is_plain_container
from lit_prefetch._utils.batch_reader import Row
from lit_prefetch.images._context import current
from lit_prefetch.images._deferred.file_packer import FilePacker
from lit_prefetch.images._deferred.floats import DeferredFloats, defer_floats
from lit_prefetch.images._deferred.recorded_packer import RecordedPacker
from lit_prefetch.images._fusing.recording.tensors import stack
from lit_prefetch.images._table import FloatOrigins


def _has_plain_containers(sample: object) -> bool:
    if isinstance(sample, Mapping):
        return is_plain_container(sample) and _has_plain_containers([*sample.values()])
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        return is_plain_container(sample) and all(map(_has_plain_containers, sample))
    return True


@functools.cache
def _only_stacks(fast_collate: Callable[[Any], Any]) -> bool:
    """Whether timm's function gives a contiguous stack of the images, beside targets that do not depend on them."""
    images = torch.arange(24, dtype=torch.uint8, device="cpu").view(2, 2, 2, 3).permute(0, 3, 1, 2)
    stacked, targets = fast_collate([(image, 7) for image in images])
    return bool(stacked.is_contiguous() and torch.equal(stacked, images) and targets.tolist() == [7, 7])


def _fast_collate(original: Callable[[Any], Any], samples: list[Any]) -> Any:
    """timm's ``fast_collate`` copies each image into its batch, which would make the pixels."""
    if all(type(sample) is tuple and sample for sample in samples):
        images = stack([sample[0] for sample in samples], is_collation=True)
        if images is not None and images.dtype is torch.uint8 and _only_stacks(original):
            nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
            _, targets = original([(nothing, *sample[1:]) for sample in samples])
            return images, targets
    return original(samples)


class Packer:
    """There is one for each batch.

    Args:
        files: For the built-in datasets, if a GPU will decode their files.
        recorded: For a user's code, if this worker records it for a GPU.
    """

    def __init__(self, files: FilePacker | None = None, recorded: RecordedPacker | None = None) -> None:
        self.origins = FloatOrigins()
        self.files = files
        self.recorded = recorded
        self.has_packed = False
        self._may_pack_floats = False

    def in_place_of(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return what to collate with, for a ``collate_fn`` of the user's."""
        if self.recorded is not None and libraries.is_timms_fast_collate(collate_fn):
            return functools.partial(_fast_collate, collate_fn)
        return collate_fn

    def finish(self, batch: object) -> Any:
        """Return the collated batch as it is to be sent."""
        if self.recorded is not None:
            batch = self.recorded.pack(batch)
            self.has_packed = self.has_packed or self.recorded.has_packed
        return batch

    def may_pack(self, samples: object) -> bool:
        if self.origins and isinstance(samples, list) and samples:
            self._may_pack_floats = _has_plain_containers(samples[0]) and collates_as_stock()
        return self._may_pack_floats or (self.files is not None and self.files.has_files)

    def pack(self, values: Sequence[object]) -> object | None:
        packed: object = None if self.files is None else self.files.pack(values)
        if packed is None and self._may_pack_floats and not any(map(recipe_of, values)):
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
