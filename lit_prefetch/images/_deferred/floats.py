"""Floats travel as bytes: a batch of images is sent as its pixels and a table, which is a quarter of its size."""

from collections.abc import Callable, Sequence

import torch
from torch.utils.data import get_worker_info

from lit_prefetch._adapters.torch_internals import bytes_for_collate, stack_for_collate
from lit_prefetch._adapters.torchvision_internals import plain_tensor
from lit_prefetch._prefetch.copying import to_device
from lit_prefetch._prefetch.deferred import Deferred
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._plan import Pixels
from lit_prefetch.images._table import FloatOrigins, Table
from lit_prefetch.images.lookup import look_up


class DeferredFloats(Deferred):
    """Stands for a contiguous float tensor of N x 3 x H x W.

    Its small parts are not tensors, as each tensor from a worker takes a file descriptor.
    """

    def __init__(
        self, pixels: torch.Tensor, table: Table, changed_rows: list[int], changed_images: torch.Tensor | None
    ) -> None:
        # N x H x W x 3 bytes, and the floats that they stand for.
        self.pixels = pixels
        self.table = table
        # The positions of any images that the table does not give, and those images. Their `pixels` mean nothing.
        self.changed_rows = changed_rows
        self.changed_images = changed_images

    def tensor(self, device: torch.device) -> torch.Tensor:
        table = to_device(torch.from_numpy(self.table.values()), device)
        images = look_up(to_device(self.pixels, device), table, planar=True, formula=self.table.formula)
        if self.changed_images is not None:
            rows = to_device(torch.tensor(self.changed_rows, device="cpu"), device)
            images.index_copy_(0, rows, to_device(self.changed_images, device))
        return images

    def replace_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.pixels = copy(self.pixels)
        if self.changed_images is not None:
            self.changed_images = copy(self.changed_images)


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


def _unchanged_pixels(origins: FloatOrigins, image: torch.Tensor, table: Table) -> Pixels | None:
    """The pixels behind the image, if each of its values is its pixel's entry in ``table``."""
    origin = origins.of(image)
    operations = cpu_backend().operations
    if origin is None or operations is None:
        return None
    is_unchanged = operations.matches(origin.pixels, table, image.data_ptr(), image.is_contiguous())
    return origin.pixels if is_unchanged else None


def defer_floats(origins: FloatOrigins, values: Sequence[object]) -> DeferredFloats | None:
    """What stands for the stack of ``values``, if at least half still equal their pixels' entries in one table."""
    images = _stackable_images(values)
    first = next(filter(None, map(origins.of, images)), None)
    if first is None:
        return None
    table = first.final_table()
    unchanged: dict[int, Pixels] = {}
    changed_rows: list[int] = []
    for row, image in enumerate(images):
        found = _unchanged_pixels(origins, image, table)
        if found is None:
            changed_rows.append(row)
        else:
            unchanged[row] = found
        if 2 * len(changed_rows) > len(images):
            return None
    row_bytes = first.pixels.nbytes
    parts = [(row * row_bytes, pixels.data) for row, pixels in unchanged.items()]
    pixels = bytes_for_collate(parts, len(images) * row_bytes).view(len(images), *first.pixels.shape)
    changed_images = stack_for_collate([images[row] for row in changed_rows]) if changed_rows else None
    return DeferredFloats(pixels, table, changed_rows, changed_images)
