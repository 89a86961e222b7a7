"""In a worker: replace the lazy stacks of a collated batch with their files and plans."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch

from lit_prefetch._adapters import lazy_tensors
from lit_prefetch._prefetch.deferred import is_plain_container
from lit_prefetch._utils.nesting import map_leaves
from lit_prefetch.images._augmentations import sizes_along
from lit_prefetch.images._backends.triton.inputs import Jpeg, JpegFiles, header_rows
from lit_prefetch.images._backends.triton.jobs import compile_rows
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._deferred import reused_memory
from lit_prefetch.images._deferred.file_packer import NO_ROOM, room_for_files
from lit_prefetch.images._deferred.files import BatchOfFiles, DeferredField
from lit_prefetch.images._deferred.recorded import RecordedField
from lit_prefetch.images._fusing.deferred import Planned, Source, run_steps
from lit_prefetch.images._fusing.recording.tensors import Erased, ImageRecipe, Ramp, StackRecipe
from lit_prefetch.images._plan import Rectangle, RowPlan, StoredView, stored_view

# More reasons for the report.
DECODED = "not a baseline JPEG file, or already decoded"
LARGE_STEPS = "augmented at a large size"
# A row's steps may work on its share of so many pixels, or on four times its result's. That bounds the GPU's memory.
_PIXELS_FOR_STEPS = 1 << 27
_ALIGNMENT = 16


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


class _Parts:
    """Bytes that will lie end to end."""

    def __init__(self) -> None:
        self.parts: list[memoryview] = []
        self.size = 0

    def add(self, part: memoryview) -> int:
        start = self.size
        self.parts.append(part)
        self.size += len(part)
        return start


class _Files:
    """The files of a batch. One that has several views is sent once."""

    def __init__(self) -> None:
        self.jpegs: list[Jpeg] = []
        self.data = _Parts()
        self.left: Counter[str] = Counter()
        self._numbers: dict[Source, tuple[int, int] | str] = {}
        self._room = room_for_files()

    def _take(self, source: Source) -> tuple[int, int] | str:
        file = source.picture.file()
        if file is None:
            return DECODED
        jpeg = file.for_gpu
        if isinstance(jpeg, str):
            return jpeg
        if self.data.size + jpeg.length > self._room:
            return NO_ROOM
        self.data.add(memoryview(jpeg.content)[: jpeg.length])
        self.jpegs.append(jpeg)
        return len(self.jpegs) - 1, file.orientation

    def take(self, source: Source) -> tuple[int, int] | None:
        """Return the number and the orientation of the source's file, if the GPU can decode it."""
        taken = self._numbers.get(source)
        if taken is None:
            taken = self._numbers[source] = self._take(source)
        if isinstance(taken, str):
            self.leave(source, taken)
            return None
        return taken

    def leave(self, source: Source, reason: str) -> None:
        if not source.is_counted:
            source.is_counted = True
            self.left[reason] += 1


class _FieldBuilder:
    def __init__(self, stack: StackRecipe, files: _Files) -> None:
        self.pixels = _Parts()
        self.values = _Parts()
        self._stack = stack
        self._files = files
        self._tables: dict[Ramp, int] = {}
        # For each view: its file, and its row.
        self._view_files: list[int] = []
        self._view_rows: list[int] = []
        self._views: list[StoredView] = []
        self._rows: list[tuple[Any, ...]] = []
        for row in stack.rows:
            self._rows.append(self._covered(row) if isinstance(row, torch.Tensor) else self._recorded(row))

    def _add_values(self, values: torch.Tensor) -> int:
        return self.values.add(_bytes_of(values)) // self._stack.dtype.itemsize

    def _rectangle(self, erased: Erased) -> Rectangle:
        rows, columns, values = erased
        channels, height, width = values.shape
        strides = (height * width * (channels > 1), width * (height > 1), int(width > 1))
        return Rectangle(rows.start, rows.stop, columns.start, columns.stop, self._add_values(values), *strides)

    def _covered(self, image: torch.Tensor) -> tuple[Any, ...]:
        height, width = self._stack.size
        return 0, (0, 0), (), 0, (self._rectangle(Erased(range(height), range(width), image)),)

    def _is_too_large(self, planned: Planned) -> bool:
        height, width = self._stack.size
        largest = max(size[0] * size[1] for size in sizes_along(planned.view.size, planned.steps))
        return largest > max(4 * height * width, _PIXELS_FOR_STEPS // len(self._stack.rows))

    def _recorded(self, recipe: ImageRecipe) -> tuple[Any, ...]:
        planned = recipe.pixels.planned()
        source, view, steps = planned
        table = self._tables.get(recipe.ramp)
        if table is None:
            table = self._tables[recipe.ramp] = self._add_values(recipe.ramp.values)
        rectangles = tuple(map(self._rectangle, recipe.erased))
        if steps and self._is_too_large(planned):
            self._files.leave(source, LARGE_STEPS)
            pixels = run_steps(source.cut(view), steps)
            return self.pixels.add(pixels.data.cast("B")) // 3, self._stack.size, (), table, rectangles
        taken = self._files.take(source)
        if taken is None:
            return self.pixels.add(source.cut(view).data.cast("B")) // 3, view.size, steps, table, rectangles
        file, orientation = taken
        self._view_files.append(file)
        self._view_rows.append(len(self._rows))
        self._views.append(stored_view(view, source.picture.size, orientation))
        return None, view.size, steps, table, rectangles

    def field(self, ready_pixels: torch.Tensor, values: torch.Tensor) -> RecordedField:
        views = np.fromiter(chain.from_iterable(self._views), np.int64).reshape(-1, len(StoredView._fields))
        areas = [view.out_height * view.out_width for view in self._views]
        edges = np.cumsum([self.pixels.size // 3, *areas])
        rows = self._rows
        for row, first_pixel in zip(self._view_rows, edges.tolist(), strict=False):
            rows[row] = (first_pixel, *rows[row][1:])
        stack = self._stack
        return RecordedField(
            length=len(stack.rows),
            size=stack.size,
            is_planar=stack.is_planar,
            dtype=stack.dtype,
            files=np.array(self._view_files, np.int64),
            views=views,
            first_pixels=edges[:-1],
            pixel_count=int(edges[-1]),
            ready_pixels=ready_pixels,
            values=values,
            program=compile_rows(list(map(RowPlan._make, rows))),
        )


def _in_one_buffer(sections: list[_Parts]) -> tuple[list[torch.Tensor], object]:
    """Each tensor that a worker sends takes a file descriptor, so all are views of one."""
    parts = []
    starts = []
    end = reused_memory.HEAD
    for section in sections:
        starts.append(end)
        for part in section.parts:
            parts.append((end, part))
            end += len(part)
        end += -end % _ALIGNMENT
    buffer, receipt = reused_memory.lend(parts, end)
    return [buffer[start : start + section.size] for start, section in zip(starts, sections, strict=True)], receipt


class RecordedPacker:
    """There is one for each batch.

    Args:
        count: Adds to the loader's counters here.
        count_on_arrival: Does so where the batch is received. It must pickle.
    """

    def __init__(self, count: Callable[[FusionStats], None], count_on_arrival: Callable[[FusionStats], None]) -> None:
        self.has_packed = False
        self._count = count
        self._batch = BatchOfFiles(count_on_arrival)
        self._stacks: list[StackRecipe] = []

    def _replace(self, value: object) -> object:
        """Any other lazy tensor gets its values now. One inside an object of a user's does so as it is pickled."""
        if not isinstance(value, torch.Tensor):
            return value
        recipe = lazy_tensors.recipe_of(value)
        if type(recipe) is not StackRecipe or not lazy_tensors.is_bare(value):
            return lazy_tensors.ordinary(value)
        self._stacks.append(recipe)
        return DeferredField(self._batch, len(self._stacks) - 1)

    def pack(self, batch: object) -> Any:
        batch = map_leaves(self._replace, batch, lambda value: not is_plain_container(value))
        if not self._stacks:
            return batch
        files = _Files()
        builders = [_FieldBuilder(stack, files) for stack in self._stacks]
        sections = [files.data, *(section for builder in builders for section in (builder.pixels, builder.values))]
        (data, *rest), self._batch.receipt = _in_one_buffer(sections)
        if files.jpegs:
            edges = np.cumsum([0, *(jpeg.length for jpeg in files.jpegs)])
            self._batch.groups.append(JpegFiles(data, edges, header_rows(files.jpegs)))
        for builder, pixels, values in zip(builders, rest[::2], rest[1::2], strict=True):
            self._batch.fields.append(builder.field(pixels, values))
        self._count(FusionStats(cpu_images=files.left))
        self.has_packed = True
        return batch
