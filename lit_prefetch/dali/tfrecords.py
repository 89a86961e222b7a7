"""``DaliTFRecords``: TFRecord images, decoded and augmented by DALI.

DALI's own reader checks no CRC, reads no gzip and cannot seek. So the records, their order and their
crops come from a ``Loader``, and sharding, length and resume are exactly its own.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lit_prefetch._core.closing import close
from lit_prefetch._core.cpus import auto_workers
from lit_prefetch._core.errors import whole
from lit_prefetch._core.keys import Indices, derive
from lit_prefetch._core.transfer import resolve_device
from lit_prefetch._loading.epochs import Item, Request
from lit_prefetch._loading.loader import Loader
from lit_prefetch.dali.library import dali
from lit_prefetch.dali.pipeline import DecodePipeline, Recipe
from lit_prefetch.datasets.tfrecords import Files, TFRecordImages
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images.crops import Crop
from lit_prefetch.images.decode import Encoded
from lit_prefetch.images.render import View
from lit_prefetch.samplers import MultiLevel, Sequential, Shuffle


class _Buffered(MultiLevel):
    """Mixes ``size`` records at a time, from runs all over the data, so that reads stay near each other."""

    def __init__(self, size: int) -> None:
        super().__init__(files_at_once=min(size, 32))
        self.size = size

    def _counts(self, dataset: Any) -> Indices:
        return np.diff(np.append(np.arange(0, len(dataset), self.size // self.files_at_once), len(dataset)))


class _Records(TFRecordImages):
    """What the pipeline is fed for each record."""

    def __getitem__(self, index: int) -> Any:
        data, label = self._encoded(index)
        size = Encoded(data, self.sample_path(index)).size
        crop = self.transform
        view = crop._choose(size, 1) if isinstance(crop, Crop) else View(0, 0, *size, size, size)
        sizes = np.array([view.scaled, view.window, view.size], np.float32)
        box = np.array([view[:2], view[2:4]], np.int32)
        return (np.frombuffer(data, np.uint8), np.array(label, np.int64), *box, *sizes, np.array(view.flip, np.int32))


def _columns(samples: list[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*samples, strict=True)]


class DaliTFRecords(Loader):
    """``[images, labels]`` batches as from ``TFRecordImages``, decoded on the GPU where there is one.

    Args:
        transform: A ``RandomResizedCrop`` or a ``CenterCrop``, which DALI carries out.
        normalize: Applied in DALI. Without it the images are uint8.
        graph: In place of those two, a function ``graph(encoded, labels, decoder_device)`` of DALI nodes.
            It returns the images, or a tuple of all outputs.
        num_threads: DALI's CPU threads. The default is this rank's share of the CPUs.
        shuffle_buffer: Mix only so many records at a time. The default is a shuffle of them all.
        last_batch: ``"partial"`` keeps a short last batch, and ``"drop"`` drops it.
        sampler: In place of ``shuffle``.
        device: The default is the trainer's, or else the current GPU or the CPU.
    """

    _prefetches = True

    def __init__(
        self,
        files: Files,
        transform: RandomResizedCrop | CenterCrop | None = None,
        *,
        batch_size: int = 32,
        normalize: Normalize | None = None,
        graph: Callable[[Any, Any, str], Any] | None = None,
        num_threads: int | None = None,
        shuffle: bool = False,
        shuffle_buffer: int | None = None,
        sampler: Any = None,
        seed: int | None = None,
        label_offset: int = 0,
        image_key: str = "image/encoded",
        label_key: str = "image/class/label",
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
            sampler = Shuffle() if shuffle_buffer is None else _Buffered(whole("shuffle_buffer", shuffle_buffer))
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
        self._normalize, self._graph = normalize, graph
        self._num_threads = None if num_threads is None else whole("num_threads", num_threads)

    def _forget(self) -> None:
        super()._forget()
        self._idle: DecodePipeline | None = None

    def close(self) -> None:
        super().close()
        self._idle = None

    def _recipe(self) -> Recipe:
        binding = self._binding
        device = resolve_device(self._device or (binding.device if binding else None))
        threads = self._num_threads or auto_workers(binding.local_ranks if binding else None)
        return Recipe(self.batch_size or 1, threads, device, self._normalize, self._graph)

    def _open(self, request: Request) -> Iterator[Item]:
        records, recipe = super()._open(request), self._recipe()
        pipeline, self._idle = self._idle, None
        if pipeline is None or pipeline.recipe != recipe:
            pipeline = DecodePipeline(recipe, derive(self.seed, *map(str, request.cursor[:3]), self.rank))
        try:
            yield from pipeline.run(records)
        except GeneratorExit:
            pipeline.drain()
        finally:
            close(records)
        if recipe.graph is None:  # A user's graph draws inside DALI, and is seeded anew for each pass.
            self._idle = pipeline
