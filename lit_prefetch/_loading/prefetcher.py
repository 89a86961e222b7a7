"""``Prefetcher``: any loader, read ahead and delivered on the device."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import torch

from lit_prefetch._core.cuda import on_device
from lit_prefetch._core.transfer import Transfer, Transform, resolve_device
from lit_prefetch._loading.device_transforms import STAGES, DeviceTransform, transforms_by_stage
from lit_prefetch._loading.epochs import source_of
from lit_prefetch._loading.loader_datasets import share_caches
from lit_prefetch._loading.passes import Chain, Pass
from lit_prefetch._loading.pipeline import Depths, PipelineOptions
from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import Binding, PassRequest
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch.images._fusing.packing import expand
from lit_prefetch.images.cache import ImageCache, cache_from


class _PrefetcherPass(Pass):
    """It runs with the device current, because a DataLoader's pin thread takes the device that is current."""

    def __init__(self, reader: Reader, device: torch.device) -> None:
        self._reader = reader
        self._device = device
        with on_device(device):
            super().__init__(reader)

    def __next__(self) -> Any:
        with on_device(self._device):
            return super().__next__()

    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain:
        reader = self._reader
        if self._device.type != "cpu":
            reader.source.bind(Binding(device=self._device))
        request = PassRequest(
            reader.source.resumable().begin_pass(),
            stays_packed=reader.stays_packed,
            inline=reader.options.depths.host == 0,
            iterator=own_iterator,
        )
        read_ahead = ReadAhead(reader, request)
        return Chain(read_ahead, read_ahead)


class Prefetcher:
    """Wraps any loader, and yields its batches already on ``device``.

    It has the loader's length and attributes, and can be iterated again. A ``state_dict`` counts the
    batches that were handed over, not those read ahead.

    Args:
        iterable: A ``DataLoader``, a ``Loader`` or any other iterable of batches.
        device: The default is the current accelerator, or the CPU.
        depth: The most batches held on the host. ``None`` sets no bound, and 0 reads inline.
        device_depth: The most batches held on the device.
        device_transform: A function of the batch, run after the copy and on its stream; or a dict of them by stage,
            of which ``stage`` picks one.
        stage: One of train, val, test and predict.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
        fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
        cache: Keep decoded images in memory, up to a size for each node such as ``"8GB"``. ``"auto"`` is half of
            the available memory. No byte changes.
    """

    reads_ahead = True

    def __init__(
        self,
        iterable: Iterable[Any],
        device: torch.device | str | int | None = None,
        *,
        depth: int | None = 4,
        device_depth: int = 2,
        device_transform: DeviceTransform = None,
        stage: str = "train",
        timeout: float | None = None,
        fuse: bool = True,
        cache: int | str | None = None,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"Prefetcher needs an iterable, not {type(iterable).__name__}")
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        self._loader = iterable
        self._source = source_of(iterable)
        self._depths = Depths(depth, device_depth, timeout)
        self.device = resolve_device(device)
        self._fuse = fuse
        self._prefetch_cache = cache_from(cache)
        self._transform = transforms_by_stage(device_transform)[stage]
        stays_packed = fuse and self.device.type == "cuda"
        transfer = Transfer(self.device, self._transform, expand if stays_packed else None, stage)
        self._reader = Reader(self._source, PipelineOptions(self._source.name, self._depths, transfer), stays_packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._loader, self.device, self._depths, self._transform, self._fuse, self._prefetch_cache)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        found = getattr(self._loader, name)
        # These two are not methods, so that we have them only if the loader does.
        if name == "state_dict":
            return self._source.resumable().state_dict
        if name == "load_state_dict":
            return self._load_state_dict
        return found

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        share_caches(self._loader, self._prefetch_cache)
        self._source.bind(Binding(fuse=self._fuse, cache=self._prefetch_cache))
        return _PrefetcherPass(self._reader, self.device)

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        self._reader.close()

    def _load_state_dict(self, state: object) -> None:
        self.close()
        self._source.resumable().load_state_dict(state)


def _rebuilt(
    loader: Iterable[Any],
    device: torch.device,
    depths: Depths,
    transform: Transform | None,
    fuse: bool,
    cache: ImageCache | None = None,
) -> Prefetcher:
    prefetcher = Prefetcher(
        loader,
        device,
        depth=depths.host,
        device_depth=depths.device,
        device_transform=transform,
        timeout=depths.timeout,
        fuse=fuse,
    )
    prefetcher._prefetch_cache = cache
    return prefetcher
