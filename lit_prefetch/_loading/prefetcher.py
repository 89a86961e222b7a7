"""``Prefetcher``: any loader, read ahead and delivered on the device."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import torch

from lit_prefetch._adapters import fabric_internals
from lit_prefetch._adapters.fabric_internals import Fabric
from lit_prefetch._core.cuda import on_device
from lit_prefetch._core.errors import check_bool, log
from lit_prefetch._core.transfer import Transfer, Transform, resolve_device
from lit_prefetch._loading.device_transforms import STAGES, DeviceTransform, transforms_by_stage
from lit_prefetch._loading.epochs import source_of
from lit_prefetch._loading.loader_datasets import share_caches
from lit_prefetch._loading.passes import Chain, Pass
from lit_prefetch._loading.pipeline import Depths, PipelineOptions
from lit_prefetch._loading.prefetcher_state import PrefetcherState
from lit_prefetch._loading.read_ahead import ReadAhead
from lit_prefetch._loading.reader import Reader
from lit_prefetch._loading.receivers import check_decode, choose_reception
from lit_prefetch._sources.base import BatchSource, Binding, PassRequest
from lit_prefetch._sources.cursor_source import CursorSource
from lit_prefetch._sources.own_iterator import OwnIterator
from lit_prefetch.images.cache import ImageCache, cache_from


class _PrefetcherPass(Pass):
    """It runs with the device current, because a DataLoader's pin thread takes the device that is current."""

    def __init__(self, reader: Reader, device: torch.device, state: PrefetcherState) -> None:
        self._reader = reader
        self._device = device
        self._state = state
        with on_device(device), state.starting_pass():
            super().__init__(reader)
        state.follow(self._own_iterator)

    def __next__(self) -> Any:
        was_open = not self._is_closed
        try:
            with on_device(self._device):
                return super().__next__()
        except StopIteration:
            if was_open:
                self._state.note_end()
            raise

    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain:
        reader = self._reader
        if self._device.type != "cpu":
            reader.source.bind(Binding(device=self._device))
        request = PassRequest(reader.source.resumable().begin_pass(), iterator=own_iterator)
        read_ahead = ReadAhead(reader, request)
        return Chain(map(self._state.count, read_ahead), read_ahead)


class Prefetcher:
    """Wraps any loader, and yields its batches already on ``device``.

    It has the loader's length and attributes, and can be iterated again. It has ``state_dict`` and
    ``load_state_dict`` if the loader does, and with ``fabric`` or ``resume``. A state counts the batches that were
    handed over, not those read ahead.

    Args:
        iterable: A ``DataLoader``, a ``Loader`` or any other iterable of batches.
        device: The default is Fabric's device, or else the current accelerator, or the CPU.
        depth: The most batches held on the host. ``None`` sets no bound, and 0 reads inline.
        device_depth: The most batches held on the device.
        device_transform: A function of the batch, run after the copy and on its stream; or a dict of them by stage,
            of which ``stage`` picks one.
        stage: One of train, val, test and predict.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
        fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
        cache: Keep decoded images in memory, up to a size for each node such as ``"8GB"``. ``"auto"`` is half of
            the available memory. No byte changes.
        fabric: A launched ``lightning.Fabric``. The loader is sharded as by ``setup_dataloaders``, and each pass takes
            the next epoch.
        resume: Whether the state holds all that it takes to go on with an unbroken run's batches and random draws,
            for any loader. Loading it sets the process's generators too.
        decode: ``"gpu"`` decodes and resizes the JPEG files of our image datasets on the GPU. No byte changes.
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
        fabric: Fabric | None = None,
        resume: bool = False,
        decode: str = "cpu",
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"Prefetcher needs an iterable, not {type(iterable).__name__}")
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        check_bool("resume", resume)
        if fabric is not None:
            fabric_internals.check(fabric)
            iterable = fabric_internals.set_up(fabric, iterable)
            device = fabric.device if device is None else device
        self._prefetch_fabric = fabric
        self._loader = iterable
        self._source = source_of(iterable)
        if fabric is not None:
            _take_ranks(self._source, fabric)
        self._depths = Depths(depth, device_depth, timeout)
        self.device = resolve_device(device)
        self._fuse = fuse
        self._prefetch_cache = cache_from(cache)
        self._transform = transforms_by_stage(device_transform)[stage]
        self._prefetch_decode = check_decode(decode)
        reception = choose_reception(self._source, self.device, self._prefetch_decode)
        if reception.obstacle is not None:
            log.warning(reception.message())
        transfer = Transfer(self.device, self._transform, stage, receiver=reception.receiver)
        options = PipelineOptions(self._source.name, self._depths, transfer, device=self.device)
        self._reader = Reader(self._source, options, reception.receiver)
        self._prefetch_state = PrefetcherState(self._reader, self.device, fabric, resume)
        # Checkpointing code looks for these two without `__getattr__`, and a stateless loader must not have them.
        for name in ("state_dict", "load_state_dict"):
            if self._prefetch_state.exists and not hasattr(type(self), name):
                setattr(self, name, getattr(self._prefetch_state, name))

    def __reduce__(self) -> tuple[Any, ...]:
        loading = (self._loader, self.device, self._depths, self._transform, self._fuse, self._prefetch_cache)
        state = self._prefetch_state
        return _rebuilt, (*loading, self._prefetch_fabric, state.resume, state.next_epoch, self._prefetch_decode)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __delattr__(self, name: str) -> None:
        # Lightning deletes the iterator that it has found on a loader.
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self._loader, name)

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
        self._source.bind(Binding(fuse=self._fuse, cache=self._prefetch_cache, receiver=self._reader.receiver))
        if self._prefetch_state.goes_on_from_last_batch:
            # Finish that pass here, so that the caller gets the next epoch, as from a `Loader`.
            next(_PrefetcherPass(self._reader, self.device, self._prefetch_state), None)
        return _PrefetcherPass(self._reader, self.device, self._prefetch_state)

    def close(self) -> None:
        """End every pass and its threads. The loader can be iterated again."""
        self._reader.close()


def _take_ranks(source: BatchSource, fabric: Fabric) -> None:
    ranks = fabric_internals.data_ranks(fabric)
    source.bind(Binding(ranks=ranks, local_ranks=fabric_internals.local_ranks(fabric)))
    if isinstance(source, CursorSource) and fabric.world_size > 1:
        coordinates = source.coordinates
        if coordinates.given_seed is None and coordinates.binding.seed is None:
            # Scripts often add the rank to the global seed, and ranks must shuffle alike.
            source.bind(Binding(seed=fabric.broadcast(coordinates.seed)))


def _rebuilt(
    loader: Iterable[Any],
    device: torch.device,
    depths: Depths,
    transform: Transform | None,
    fuse: bool,
    cache: ImageCache | None = None,
    fabric: Fabric | None = None,
    resume: bool = False,
    next_epoch: int = 0,
    decode: str = "cpu",
) -> Prefetcher:
    prefetcher = Prefetcher(
        loader,
        device,
        depth=depths.host,
        device_depth=depths.device,
        device_transform=transform,
        timeout=depths.timeout,
        fuse=fuse,
        fabric=fabric,
        resume=resume,
        decode=decode,
    )
    prefetcher._prefetch_state.next_epoch = next_epoch
    prefetcher._prefetch_cache = cache
    return prefetcher
