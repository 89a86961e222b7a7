"""``ImageRecords``: the one image dataset. Folders, index files and shards differ only in their records."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.batch_buffer import BatchBuffer, Block, Row
from lit_prefetch._core.errors import DataError, parse_bytes
from lit_prefetch._core.sample import Indexed, Size, enter_sample, mark_phase
from lit_prefetch._core.traits import TraitOf
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.secrets import shown
from lit_prefetch.datasets.base import BuiltIn, Transform, checked_index
from lit_prefetch.datasets.reading import read_many
from lit_prefetch.datasets.records import AnySequence, Records
from lit_prefetch.images._fusing.pictures import transformed
from lit_prefetch.images._kernel.choice import decoder, library
from lit_prefetch.images.cache import ImageCache
from lit_prefetch.images.decode import Decoded, Encoded, read_headers
from lit_prefetch.images.fused import unfused
from lit_prefetch.images.multi_view import Views, plain_crops
from lit_prefetch.images.picture import Cut, Picture, PictureTransform, as_tensor, cut, reduction_for
from lit_prefetch.images.view import check_view


class ImageRecords(BuiltIn):
    """``(image, label)`` for each record. An ``ImageTransform`` takes the tuned path; others get a Pillow image.

    Args:
        records: A ``Records``, or any sequence of ``(bytes or path, label)``.
        transform: Without one, the image is a uint8 tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"``.
    """

    thread_safe = TraitOf("records", "transform")
    known_code = TraitOf("records", "transform")
    _image_is_optional = False

    def __init__(self, records: Indexed, transform: Transform | None = None, *, cache: int | str | None = None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        self.records = records if isinstance(records, Records) else AnySequence(records)
        self.transform = transform
        self.cache = None if cache is None else ImageCache(parse_bytes("cache", cache), len(self.records))
        library()  # Checked now, so that forked workers inherit the result.

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        return self.load(index)

    def load(self, index: int, defer: bool = False) -> Any:
        """The sample at ``index``. ``defer`` is accepted and ignored."""
        index = checked_index(index, len(self))
        if self.transform is None and self._image_is_optional:
            return self.records.label(index)
        reduction = partial(reduction_for, self.transform)
        if (image := self._cached(index, reduction)) is None:
            encoded, label = self._read(index)
            picture = Picture(*self._kept(index, encoded, reduction))
        else:
            picture, label = Picture(image, image.shrink), self.records.label(index)
        if self.transform is None:
            return self._sample(as_tensor(picture.pixels()), label)
        return self._sample(transformed(unfused(self.transform), picture), label)

    def _sample(self, image: object, label: Any) -> Any:
        return image, label

    def _cached(self, index: int, reduction: Callable[[Size], int]) -> Decoded | None:
        image = None if self.cache is None else self.cache.get(index)
        return image if image is not None and image.shrink == reduction(image.size) else None

    def _kept(self, index: int, encoded: Encoded, reduction: Callable[[Size], int]) -> tuple[Encoded | Decoded, int]:
        """The image, decoded whole if the cache takes it; and its reduction."""
        shrink = reduction(encoded.size)
        if self.cache is None or not self.cache.wants(index, 3 * encoded.size[0] * encoded.size[1] // shrink**2):
            return encoded, shrink
        self.cache.put(index, image := encoded.decode(shrink))
        return image, shrink

    @property
    def loads_in_runs(self) -> bool:
        return decoder() is not None and plain_crops(self.transform) is not None

    def load_run(self, run: dict[int, int], key: int, position: int, buffer: BatchBuffer) -> list[Any] | None:
        """For a loader: the samples of some rows of a batch, by index, with their images written into ``buffer``.

        The kernel reads, parses and cuts them in one call each. Gives ``None`` unless the transform is plain crops.
        """
        if (crops := plain_crops(self.transform)) is None:
            return None
        count, reduction = len(self), cast(PictureTransform, self.transform).reduction
        indices = [n if type(n) is int and 0 <= n < count else checked_index(n, count) for n in run.values()]
        hits = [None] * len(indices) if self.cache is None else [self._cached(index, reduction) for index in indices]
        records = self.records.many([index for index, hit in zip(indices, hits, strict=True) if hit is None])
        contents = iter(
            read_many(self.records.store, [(source, 0, None) for source, _ in records if isinstance(source, str)])
        )
        datas = [next(contents) if isinstance(source, str) else cast(bytes, source) for source, _ in records]
        mark_phase("read")
        misses = zip(datas, read_headers(datas) if datas else (), records, strict=True)
        labels = iter(self.records.labels([index for index, hit in zip(indices, hits, strict=True) if hit is not None]))
        cuts: list[Cut] = []
        samples, blocks, several = [], list[Block](), isinstance(self.transform, Views)
        for row, index, hit in zip(run, indices, hits, strict=True):
            if hit is None:
                data, header, (_, label) = next(misses)
                image, shrink = self._kept(index, Encoded(data, "", header), reduction)
            else:
                image, shrink, label = hit, hit.shrink, next(labels)
            enter_sample(key, position + row)
            views = [crop.views(image.size)[0] for crop in crops]
            if not blocks:
                for view in views:
                    check_view(view, image.size)
                blocks, sizes = [buffer.block(n, view.size) for n, view in enumerate(views)], [v.size for v in views]
            elif [view.size for view in views] != sizes:
                return None
            cuts.append((image, shrink, views, [block.pixels[row] for block in blocks]))
            samples.append(
                self._sample([Row(block, row) for block in blocks] if several else Row(blocks[0], row), label)
            )
        cut(cuts)
        mark_phase("decode")
        return samples

    @cached_property
    def image_sizes(self) -> NDArray[np.int32]:
        """Each image's upright (height, width). The first use reads every file."""
        sizes = np.ones((len(self), 2), np.int32)

        def fill(start: int) -> None:
            for index in range(start, len(self), 8):
                try:
                    sizes[index] = self._read(index)[0].size
                except StorageError:
                    raise
                except (DataError, OSError):
                    continue  # It is reported, or replaced, when it is loaded.

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fill, range(8)))
        return sizes

    def read_ahead(self, indices: Sequence[int]) -> None:
        wanted = [n for n in indices if self.cache is None or self.cache.get(n) is None]
        if not (self.transform is None and self._image_is_optional) and (spans := self.records.spans(wanted)):
            self.records.store.read_ahead(spans)

    def sample_path(self, index: int) -> str:
        return shown(self.records.where(index))

    def fingerprint(self) -> str:
        return self.records.fingerprint()

    def _read(self, index: int) -> tuple[Encoded, Any]:
        source, label = self.records[index]
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source) if type(self).sample_path is ImageRecords.sample_path else self.sample_path(index)
            name, data = shown(name), self.records.store.read(name)
        elif isinstance(source, bytes | bytearray | memoryview):
            # A user's `where` may read the record a second time.
            name, data = (
                f"record {index}" if isinstance(self.records, AnySequence) else self.sample_path(index),
                bytes(source),
            )
        else:
            raise TypeError(f"record {index} must hold an image file's bytes or path, not {type(source).__name__}")
        mark_phase("read")
        return Encoded(data, name), label
