"""Read a run of rows whose transform is plain crops. The kernel reads, parses and cuts their files in one call each."""

import time
from collections.abc import Sequence
from typing import Any

from lit_prefetch._utils.batch_reader import Row
from lit_prefetch.datasets._images.cached_files import CachedFiles
from lit_prefetch.datasets._images.files import ImageFiles
from lit_prefetch.images._backends.triton.inputs import Jpeg
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._context import count_jpeg_seconds, count_record_images
from lit_prefetch.images._deferred.file_packer import FilePacker
from lit_prefetch.images.crop_run import CropRun
from lit_prefetch.images.decode import Encoded, is_jpeg


class RunReader:
    """With a ``packer``, it leaves to the GPU what that can decode.

    Reading returns the labels, or ``None`` if a crop's views differ in size.
    """

    def __init__(self, run: CropRun, packer: FilePacker | None, max_pixels: int) -> None:
        self._run = run
        self._packer = packer
        self._max_pixels = max_pixels
        # Positions in the run: of the files that the GPU decodes, and of the others.
        self._for_gpu: list[int] = []
        self._for_cpu: Sequence[int] = range(len(run.rows))
        # Each crop's rows for the first, and the reasons for the second.
        self._planned: list[list[Row]] = [[] for _ in run.crops]
        self._reasons: list[str] = []

    def read(self, indices: list[int], files: ImageFiles) -> list[Any] | None:
        sources, labels = files.sources(indices)
        contents = files.read(sources)
        if self._packer is not None and not self._plan(self._packer, contents):
            return None
        if not self._for_cpu:
            return labels
        contents = [contents[number] for number in self._for_cpu]
        began = time.perf_counter()
        is_cut = self._cut_files(files.parse([indices[number] for number in self._for_cpu], contents))
        count_jpeg_seconds((time.perf_counter() - began) * sum(map(is_jpeg, contents)) / len(contents))
        return labels if is_cut else None

    def read_cached(self, indices: list[int], cached_files: CachedFiles, cache: ImageCache) -> list[Any] | None:
        files = cached_files.find(indices)
        labels = [file.label for file in files]
        if self._packer is not None:
            if not self._plan(self._packer, cached_files.contents(files)):
                return None
            cached_files.keep_contents([files[number] for number in self._for_gpu])
        if not self._for_cpu:
            return labels
        run = self._run.part(self._for_cpu)
        files = [files[number] for number in self._for_cpu]
        shrinks = run.shrinks([file.size for file in files])
        # A file that had to be read still needs a note.
        left = run.cut_from_cache(cache, [b"" if file.data else file.key for file in files], shrinks)
        if not left:
            return labels
        run = run.part(left)
        files = [files[number] for number in left]
        views = run.views([file.size for file in files])
        if views is None:
            return None
        run.cut(cached_files.images(files, [shrinks[number] for number in left], views), views)
        return labels

    def finish(self) -> list[list[Row]]:
        """Return each crop's rows, in the order of the run."""
        if self._packer is not None:
            self._packer.count_on_cpu(self._reasons)
        if not self._for_cpu:
            return self._planned
        run = self._run.part(self._for_cpu)
        cut = [run.buffer.rows(crop, run.rows) for crop in range(len(run.crops))]
        if not self._for_gpu:
            return cut
        merged = []
        for gpu_rows, cpu_rows in zip(self._planned, cut, strict=True):
            by_position = dict(zip([*self._for_gpu, *self._for_cpu], gpu_rows + cpu_rows, strict=True))
            merged.append([by_position[position] for position in range(len(by_position))])
        return merged

    def _plan(self, packer: FilePacker, contents: Sequence[bytes | None]) -> bool:
        taken = packer.take(contents, self._max_pixels, self._run.shrinks)
        jpegs = {number: file for number, file in enumerate(taken) if isinstance(file, Jpeg)}
        reasons = {number: file for number, file in enumerate(taken) if isinstance(file, str)}
        self._for_gpu = list(jpegs)
        self._for_cpu = list(reasons)
        self._reasons = list(reasons.values())
        if jpegs:
            planned = self._run.part(self._for_gpu).plan(list(jpegs.values()), packer.pin)
            if planned is None:
                return False
            self._planned = planned
        return True

    def _cut_files(self, encoded: list[Encoded]) -> bool:
        run = self._run.part(self._for_cpu)
        sizes = [image.size for image in encoded]
        shrinks = run.shrinks(sizes)
        count_record_images(sizes, shrinks)
        left = run.cut_from_files(encoded, shrinks)
        if not left:
            return True
        run = run.part(left)
        views = run.views([sizes[number] for number in left])
        if views is not None:
            run.cut([(encoded[number], shrinks[number], its) for number, its in zip(left, views, strict=True)], views)
        return views is not None
