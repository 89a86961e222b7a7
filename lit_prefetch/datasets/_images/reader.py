"""Read, decode and transform the images of an ``ImageRecords``: one at a time, or a run of rows in the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.batch_buffer import BatchBuffer
from lit_prefetch._core.daemon_threads import map_ahead
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.sample import end_phase
from lit_prefetch._core.traits import BUILT_IN, has_trait
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch.datasets._base import Transform, checked_index
from lit_prefetch.datasets._images.cached_files import CachedFiles
from lit_prefetch.datasets._images.files import ImageFiles
from lit_prefetch.datasets.records import Place, Records, ShardRecords
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._caching.pictures import CachedPicture
from lit_prefetch.images._context import count_record_images
from lit_prefetch.images._fusing.pictures import transformed
from lit_prefetch.images.cache import ImageCache
from lit_prefetch.images.crop_run import CropRun
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.fused import unfused
from lit_prefetch.images.multi_view import Views, plain_crops
from lit_prefetch.images.picture import Picture, as_tensor, reduction_for

_SIZE_THREADS = 8
_SIZES_AT_ONCE = 16


@dataclass(slots=True)
class ImageReader:
    """A view of a dataset's parts as they are now. Make a new one for each use."""

    records: Records
    cache: ImageCache | None
    # Given if the cache is the dataset's own. It tells these records from any others that the dataset had.
    records_token: str | None
    transform: Transform | None
    # A subclass's own `sample_path`, which then decides which file is read.
    own_path: Callable[[int], str] | None
    # Whether a sample is the label's dict, with the image added if there is a transform.
    gives_dicts: bool
    max_pixels: int

    @property
    def reads_images(self) -> bool:
        return self.transform is not None or not self.gives_dicts

    def sample(self, index: int) -> Any:
        """``index`` must be in range, and not negative."""
        if not self.reads_images:
            return self.records.label(index)
        if self.cache is None:
            encoded, label = self.encoded(index)
            shrink = reduction_for(self.transform, encoded.size)
            count_record_images([encoded.size], [shrink])
            picture = Picture(encoded, shrink)
        else:
            (file,) = self._cached_files(self.cache, names_files=True).find([index])
            label = file.label
            picture = CachedPicture(self.cache, file, reduction_for(self.transform, file.size))
        if self.transform is None:
            return self._make_sample(as_tensor(picture.pixels()), label)
        return self._make_sample(transformed(unfused(self.transform), picture), label)

    def encoded(self, index: int) -> tuple[Encoded, Any]:
        """Return a record's image file and its label."""
        files = ImageFiles(self.records, self.own_path, self.max_pixels, names_files=True)
        sources, (label,) = files.sources([index])
        (encoded,) = files.parse([index], files.read(sources))
        return encoded, label

    def prefetch(self, indices: Sequence[int]) -> None:
        """Start the remote reads of these samples."""
        spans = self.records.spans(indices) if self.reads_images else []
        if spans and self.cache is not None:
            spans = self._cached_files(self.cache, names_files=False).missing_spans(indices, spans)
        if spans:
            self.records.store.read_ahead(spans)

    def sizes(self, count: int) -> NDArray[np.int32]:
        """Return the upright (height, width) of the first ``count`` images."""
        sizes = np.ones((count, 2), np.int32)

        def fill(start: int) -> None:
            for index in range(start, min(count, start + _SIZES_AT_ONCE)):
                try:
                    sizes[index] = self.encoded(index)[0].size
                except StorageError:
                    raise
                except (DataError, OSError):
                    continue  # It is reported, or replaced, when it is loaded.

        list(map_ahead(fill, range(0, count, _SIZES_AT_ONCE), _SIZE_THREADS, 4 * _SIZE_THREADS))
        return sizes

    def reads_runs_natively(self) -> bool:
        return cpu_backend().decodes_regions and plain_crops(self.transform) is not None

    def read_run(self, run: dict[int, int], key: int, position: int, buffer: BatchBuffer) -> list[Any] | None:
        """Return the samples of some rows of a batch, with their images written into ``buffer``.

        ``run`` maps each row to its index. The kernel reads, parses and cuts the files in one call each.
        Return ``None`` unless the transform is plain crops that give every row the same sizes.
        """
        crops = plain_crops(self.transform)
        if crops is None:
            return None
        count = len(self.records)
        indices = [n if type(n) is int and 0 <= n < count else checked_index(n, count) for n in run.values()]
        plan = CropRun(list(run), crops, key, position, buffer)
        labels = self._cut_files(plan, indices) if self.cache is None else self._cut_cached(plan, indices, self.cache)
        if labels is None:
            return None
        end_phase("decode")
        rows = [buffer.rows(number, plan.rows) for number in range(len(crops))]
        images = map(list, zip(*rows, strict=True)) if isinstance(self.transform, Views) else rows[0]
        if self.gives_dicts:
            return list(map(self._make_sample, images, labels))
        return list(zip(images, labels, strict=True))

    def _cut_files(self, run: CropRun, indices: list[int]) -> list[Any] | None:
        """Return the labels, or ``None`` if the views differ in size."""
        files = ImageFiles(self.records, self.own_path, self.max_pixels, names_files=False)
        sources, labels = files.sources(indices)
        encoded = files.parse(indices, files.read(sources))
        sizes = [image.size for image in encoded]
        shrinks = run.shrinks(sizes)
        count_record_images(sizes, shrinks)
        left = run.cut_from_files(encoded, shrinks)
        if not left:
            return labels
        run = run.part(left)
        views = run.views([sizes[number] for number in left])
        if views is None:
            return None
        run.cut([(encoded[number], shrinks[number], its) for number, its in zip(left, views, strict=True)], views)
        return labels

    def _cut_cached(self, run: CropRun, indices: list[int], cache: ImageCache) -> list[Any] | None:
        cached_files = self._cached_files(cache, names_files=False)
        files = cached_files.find(indices)
        labels = [file.label for file in files]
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

    def _cached_files(self, cache: ImageCache, names_files: bool) -> CachedFiles:
        records = self.records
        files = ImageFiles(records, self.own_path, self.max_pixels, names_files)
        if has_trait(records, BUILT_IN):
            return CachedFiles(cache, files, records.places if isinstance(records, ShardRecords) else None)
        # A user's records that have a `label` of their own are made to be cached by their number.
        if self.records_token is not None and type(records).label is not Records.label:
            return CachedFiles(cache, files, self._numbered_places)
        return CachedFiles(cache, files, None)

    def _numbered_places(self, indices: Sequence[int]) -> list[Place]:
        return [("", f"{self.records_token}/{index}") for index in indices]

    def _make_sample(self, image: object, label: Any) -> Any:
        return {**label, "image": image} if self.gives_dicts else (image, label)
