"""Read, decode and transform the images of an ``ImageRecords``: one at a time, or a run of rows in the kernel."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._utils.batch_reader import BatchBuffer, Size
from lit_prefetch._utils.daemon_threads import map_ahead
from lit_prefetch._utils.errors import DataError
from lit_prefetch._utils.shares import checked_index
from lit_prefetch._utils.traits import BUILT_IN, has_trait
from lit_prefetch.datasets._base import Transform
from lit_prefetch.datasets._images.cached_files import CachedFiles
from lit_prefetch.datasets._images.files import ImageFiles
from lit_prefetch.datasets._images.run import RunReader
from lit_prefetch.datasets.records import Place, Records, ShardRecords
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.triton.inputs import Jpeg
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._cache.pictures import CachedPicture
from lit_prefetch.images._context import count_jpeg_seconds, count_record_images
from lit_prefetch.images._deferred.file_packer import NEEDS_PIXELS, FilePacker, PlannedPicture
from lit_prefetch.images._fusing.steps import transformed
from lit_prefetch.images.crop_run import CropRun
from lit_prefetch.images.decode import Encoded, is_jpeg
from lit_prefetch.images.fused import unfused
from lit_prefetch.images.multi_view import Views, only_chooses_views, plain_crops
from lit_prefetch.images.picture import Picture, reduction_for
from lit_prefetch.images.view import whole_view

_SIZE_THREADS = 8
_SIZES_AT_ONCE = 16


@dataclass(slots=True)
class ImageReader:
    """A view of a dataset's parts as they are now. Make a new one for each use."""

    records: Records
    # The dataset's length, which a subclass may have made less than that of its records.
    count: int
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

    @property
    def can_send_files(self) -> bool:
        """Whether a sample can hold rows that stand for a file's views, in place of their tensors."""
        return self.reads_images and (self.transform is None or only_chooses_views(unfused(self.transform)))

    def sample(self, index: int, packer: FilePacker | None = None) -> Any:
        """With a ``packer``, only collation may see the sample."""
        index = checked_index(index, self.count)
        if not self.reads_images:
            return self.records.label(index)
        if packer is not None and not self.can_send_files:
            sample = self.sample(index)
            packer.count_on_cpu([NEEDS_PIXELS])
            return sample
        if self.cache is None:
            return self._sample_from_file(index, packer)
        return self._sample_from_cache(index, packer, self.cache)

    def take_files(self, rows: dict[int, int], packer: FilePacker) -> dict[int, Callable[[], Any]]:
        """Read local files together. ``rows`` maps each row to its index.

        Return, for each row whose file the GPU will decode, the function that draws its views and gives its sample.
        """
        runs_users_code = self.own_path is not None or not has_trait(self.records, BUILT_IN)
        if runs_users_code or self.cache is not None or not self.can_send_files:
            return {}
        indices = [checked_index(index, self.count) for index in rows.values()]
        if self.records.spans(indices):  # They are remote.
            return {}
        files = ImageFiles(self.records, None, self.max_pixels, names_files=False)
        sources, labels = files.sources(indices)
        taken = packer.take(files.read(sources), self.max_pixels, self._shrinks)
        return {
            row: partial(self._transformed, PlannedPicture(file), label)
            for row, file, label in zip(rows, taken, labels, strict=True)
            if isinstance(file, Jpeg)
        }

    def _sample_from_file(self, index: int, packer: FilePacker | None) -> Any:
        files = ImageFiles(self.records, self.own_path, self.max_pixels, names_files=True)
        sources, (label,) = files.sources([index])
        contents = files.read(sources)
        taken = None if packer is None else packer.take(contents, self.max_pixels, self._shrinks)[0]
        if isinstance(taken, Jpeg):
            return self._transformed(PlannedPicture(taken), label)
        (encoded,) = files.parse([index], contents)
        shrink = reduction_for(self.transform, encoded.size)
        count_record_images([encoded.size], [shrink])
        began = time.perf_counter()
        sample = self._transformed(Picture(encoded, shrink), label)
        if is_jpeg(encoded.data):
            count_jpeg_seconds(time.perf_counter() - began)
        if packer is not None and taken is not None:
            packer.count_on_cpu([taken])
        return sample

    def _sample_from_cache(self, index: int, packer: FilePacker | None, cache: ImageCache) -> Any:
        cached_files = self._cached_files(cache, names_files=True)
        files = cached_files.find([index])
        (file,) = files
        taken = None if packer is None else packer.take(cached_files.contents(files), self.max_pixels, self._shrinks)[0]
        if isinstance(taken, Jpeg):
            cached_files.keep_contents(files)
            return self._transformed(PlannedPicture(taken), file.label)
        sample = self._transformed(CachedPicture(cache, file, reduction_for(self.transform, file.size)), file.label)
        if packer is not None and taken is not None:
            packer.count_on_cpu([taken])
        return sample

    def _shrinks(self, sizes: Sequence[Size]) -> list[int]:
        return [reduction_for(self.transform, size) for size in sizes]

    def _transformed(self, picture: Picture, label: Any) -> Any:
        if self.transform is None:
            return self._make_sample(picture.tensors([whole_view(picture.size)])[0], label)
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

    def sizes(self) -> NDArray[np.int32]:
        """Return the upright (height, width) of each image."""
        count = self.count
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

    def read_run(
        self, run: dict[int, int], key: int, position: int, buffer: BatchBuffer, packer: FilePacker | None = None
    ) -> list[Any] | None:
        """Return the samples of some rows of a batch, with their images written into ``buffer`` or left to ``packer``.

        ``run`` maps each row to its index. Return ``None`` unless the transform is plain crops that give every row the
        same sizes.
        """
        crops = plain_crops(self.transform)
        if crops is None:
            return None
        count = self.count
        indices = [n if type(n) is int and 0 <= n < count else checked_index(n, count) for n in run.values()]
        reader = RunReader(CropRun(list(run), crops, key, position, buffer), packer, self.max_pixels)
        if self.cache is None:
            labels = reader.read(indices, ImageFiles(self.records, self.own_path, self.max_pixels, names_files=False))
        else:
            labels = reader.read_cached(indices, self._cached_files(self.cache, names_files=False), self.cache)
        if labels is None:
            return None
        rows = reader.finish()
        images = map(list, zip(*rows, strict=True)) if isinstance(self.transform, Views) else rows[0]
        if self.gives_dicts:
            return list(map(self._make_sample, images, labels))
        return list(zip(images, labels, strict=True))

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
