"""Collect the files and views of one batch while it loads, and collate them into a ``BatchOfFiles``."""

import os
import shutil
import threading
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lit_prefetch._adapters.torch_internals import stack_for_collate
from lit_prefetch._utils.batch_reader import Row, Size, as_image
from lit_prefetch.images._backends.triton.inputs import Jpeg, JpegFiles, inspect_files, join_files
from lit_prefetch.images._backends.triton.jpeg_header import TOO_LARGE
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._deferred.files import BatchOfFiles, CropField, DeferredField, cut_on_cpu
from lit_prefetch.images._deferred.reused_memory import BATCHES_OF_A_WORKER
from lit_prefetch.images._plan import ViewRows, columns_of, stored_view
from lit_prefetch.images.picture import Picture, as_tensor
from lit_prefetch.images.view import View, check_view

# The most bytes of files that one batch holds on the host. The CPU decodes the rest, as their crops are smaller.
FILE_BYTES = 1 << 30
_SHARED_MEMORY = "/dev/shm"

# More reasons for the report, beside those of a file's header.
CACHED = "already decoded in the cache"
REDUCED = "reduced_decode"
NO_ROOM = "past a batch's memory for files"
NEEDS_PIXELS = "the transform needs the pixels"


def room_for_files() -> int:
    worker = get_worker_info()
    if worker is None or not os.path.isdir(_SHARED_MEMORY):
        return FILE_BYTES
    return min(FILE_BYTES, shutil.disk_usage(_SHARED_MEMORY).total // (BATCHES_OF_A_WORKER * worker.num_workers))


class FileGroup:
    """Files that were taken together. A run's are joined at once, which frees their memory for the next run."""

    def __init__(self, jpegs: list[Jpeg]) -> None:
        self.jpegs = jpegs
        self.joined: JpegFiles | None = None

    def join(self, pin: bool) -> None:
        self.joined = join_files(self.jpegs, pin)
        self.jpegs = []

    def rows(self, views: ViewRows) -> list[Row]:
        """Return what stands in the samples for one view of each file."""
        block = _PlannedViews(self, views)
        return [Row(block, number) for number in range(len(views))]


class _PlannedViews:
    def __init__(self, group: FileGroup, views: ViewRows) -> None:
        self.group = group
        self.views = views

    def image(self, number: int) -> torch.Tensor:
        """For a field that cannot be deferred, such as one whose images differ in size."""
        joined = self.group.joined
        if joined is None:
            jpeg = self.group.jpegs[number]
            return as_tensor(cut_on_cpu(jpeg.content, jpeg.header, self.views[[number]])[0])
        return as_tensor(cut_on_cpu(joined.content(number), joined.headers[number], self.views[[number]])[0])


class PlannedPicture(Picture):
    """A picture that gives a transform rows in place of tensors. It is only for one that never looks at them."""

    def __init__(self, jpeg: Jpeg) -> None:
        self._group = FileGroup([jpeg])
        self._orientation = jpeg.header.orientation
        self.size = jpeg.size

    def tensors(self, views: Sequence[View]) -> list[Row]:
        for view in views:
            check_view(view, self.size)
        # Unlike numpy, `array` refuses a number that is not whole, as it does for the C kernel.
        stored = [array("q", stored_view(view, self.size, self._orientation)) for view in views]
        return [self._group.rows(np.array([numbers]))[0] for numbers in stored]

    def decode_once(self) -> None:
        """The GPU does that anyway."""


@cache
def _stacks_planar(length: int, size: Size, in_worker: bool) -> bool:
    """Whether default collation makes a contiguous batch of channels-last images.

    torch stacks differently in a worker, so ``in_worker`` is a part of the cache's key.
    """
    image = torch.empty((*size, 3), dtype=torch.uint8, device="cpu").permute(2, 0, 1)
    strides = stack_for_collate([image] * length).stride()
    return strides == (3 * size[0] * size[1], size[0] * size[1], size[1], 1)


class _Planned(NamedTuple):
    """The rows of a field that one block gives, and their numbers in that block."""

    rows: list[int]
    numbers: list[int]


class FilePacker:
    """There is one for each batch. Several threads may take files at once.

    Args:
        count: Adds to the loader's counters here.
        count_on_arrival: Does so where the batch is received. It must pickle.
    """

    def __init__(
        self, pin: bool, count: Callable[[FusionStats], None], count_on_arrival: Callable[[FusionStats], None]
    ) -> None:
        self.pin = pin
        self.has_files = False
        self._count = count
        self._batch = BatchOfFiles(count_on_arrival)
        self._room = room_for_files()
        self._lock = threading.Lock()
        # For each group that the batch has: the number of its first file.
        self._first_files: dict[FileGroup, int] = {}
        self._file_count = 0

    def take(
        self, contents: Sequence[bytes | None], max_pixels: int, shrinks_of: Callable[[list[Size]], Sequence[int]]
    ) -> list[Jpeg | str]:
        """Return each file as a ``Jpeg``, or why the CPU must do it. ``None`` is one whose pixels are cached."""
        found = inspect_files([content or b"" for content in contents])
        shrinks = iter(shrinks_of([file.size for file in found if isinstance(file, Jpeg)]))
        with self._lock:
            for number, file in enumerate(found):
                if isinstance(file, str):
                    found[number] = CACHED if contents[number] is None else file
                elif next(shrinks) > 1:
                    found[number] = REDUCED
                elif file.size[0] * file.size[1] > max_pixels:
                    found[number] = TOO_LARGE
                elif file.length > self._room:
                    found[number] = NO_ROOM
                else:
                    self._room -= file.length
                    self.has_files = True
        return found

    def count_on_cpu(self, reasons: Sequence[str]) -> None:
        if reasons:
            self._count(FusionStats(cpu_images=Counter(reasons)))

    def pack(self, values: Sequence[object]) -> DeferredField | torch.Tensor | None:
        """Return what stands for the stack of ``values``, or ``None`` to have them stacked as usual."""
        planned: defaultdict[_PlannedViews, _Planned] = defaultdict(lambda: _Planned([], []))
        ready_rows = []
        for row, value in enumerate(values):
            if type(value) is Row and type(value.block) is _PlannedViews:
                rows, numbers = planned[value.block]
                rows.append(row)
                numbers.append(value.number)
            else:
                ready_rows.append(row)
        if not planned:
            return None
        views = np.concatenate([block.views[its.numbers] for block, its in planned.items()])
        columns = columns_of(views)
        sizes = set(zip(columns.out_height.tolist(), columns.out_width.tolist(), strict=True))
        size = min(sizes)
        ready = [as_image(values[row]) for row in ready_rows]
        # A run writes channels last, and then so does all of its batch.
        has_runs = any(block.group.joined for block in planned) or any(type(values[row]) is Row for row in ready_rows)
        if len(sizes) > 1 or not all(_is_image(image, size) for image in ready):
            # Either way gives the CPU path's tensor, or its error.
            return None if has_runs else stack_for_collate(list(map(as_image, values)))

        # Only a length or a side of 1 changes torch's choice, so a tiny batch shows it.
        small = (min(2, size[0]), min(2, size[1]))
        is_planar = not has_runs and _stacks_planar(min(2, len(values)), small, get_worker_info() is not None)
        self._add_groups([block.group for block in planned])
        field = CropField(
            length=len(values),
            size=size,
            is_planar=is_planar,
            rows=np.concatenate([its.rows for its in planned.values()]),
            files=np.concatenate([np.add(its.numbers, self._first_files[b.group]) for b, its in planned.items()]),
            views=views,
            ready_rows=ready_rows,
            ready_pixels=stack_for_collate([image.permute(1, 2, 0) for image in ready]) if ready else None,
        )
        self._batch.fields.append(field)
        return DeferredField(self._batch, len(self._batch.fields) - 1)

    def _add_groups(self, groups: list[FileGroup]) -> None:
        new = [group for group in dict.fromkeys(groups) if group not in self._first_files]
        for group in new:
            if group.joined is not None:
                self._first_files[group] = self._file_count
                self._file_count += len(group.joined.headers)
                self._batch.groups.append(group.joined)
        loose = [group for group in new if group.joined is None]
        for group in loose:
            self._first_files[group] = self._file_count
            self._file_count += len(group.jpegs)
        if loose:
            self._batch.groups.append(join_files([jpeg for group in loose for jpeg in group.jpegs], self.pin))


def _is_image(value: object, size: Size) -> bool:
    """Whether this is an image as the CPU's path makes it."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.dtype != torch.uint8:
        return False
    return value.shape == (3, *size) and value.permute(1, 2, 0).is_contiguous()
