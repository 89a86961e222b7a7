"""``DaliTFRecords``: TFRecord images, decoded and augmented by DALI.

DALI's own reader checks no CRC, reads no gzip and cannot seek. So the records, their order and their
crops come from a ``Loader``, and sharding, length and resume are exactly its own.
"""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters.dali_internals import dali
from lit_prefetch._loader.dataset_source import DatasetSource
from lit_prefetch._loader.loader import Loader
from lit_prefetch._prefetch.source import Capabilities, Item, PassRequest
from lit_prefetch._prefetch.transfer import resolve_device
from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.iterators import close
from lit_prefetch._utils.keys import Indices, derive
from lit_prefetch._utils.limits import auto_workers
from lit_prefetch._utils.traits import Forwarded
from lit_prefetch.dali.pipeline import DecodePipeline, Graph, Recipe
from lit_prefetch.datasets._patterns import Files
from lit_prefetch.datasets.tfrecords import TFRecordImages
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images.crops import Crop
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.view import View, upright
from lit_prefetch.samplers import MultiLevel, Sequential, Shuffle


class _Buffered(MultiLevel):
    """Mixes ``size`` records at a time, from runs all over the data, so that reads stay near each other."""

    def __init__(self, size: int) -> None:
        super().__init__(files_at_once=min(size, 32))
        self.size = size

    def _counts(self, dataset: Indexed) -> Indices:
        return np.diff(np.append(np.arange(0, len(dataset), self.size // self.files_at_once), len(dataset)))


class _Records(TFRecordImages):
    """What the pipeline is fed for each record."""

    def __getitem__(self, index: int) -> Any:
        data, label = cast(tuple[bytes, int], self._current_records()[index])
        encoded = Encoded(data, self.sample_path(index))
        crop = self.transform
        size = encoded.size
        if isinstance(crop, Crop) and not encoded.is_plain_jpeg():
            # DALI drops alpha, reads no GIF and names no record in an error. So it gets our pixels.
            file = io.BytesIO()
            Image.fromarray(upright(encoded.decode().pixels, encoded.orientation)).save(file, "BMP")
            data = file.getvalue()
        view = crop.views(size)[0] if isinstance(crop, Crop) else View(0, 0, *size, size, size)
        sizes = np.array([view.scaled, view.window, view.size], np.float32)
        box = np.array([(view.top, view.left), (view.height, view.width)], np.int32)
        return (np.frombuffer(data, np.uint8), np.array(label, np.int64), *box, *sizes, np.array(view.flip, np.int32))

    def check(self, index: int) -> None:
        """Raises the error, with the record's name, that ``TFRecordImages`` would."""
        self._image_reader().encoded(index)[0].decode()


def _columns(samples: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]


class _DecodingSource(DatasetSource):
    num_threads: int | None = None
    _idle: DecodePipeline | None = None

    def __init__(self, plain: DatasetSource, normalize: Normalize | None, graph: Graph | None) -> None:
        super().__init__(plain.settings, plain.seed_and_ranks)
        self.name = "DaliTFRecords"
        self._normalize = normalize
        self._graph = graph

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_idle": None}

    def capabilities(self) -> Capabilities:
        return replace(super().capabilities(), inline_reason="DALI reads ahead by itself")

    def watch_data(self, transform: object) -> None:
        return None  # DALI reads ahead by itself, and is not given an early pass.

    def close(self) -> None:
        super().close()
        self._idle = None

    def _recipe(self) -> Recipe:
        settings = self.settings
        binding = self.seed_and_ranks.binding
        threads = self.num_threads or auto_workers(binding.local_ranks)
        device = resolve_device(settings.device or binding.device)
        interpolation = getattr(settings.dataset.transform, "interpolation", "bilinear")
        return Recipe(settings.batch_size or 1, threads, device, self._normalize, self._graph, interpolation)

    def open(self, request: PassRequest) -> Iterator[Item]:
        records = super().open(request)
        recipe = self._recipe()
        pipeline = self._idle
        self._idle = None
        if pipeline is None or pipeline.recipe != recipe:
            cursor = request.cursor
            seed = derive(
                self.seed_and_ranks.seed, str(cursor.epoch), str(cursor.lap), str(cursor.step), self.seed_and_ranks.rank
            )
            pipeline = DecodePipeline(recipe, seed)
        try:
            yield from pipeline.run(records)
        except GeneratorExit:
            pipeline.drain()
        except RuntimeError:
            for index in pipeline.under_way():
                self.settings.dataset.check(index)
            raise
        finally:
            close(records)
        if recipe.graph is None:  # A user's graph draws inside DALI, and is seeded anew for each pass.
            self._idle = pipeline


class DaliTFRecords(Loader):
    """``[images, labels]`` batches as from ``TFRecordImages``, decoded on the GPU where there is one.

    Records, order and crops come from a ``Loader``, because DALI's reader checks no CRC, reads no gzip and cannot seek.
    After a resume in mid-epoch, the random operators of a ``graph`` draw other numbers.

    Args:
        files: As in ``TFRecordImages``.
        transform: A ``RandomResizedCrop`` or a ``CenterCrop``, which DALI carries out.
        batch_size: As in ``Loader``.
        normalize: Applied in DALI. Without it the images are uint8.
        graph: In place of those two, a function ``graph(encoded, labels, decoder_device)`` of DALI nodes. It returns
            the images, or a tuple of all outputs.
        num_threads: DALI's CPU threads. The default is this rank's share of the CPUs.
        shuffle: As in ``Loader``.
        shuffle_buffer: Mix only so many records at a time. The default is a shuffle of them all.
        sampler: In place of ``shuffle``.
        seed: As in ``Loader``.
        label_offset: As in ``TFRecordImages``.
        image_key: As in ``TFRecordImages``.
        label_key: As in ``TFRecordImages``.
        last_batch: ``"partial"`` keeps a short last batch, and ``"drop"`` drops it.
        max_bad_samples: As in ``Loader``.
        rank: As in ``Loader``.
        world_size: As in ``Loader``.
        device: The default is the trainer's, or else the current GPU or the CPU.
    """

    num_threads = Forwarded[int | None]("_source")

    def __init__(
        self,
        files: Files,
        transform: RandomResizedCrop | CenterCrop | None = None,
        *,
        batch_size: int = 32,
        normalize: Normalize | None = None,
        graph: Graph | None = None,
        num_threads: int | None = None,
        shuffle: bool = False,
        shuffle_buffer: int | None = None,
        sampler: object = None,
        seed: int | None = None,
        label_offset: int = 0,
        image_key: str = "image/encoded",
        label_key: str | None = "image/class/label",
        last_batch: str = "partial",
        max_bad_samples: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        dali()
        standard = type(transform) in (RandomResizedCrop, CenterCrop)
        if not (standard if graph is None else transform is None and normalize is None):
            raise ValueError("pass a RandomResizedCrop or a CenterCrop, or else a graph with no transform or normalize")
        if last_batch not in ("partial", "drop"):
            raise ValueError(f"last_batch must be 'partial' or 'drop', not {last_batch!r}")
        if sampler is not None and (shuffle or shuffle_buffer is not None):
            raise ValueError("pass a sampler or shuffle, not both")
        if shuffle:
            sampler = Shuffle() if shuffle_buffer is None else _Buffered(check_int("shuffle_buffer", shuffle_buffer))
        super().__init__(
            _Records(files, transform, label_offset, image_key=image_key, label_key=label_key),
            batch_size,
            sampler=Sequential() if sampler is None else sampler,
            num_workers=1,
            worker_type="thread",
            collate_fn=_columns,
            drop_last=last_batch == "drop",
            seed=seed,
            rank=rank,
            world_size=world_size,
            max_bad_samples=max_bad_samples,
            device=device,
        )
        self._source = _DecodingSource(self._source, normalize, graph)
        self.num_threads = None if num_threads is None else check_int("num_threads", num_threads)
