"""Cut the built-in crops of some rows of a batch, straight into the batch's memory. Or plan them for the GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._rng.sample import enter_sample, target_size, words_of_samples
from lit_prefetch._utils.batch_reader import BatchBuffer, Row, Size
from lit_prefetch.images._backends.c.backend import CBackend, Cuts, Sources
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.triton.inputs import Jpeg
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._cache.pictures import Found, locate_decoded
from lit_prefetch.images._deferred.file_packer import FileGroup
from lit_prefetch.images._plan import StoredView, ViewRows, stored_view, views_of_boxes
from lit_prefetch.images.crops import Crop, RandomResizedCrop, least_side_to_reduce, random_boxes
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.picture import cut
from lit_prefetch.images.view import MAX_PIXELS, View, check_view, reduced_boxes

# For fewer rows than this, arrays cost more than they save.
FEWEST_ROWS_FOR_ARRAYS = 16


@dataclass(slots=True)
class CropRun:
    rows: list[int]
    crops: Sequence[Crop]
    # The key of the batch's draws, and the position of its first row.
    key: int
    position: int
    buffer: BatchBuffer

    def views(self, sizes: Sequence[Size]) -> list[list[View]] | None:
        """Return each row's view from each crop, or ``None`` unless a crop gives all rows the same size."""
        planned = []
        for size, row in zip(sizes, self.rows, strict=True):
            enter_sample(self.key, self.position + row)
            planned.append([crop.views(size)[0] for crop in self.crops])
        for number, first in enumerate(planned[0]):
            check_view(first, sizes[0])
            if len({views[number].size for views in planned}) > 1:
                return None
        return planned

    def shrinks(self, sizes: Sequence[Size]) -> list[int]:
        """Return by how much each image's decode may be reduced."""
        least = max(map(least_side_to_reduce, self.crops))
        return [1 if min(size) < least else min(crop.reduction(size) for crop in self.crops) for size in sizes]

    def cut(self, images: Sequence[Found], views: list[list[View]]) -> None:
        blocks = [self.buffer.block(number, view.size).pixels for number, view in enumerate(views[0])]
        cut([(*image, [block[row] for block in blocks]) for row, image in zip(self.rows, images, strict=True)])

    def part(self, numbers: Sequence[int]) -> "CropRun":
        """``numbers`` must be in order."""
        if len(numbers) == len(self.rows):
            return self
        return replace(self, rows=[self.rows[number] for number in numbers])

    def plan(self, jpegs: list[Jpeg], pin: bool) -> list[list[Row]] | None:
        """Return each crop's rows, which stand for these files' views. ``None`` is as for ``views``."""
        sizes = [jpeg.size for jpeg in jpegs]
        if self._suits_arrays():
            planned, has_views = self._random_views(np.array(self.rows), np.array(sizes), shrinks=[1])
            is_upright = np.array([jpeg.header.orientation == 1 for jpeg in jpegs])
            left = np.flatnonzero(~(has_views & is_upright)).tolist()
        else:
            planned = [np.empty((len(jpegs), len(StoredView._fields)), np.int64) for _ in self.crops]
            left = list(range(len(jpegs)))
        if left:
            views = self.part(left).views([sizes[number] for number in left])
            if views is None:
                return None
            for rows, its_views in zip(planned, zip(*views, strict=True), strict=True):
                pairs = zip(left, its_views, strict=True)
                rows[left] = [stored_view(view, sizes[n], jpegs[n].header.orientation) for n, view in pairs]
        group = FileGroup(jpegs)
        group.join(pin)
        return list(map(group.rows, planned))

    # The next methods cut random crops with arrays, in place of objects for each row. The Python for each row holds
    # the GIL, and so decides how many threads can load at once. They return the numbers of the images that are left:
    # those that are stored turned, are not for the kernel, or get no box from `random_boxes`.

    def cut_from_files(self, files: Sequence[Encoded], shrinks: list[int]) -> Sequence[int]:
        if not self._suits_arrays():
            return range(len(files))
        data = [file.data for file in files]
        sizes = np.array([file.size for file in files])
        sources = Sources(data, np.array(list(map(len, data))), sizes, np.array(shrinks))
        is_usable = np.array([file.suits_kernel and file.orientation == 1 for file in files])
        return self._cut_arrays(sources, sizes, shrinks, is_usable)

    def cut_from_cache(self, cache: ImageCache, keys: Sequence[bytes], shrinks: list[int]) -> Sequence[int]:
        if not self._suits_arrays():
            return range(len(keys))
        images = locate_decoded(cache, keys, shrinks)
        sources = Sources(images.address.tolist(), 3 * images.size[:, 0] * images.size[:, 1], images.size, 0)
        left = self._cut_arrays(sources, images.full_size, shrinks, images.orientation == 1)
        cache.table.count(hits=len(keys) - len(left))
        return left

    def _suits_arrays(self) -> bool:
        if len(self.rows) < FEWEST_ROWS_FOR_ARRAYS or not all(type(crop) is RandomResizedCrop for crop in self.crops):
            return False
        return all(math.prod(target_size() or crop.size) <= MAX_PIXELS for crop in self.crops)

    def _cut_arrays(
        self, sources: Sources, sizes: NDArray[np.int64], shrinks: list[int], is_usable: NDArray[np.bool_]
    ) -> Sequence[int]:
        backend = cpu_backend()
        if not isinstance(backend, CBackend) or not is_usable.any():
            return range(len(self.rows))
        rows = np.array(self.rows)
        views, has_views = self._random_views(rows, sizes, shrinks)
        cuts = [
            Cuts(views[number], self.buffer.block(number, target_size() or crop.size).pixels, rows)
            for number, crop in enumerate(self.crops)
        ]
        done = backend.run_arrays(sources, cuts, is_usable & has_views).tolist()
        return [number for number, is_done in enumerate(done) if not is_done]

    def _random_views(
        self, rows: NDArray[np.int64], sizes: NDArray[np.int64], shrinks: list[int]
    ) -> tuple[list[ViewRows], NDArray[np.bool_]]:
        """Return each crop's views, and the images for which all of them hold."""
        views = []
        has_views = np.ones(len(rows), np.bool_)
        for number, crop in enumerate(cast(Sequence[RandomResizedCrop], self.crops)):
            words = words_of_samples(self.key, self.position + rows, call=number + 1)
            boxes, has_box = random_boxes(crop, sizes, words)
            if max(shrinks) > 1:
                boxes = reduced_boxes(boxes, sizes, np.array(shrinks))
            views.append(views_of_boxes(boxes, target_size() or crop.size, crop.interpolation))
            has_views &= has_box
        return views, has_views
