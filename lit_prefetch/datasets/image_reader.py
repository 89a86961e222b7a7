"""Read, decode and transform the images of an ``ImageRecords``: one at a time, or a run of rows in the kernel."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.batch_buffer import BatchBuffer, Block, Row
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.sample import Size, end_phase, enter_sample
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.secrets import shown
from lit_prefetch.datasets.base import Transform, checked_index
from lit_prefetch.datasets.reading import read_many
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images._fusing.pictures import transformed
from lit_prefetch.images._kernel.choice import decoder
from lit_prefetch.images.cache import ImageCache
from lit_prefetch.images.decode import Decoded, Encoded, read_headers
from lit_prefetch.images.fused import unfused
from lit_prefetch.images.multi_view import Views, plain_crops
from lit_prefetch.images.picture import Cut, Picture, PictureTransform, as_tensor, cut, reduction_for
from lit_prefetch.images.view import check_view

# From an image's size, the factor by which it is reduced while it is decoded.
_Reduction = Callable[[Size], int]
_SIZE_THREADS = 8


@dataclass(slots=True)
class ImageReader:
    """A view of a dataset's parts as they are now. Make a new one for each use."""

    records: Records
    cache: ImageCache | None
    transform: Transform | None
    # A subclass's own `sample_path`, which then decides which file is read.
    own_path: Callable[[int], str] | None
    # Whether a sample is the label's dict, with the image added if there is a transform.
    gives_dicts: bool

    @property
    def _reads_images(self) -> bool:
        return self.transform is not None or not self.gives_dicts

    def sample(self, index: int) -> Any:
        """``index`` must be in range, and not negative."""
        if not self._reads_images:
            return self.records.label(index)
        reduction = partial(reduction_for, self.transform)
        cached = self._cached(index, reduction)
        if cached is None:
            encoded, label = self.encoded(index)
            picture = Picture(*self._offer_to_cache(index, encoded, reduction))
        else:
            label = self.records.label(index)
            picture = Picture(cached, cached.shrink)
        if self.transform is None:
            return self._make_sample(as_tensor(picture.pixels()), label)
        return self._make_sample(transformed(unfused(self.transform), picture), label)

    def encoded(self, index: int) -> tuple[Encoded, Any]:
        """Return a record's image file and its label."""
        source, label = self.records[index]
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source) if self.own_path is None else self.own_path(index)
            name = shown(path)
            data = self.records.store.read(path)
        elif isinstance(source, bytes | bytearray | memoryview):
            name = self._name_of(index)
            data = bytes(source)
        else:
            raise TypeError(f"record {index} must hold an image file's bytes or path, not {type(source).__name__}")
        end_phase("read")
        return Encoded(data, name), label

    def prefetch(self, indices: Sequence[int]) -> None:
        """Start the remote reads of these samples."""
        if not self._reads_images:
            return
        missing = [index for index in indices if self.cache is None or self.cache.get(index) is None]
        spans = self.records.spans(missing)
        if spans:
            self.records.store.read_ahead(spans)

    def sizes(self, count: int) -> NDArray[np.int32]:
        """Return the upright (height, width) of the first ``count`` images."""
        sizes = np.ones((count, 2), np.int32)

        def fill(start: int) -> None:
            for index in range(start, count, _SIZE_THREADS):
                try:
                    sizes[index] = self.encoded(index)[0].size
                except StorageError:
                    raise
                except (DataError, OSError):
                    continue  # It is reported, or replaced, when it is loaded.

        with ThreadPoolExecutor(_SIZE_THREADS) as pool:
            list(pool.map(fill, range(_SIZE_THREADS)))
        return sizes

    def reads_runs_natively(self) -> bool:
        return decoder() is not None and plain_crops(self.transform) is not None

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
        has_several_views = isinstance(self.transform, Views)
        blocks: list[Block] = []
        sizes: list[Size] = []
        cuts: list[Cut] = []
        samples = []
        for row, (image, shrink, label) in zip(run, self._images(indices), strict=True):
            enter_sample(key, position + row)
            views = [crop.views(image.size)[0] for crop in crops]
            if not blocks:
                for view in views:
                    check_view(view, image.size)
                sizes = [view.size for view in views]
                blocks = [buffer.block(number, size) for number, size in enumerate(sizes)]
            elif [view.size for view in views] != sizes:
                return None
            cuts.append((image, shrink, views, [block.pixels[row] for block in blocks]))
            rows = [Row(block, row) for block in blocks] if has_several_views else Row(blocks[0], row)
            samples.append(self._make_sample(rows, label))
        cut(cuts)
        end_phase("decode")
        return samples

    def _images(self, indices: list[int]) -> Iterator[tuple[Encoded | Decoded, int, Any]]:
        """Yield each index's image, its reduction and its label. The cache's misses are read together."""
        reduction = cast(PictureTransform, self.transform).reduction
        hits = [None] * len(indices) if self.cache is None else [self._cached(index, reduction) for index in indices]
        records = self.records.many([index for index, hit in zip(indices, hits, strict=True) if hit is None])
        spans = [(source, 0, None) for source, _ in records if isinstance(source, str)]
        from_paths = iter(read_many(self.records.store, spans))
        files = [next(from_paths) if isinstance(source, str) else cast(bytes, source) for source, _ in records]
        end_phase("read")
        misses = zip(files, read_headers(files) if files else (), records, strict=True)
        hit_indices = [index for index, hit in zip(indices, hits, strict=True) if hit is not None]
        hit_labels = iter(self.records.labels(hit_indices))
        for index, hit in zip(indices, hits, strict=True):
            if hit is None:
                data, header, (_, label) = next(misses)
                image, shrink = self._offer_to_cache(index, Encoded(data, "", header), reduction)
                yield image, shrink, label
            else:
                yield hit, hit.shrink, next(hit_labels)

    def _name_of(self, index: int) -> str:
        if isinstance(self.records, AnySequence):
            return f"record {index}"  # Its `where` would read the record a second time.
        return shown(self.records.where(index)) if self.own_path is None else self.own_path(index)

    def _make_sample(self, image: object, label: Any) -> Any:
        return {**label, "image": image} if self.gives_dicts else (image, label)

    def _cached(self, index: int, reduction: _Reduction) -> Decoded | None:
        image = None if self.cache is None else self.cache.get(index)
        return image if image is not None and image.shrink == reduction(image.size) else None

    def _offer_to_cache(self, index: int, encoded: Encoded, reduction: _Reduction) -> tuple[Encoded | Decoded, int]:
        """Return the image and its reduction. The image is decoded whole if the cache takes it."""
        shrink = reduction(encoded.size)
        height, width = encoded.size
        if self.cache is None or not self.cache.wants(index, 3 * height * width // shrink**2):
            return encoded, shrink
        image = encoded.decode(shrink)
        self.cache.put(index, image)
        return image, shrink
