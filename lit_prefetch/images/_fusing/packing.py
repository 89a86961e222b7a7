"""Floats travel as bytes: a batch of images is sent as its pixels and a table, which is a quarter of its size."""

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from lit_prefetch._adapters.torch_internals import bytes_for_collate, collate_with, collates_as_stock, stack_for_collate
from lit_prefetch._adapters.torchvision_internals import plain_tensor
from lit_prefetch._core.nesting import map_leaves
from lit_prefetch.images._fusing.state import current
from lit_prefetch.images._kernel.choice import library
from lit_prefetch.images._kernel.native import Pixels
from lit_prefetch.images._kernel.table import Table
from lit_prefetch.images.lookup import look_up

# Smaller images cost more to check than to send.
_FEWEST_PIXELS = 64 * 64


@dataclass(frozen=True)
class PackedImages:
    """Stands for a contiguous float tensor of N x 3 x H x W. It never reaches a user's code."""

    # N x H x W x 3 bytes, and the 3 x 256 floats that they stand for.
    pixels: torch.Tensor
    table: torch.Tensor
    # The CPU's faster way to the same floats: see `Table`.
    formula: bytes | None = None
    # The positions of any images that the table does not give, and those images. Their rows of `pixels` mean nothing.
    changed_rows: torch.Tensor | None = None
    changed_images: torch.Tensor | None = None

    def expand(self) -> torch.Tensor:
        images = look_up(self.pixels, self.table, planar=True, formula=self.formula)
        if self.changed_rows is not None and self.changed_images is not None:
            images.index_copy_(0, self.changed_rows, self.changed_images)
        return images

    def pin_memory(self) -> "PackedImages":
        pinned = {name: part.pin_memory() for name, part in vars(self).items() if torch.is_tensor(part)}
        return PackedImages(formula=self.formula, **pinned)


def _is_packed(value: object) -> bool:
    return type(value) is PackedImages


def expand(batch: object) -> Any:
    """``batch`` with floats in place of each ``PackedImages``, made on whichever device its bytes are."""
    return map_leaves(lambda value: value.expand() if _is_packed(value) else value, batch, _is_packed)


class _Parts(NamedTuple):
    """``PackedImages`` before it is sent. Small parts are not tensors, as each tensor takes a file descriptor."""

    pixels: torch.Tensor
    table: Table
    changed_rows: list[int]
    changed_images: torch.Tensor | None


def _arrive(parts: _Parts, stays_packed: bool) -> PackedImages | torch.Tensor:
    rows = torch.tensor(parts.changed_rows, device="cpu") if parts.changed_rows else None
    table = torch.from_numpy(parts.table.values())
    packed = PackedImages(parts.pixels, table, parts.table.formula, rows, parts.changed_images)
    return packed if stays_packed else packed.expand()


class _InTransit:
    """What a worker process puts in a batch. Unpickling it gives the floats, or else ``PackedImages``."""

    def __init__(self, parts: _Parts, stays_packed: bool) -> None:
        self._arguments = (parts, stays_packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


class _Origin(NamedTuple):
    """How a float tensor was made. Other code may have changed it since."""

    pixels: Pixels
    table: Table
    # The three means and three standard deviations of each normalization after the table.
    normalizations: tuple[tuple[float, ...], ...] = ()

    def final_table(self) -> Table:
        return functools.reduce(Table.normalized, self.normalizations, self.table)


def is_planar(image: torch.Tensor) -> bool | None:
    """Of an ordinary CPU tensor of 3 x H x W: whether it is contiguous, or channels last. ``None`` for any other."""
    if not image.is_cpu or image.layout != torch.strided or image.is_nested or image.requires_grad or image.is_neg():
        return None
    shape = image.shape
    if len(shape) != 3 or shape[0] != 3 or min(shape) < 2:
        return None
    _, height, width = shape
    strides = image.stride()
    if strides == (height * width, width, 1):
        return True
    return False if strides == (1, 3 * width, 3) else None


def _stackable_images(values: Sequence[object]) -> list[torch.Tensor]:
    """The values as plain tensors, if torch would stack them into a contiguous batch of float images. Else none."""
    # Only in a worker does torch stack channels-last images into a contiguous batch.
    layouts = (True,) if get_worker_info() is None else (True, False)
    images: list[torch.Tensor] = []
    for value in values:
        image = plain_tensor(value)
        if image is None or image.dtype != torch.float32 or is_planar(image) not in layouts:
            return []
        if images and image.shape != images[0].shape:
            return []
        images.append(image)
    return images


def _has_plain_containers(sample: object) -> bool:
    """Whether all the sample's containers are standard ones.

    Collation builds a container of the same class around the batch, so a user's own class would see it packed.
    """
    if isinstance(sample, Mapping):
        return type(sample) in (dict, OrderedDict, defaultdict) and _has_plain_containers([*sample.values()])
    if isinstance(sample, Sequence) and not isinstance(sample, str | bytes):
        is_named_tuple = type(sample).__bases__ == (tuple,) and "_fields" in vars(type(sample))
        return (type(sample) in (list, tuple) or is_named_tuple) and all(map(_has_plain_containers, sample))
    return True


class Packer:
    """Remembers the pixels behind the float tensors of one batch, for as long as each tensor lives.

    With ``stays_packed`` the reader of the batch calls ``expand``. Without, the batch must be on its way out of
    a worker process, and becomes floats as it is unpickled.
    """

    def __init__(self, stays_packed: bool) -> None:
        self._stays_packed = stays_packed
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
        # By the address of a numpy array, which `torch.from_numpy` keeps.
        self._array_origins: dict[int, _Origin] = {}

    def note_conversion(self, result: torch.Tensor, pixels: Pixels, table: Table) -> None:
        if pixels.size >= 3 * _FEWEST_PIXELS:
            self._origins[result.untyped_storage()] = _Origin(pixels, table)

    def note_array(self, result: NDArray[np.float32], pixels: Pixels, table: Table) -> None:
        if pixels.size >= 3 * _FEWEST_PIXELS:
            self._array_origins[result.ctypes.data] = _Origin(pixels, table)

    def note_normalization(self, result: torch.Tensor, source: torch.Tensor, constants: tuple[float, ...]) -> None:
        origin = self._origins.get(source.untyped_storage()) if self._origins else None
        if origin is not None:
            longer = _Origin(origin.pixels, origin.table, (*origin.normalizations, constants))
            self._origins[result.untyped_storage()] = longer

    def may_pack(self, samples: object) -> bool:
        if not (self._origins or self._array_origins) or not isinstance(samples, list) or not samples:
            return False
        return _has_plain_containers(samples[0]) and collates_as_stock()

    def _origin_of(self, image: torch.Tensor) -> _Origin | None:
        origin = self._origins.get(image.untyped_storage()) or self._array_origins.get(image.data_ptr())
        return origin if origin is not None and origin.pixels.shape[:2] == image.shape[1:] else None

    def _unchanged_pixels(self, image: torch.Tensor, table: Table) -> Pixels | None:
        """The pixels behind the image, if each of its values is its pixel's entry in ``table``."""
        origin = self._origin_of(image)
        kernel = library()
        if origin is None or kernel is None:
            return None
        is_unchanged = kernel.operations.matches(origin.pixels, table, image.data_ptr(), image.is_contiguous())
        return origin.pixels if is_unchanged else None

    def pack(self, values: Sequence[object]) -> object | None:
        """What stands for the stack of ``values``, if at least half still equal their pixels' entries in one table."""
        images = _stackable_images(values)
        first = next(filter(None, map(self._origin_of, images)), None)
        if first is None:
            return None
        table = first.final_table()
        unchanged: dict[int, Pixels] = {}
        changed_rows: list[int] = []
        for row, image in enumerate(images):
            found = self._unchanged_pixels(image, table)
            if found is None:
                changed_rows.append(row)
            else:
                unchanged[row] = found
            if 2 * len(changed_rows) > len(images):
                return None
        pixels = bytes_for_collate(unchanged, (len(images), *first.pixels.shape))
        changed_images = stack_for_collate([images[row] for row in changed_rows]) if changed_rows else None
        if current.fetch is not None:
            current.fetch.work.packed_images += len(unchanged)
        parts = _Parts(pixels, table, changed_rows, changed_images)
        if get_worker_info() is None:
            return _arrive(parts, stays_packed=True)
        return _InTransit(parts, self._stays_packed)


def collate_packed(samples: list[Any]) -> Any:
    """``default_collate``, with images packed where that is possible."""
    packer = None if current.fetch is None else current.fetch.packer
    if packer is None or not packer.may_pack(samples):
        return default_collate(samples)
    return collate_with(samples, {torch.Tensor: lambda values, **_: packer.pack(values) or stack_for_collate(values)})
