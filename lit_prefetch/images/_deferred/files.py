"""Images travel as their JPEG files and their views, and are decoded where the batch is received."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple, Protocol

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


class Field(Protocol):
    """One tensor of N x 3 x H x W in a batch. The decoder cuts its views into memory of three bytes a pixel."""

    @property
    def files(self) -> NDArray[np.int64]:
        """The file of each view."""

    @property
    def views(self) -> ViewRows: ...

    @property
    def pixel_count(self) -> int: ...

    def outputs(self, first_pixel: int) -> Outputs: ...

    def tensor(self, memory: torch.Tensor, redone: dict[int, Pixels], batch: "BatchOfFiles") -> torch.Tensor:
        """``redone`` has the views that the decoder left, by their numbers."""

    def with_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "Field": ...


def as_images(memory: torch.Tensor, length: int, size: Size, is_planar: bool) -> torch.Tensor:
    if is_planar:
        return memory.view(length, 3, *size)
    return memory.view(length, *size, 3).permute(0, 3, 1, 2)


def _set_rows(images: torch.Tensor, rows: list[int], pixels: torch.Tensor) -> None:
    numbers = to_device(torch.tensor(rows, device="cpu"), images.device)
    images.permute(0, 2, 3, 1).index_copy_(0, numbers, to_device(pixels, images.device))


class CropField(NamedTuple):
    """A uint8 tensor whose rows are views, as the built-in crops give."""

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
    def pixel_count(self) -> int:
        return self.length * self.size[0] * self.size[1]

    def outputs(self, first_pixel: int) -> Outputs:
        first_pixels = first_pixel + self.rows * self.size[0] * self.size[1]
        return Outputs(self.views, self.files, first_pixels, np.full(len(self.rows), self.is_planar))

    def tensor(self, memory: torch.Tensor, redone: dict[int, Pixels], batch: "BatchOfFiles") -> torch.Tensor:
        if len(batch.fields) > 1:  # Each tensor owns its memory, as those of the CPU's path do.
            memory = memory.clone()
        images = as_images(memory, self.length, self.size, self.is_planar)
        if self.ready_pixels is not None:
            _set_rows(images, self.ready_rows, self.ready_pixels)
        if redone:
            _set_rows(images, self.rows[list(redone)].tolist(), torch.from_numpy(np.stack(list(redone.values()))))
        return images

    def with_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "CropField":
        return self if self.ready_pixels is None else self._replace(ready_pixels=copy(self.ready_pixels))


class BatchOfFiles:
    """The files of one batch, and the fields that are cut from them. A file is decoded once for all its views."""

    def __init__(self, count: Callable[[FusionStats], None]) -> None:
        # The files are numbered on from group to group.
        self.groups: list[JpegFiles] = []
        self.fields: list[Field] = []
        self.scratch_bytes = 0
        # For the shared memory that a worker has lent.
        self.receipt: object = None
        self._count = count
        # By field: the tensors that were made and not yet taken.
        self._made: dict[int, torch.Tensor] = {}

    def take(self, field: int, device: torch.device) -> torch.Tensor:
        if field not in self._made:
            self._made = dict(enumerate(self._make(device)))
        return self._made.pop(field)

    def replace_memory(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        are_shared = []

        def copy_and_note(tensor: torch.Tensor) -> torch.Tensor:
            result = copy(tensor)
            are_shared.append(result.is_shared())
            return result

        self.groups = [group._replace(data=copy_and_note(group.data)) for group in self.groups]
        self.fields = [field.with_memory(copy_and_note) for field in self.fields]
        if not any(are_shared):
            self.receipt = None

    def _make(self, device: torch.device) -> list[torch.Tensor]:
        edges = np.cumsum([0, *(field.pixel_count for field in self.fields)]).tolist()
        memory = torch.empty(3 * edges[-1], dtype=torch.uint8, device=device)
        redone = self._redo(self._decode(memory, edges))
        parts = [memory[3 * start : 3 * stop] for start, stop in pairwise(edges)]
        return [field.tensor(part, its, self) for field, part, its in zip(self.fields, parts, redone, strict=True)]

    def _decode(self, memory: torch.Tensor, first_pixels: list[int]) -> list[int]:
        """Return the files that are left for the CPU."""
        file_count = sum(len(group.headers) for group in self.groups)
        backend = gpu_backend(memory.device)
        # The kernels count the result's pixels in an int32.
        if not file_count or isinstance(backend, str) or first_pixels[-1] >= 1 << 31:
            return list(range(file_count))
        outputs = [field.outputs(first) for field, first in zip(self.fields, first_pixels, strict=False)]
        result = backend.decode(self.groups, Outputs._make(map(np.concatenate, zip(*outputs, strict=True))), memory)
        self.scratch_bytes = result.scratch_bytes
        self._count(FusionStats(gpu_images=file_count - len(result.left), cpu_images=Counter(result.left.values())))
        return list(result.left)

    def _redo(self, files: list[int]) -> list[dict[int, Pixels]]:
        """Return each field's views of these files. There may be many, so all of this rank's CPUs decode them."""
        redone: list[dict[int, Pixels]] = [{} for _ in self.fields]
        if not files:
            return redone
        places = [(group, number) for group in self.groups for number in range(len(group.headers))]

        def redo(file: int) -> None:
            group, number = places[file]
            targets = []
            views = []
            for field, pixels_by_view in zip(self.fields, redone, strict=True):
                for view in np.flatnonzero(field.files == file).tolist():
                    targets.append((pixels_by_view, view))
                    views.append(field.views[view])
            outs = cut_on_cpu(group.content(number), group.headers[number], np.array(views))
            for (pixels_by_view, view), pixels in zip(targets, outs, strict=True):
                pixels_by_view[view] = pixels

        list(map_ahead(redo, files, auto_workers(), ahead=len(files)))
        return redone


class DeferredField(Deferred):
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
