"""Images travel as their JPEG files and their views, and are decoded where the batch is received."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lit_prefetch._prefetch.copying import to_device
from lit_prefetch._prefetch.deferred import Deferred
from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.daemon_threads import map_ahead
from lit_prefetch._utils.limits import auto_workers
from lit_prefetch.images._backends.gpu import gpu_backend
from lit_prefetch.images._backends.triton.inputs import JpegFiles, Outputs
from lit_prefetch.images._backends.triton.jpeg_header import JpegHeader
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._plan import Pixels, Plan, StoredView, ViewRows, empty_outputs
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.picture import run_on_cpu


def cut_on_cpu(content: bytes, header: Iterable[int], views: ViewRows) -> list[Pixels]:
    stored = JpegHeader._make(map(int, header))
    plan = Plan(content, (stored.height, stored.width), 1, list(map(StoredView._make, views.tolist())))
    outs = empty_outputs(plan)
    run_on_cpu([plan], [outs], lambda _: Encoded(content, "a JPEG file of the batch"))
    return outs


class Field(NamedTuple):
    """One uint8 tensor of N x 3 x H x W in a batch."""

    length: int
    size: Size
    # Whether it is contiguous. If not, it is channels last.
    is_planar: bool
    # The rows that are still to be made, and for each its file and its view.
    rows: NDArray[np.int64]
    files: NDArray[np.int64]
    views: ViewRows
    # The other rows, and their pixels as K x H x W x 3.
    ready_rows: list[int]
    ready_pixels: torch.Tensor | None

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    def outputs(self, first_pixel: int) -> Outputs:
        first_pixels = first_pixel + self.rows * self.area
        return Outputs(self.views, self.files, first_pixels, np.full(len(self.rows), self.is_planar))

    def shaped(self, memory: torch.Tensor) -> torch.Tensor:
        if self.is_planar:
            return memory.view(self.length, 3, *self.size)
        return memory.view(self.length, *self.size, 3).permute(0, 3, 1, 2)


def _set_rows(images: torch.Tensor, rows: list[int], pixels: torch.Tensor) -> None:
    numbers = to_device(torch.tensor(rows, device="cpu"), images.device)
    images.permute(0, 2, 3, 1).index_copy_(0, numbers, to_device(pixels, images.device))


class BatchOfFiles:
    """The files of one batch, and the fields that are cut from them. A file is decoded once for all its views."""

    def __init__(self, count: Callable[[FusionStats], None]) -> None:
        # The files are numbered on from group to group.
        self.groups: list[JpegFiles] = []
        self.fields: list[Field] = []
        self.scratch_bytes = 0
        self._count = count
        # By field: the tensors that were made and not yet taken.
        self._made: dict[int, torch.Tensor] = {}

    def take(self, field: int, device: torch.device) -> torch.Tensor:
        if field not in self._made:
            self._made = dict(enumerate(self._make(device)))
        return self._made.pop(field)

    def replace_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.groups = [group._replace(data=copy(group.data)) for group in self.groups]
        for number, field in enumerate(self.fields):
            if field.ready_pixels is not None:
                self.fields[number] = field._replace(ready_pixels=copy(field.ready_pixels))

    def _make(self, device: torch.device) -> list[torch.Tensor]:
        fields = self.fields
        edges = np.cumsum([0, *(field.length * field.area for field in fields)]).tolist()
        memory = torch.empty(3 * edges[-1], dtype=torch.uint8, device=device)
        left = self._decode(memory, edges)
        parts = [memory[3 * start : 3 * stop] for start, stop in pairwise(edges)]
        # Each tensor owns its memory, as those of the CPU's path do.
        tensors = [
            field.shaped(part.clone() if len(parts) > 1 else part) for field, part in zip(fields, parts, strict=True)
        ]
        for field, images in zip(fields, tensors, strict=True):
            if field.ready_pixels is not None:
                _set_rows(images, field.ready_rows, field.ready_pixels)
        if left:
            self._redo(left, tensors)
        return tensors

    def _decode(self, memory: torch.Tensor, first_pixels: list[int]) -> list[int]:
        """Return the files that are left for the CPU."""
        file_count = sum(len(group.headers) for group in self.groups)
        backend = gpu_backend(memory.device)
        # The kernels count the result's pixels in an int32.
        if isinstance(backend, str) or first_pixels[-1] >= 1 << 31:
            return list(range(file_count))
        outputs = [field.outputs(first) for field, first in zip(self.fields, first_pixels, strict=False)]
        result = backend.decode(self.groups, Outputs._make(map(np.concatenate, zip(*outputs, strict=True))), memory)
        self.scratch_bytes = result.scratch_bytes
        self._count(FusionStats(gpu_images=file_count - len(result.left), cpu_images=Counter(result.left.values())))
        return list(result.left)

    def _redo(self, files: list[int], tensors: list[torch.Tensor]) -> None:
        """A dataset may have many such files, so they are decoded on all of this rank's CPUs."""
        places = [(group, number) for group in self.groups for number in range(len(group.headers))]
        # For each field: the pixels by their row.
        redone: list[dict[int, Pixels]] = [{} for _ in self.fields]

        def redo(file: int) -> None:
            group, number = places[file]
            rows = []
            views = []
            for field, pixels_by_row in zip(self.fields, redone, strict=True):
                for at in np.flatnonzero(field.files == file):
                    rows.append((pixels_by_row, int(field.rows[at])))
                    views.append(field.views[at])
            outs = cut_on_cpu(group.content(number), group.headers[number], np.array(views))
            for (pixels_by_row, row), pixels in zip(rows, outs, strict=True):
                pixels_by_row[row] = pixels

        list(map_ahead(redo, files, auto_workers(), ahead=len(files)))
        for images, pixels_by_row in zip(tensors, redone, strict=True):
            if pixels_by_row:
                _set_rows(images, list(pixels_by_row), torch.from_numpy(np.stack(list(pixels_by_row.values()))))


class DeferredCrops(Deferred):
    """Stands for one field of a ``BatchOfFiles``."""

    def __init__(self, batch: BatchOfFiles, field: int) -> None:
        self._batch = batch
        self._field = field

    @property
    def scratch_bytes(self) -> int:
        return self._batch.scratch_bytes

    def tensor(self, device: torch.device) -> torch.Tensor:
        return self._batch.take(self._field, device)

    def replace_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._batch.replace_memory(copy)
