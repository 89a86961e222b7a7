"""``Prefetcher``: any loader, read ahead and delivered on the device."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import FrameType
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from lit_prefetch._adapters import accelerate, fabric_internals
from lit_prefetch._adapters.fabric_internals import Fabric
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._loader.epochs import source_of
from lit_prefetch._prefetch.cuda import on_device
from lit_prefetch._prefetch.pipeline import Depths, PipelineOptions
from lit_prefetch._prefetch.reader import Chain, Pass, ReadAhead, Reader
from lit_prefetch._prefetch.source import BatchSource, Binding, Item, OwnIterator, PassRequest
from lit_prefetch._prefetch.transfer import (
    STAGES,
    DeviceTransform,
    Transfer,
    Transform,
    resolve_device,
    transforms_by_stage,
)
from lit_prefetch._report.advice import Loading
from lit_prefetch._report.plain_loop import LoopReport
from lit_prefetch._report.stats import StageStats
from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.replay import run_state
from lit_prefetch._user_loader.replay.replay import Replay, StateDict
from lit_prefetch._user_loader.replay.run_state import RankState
from lit_prefetch._user_loader.source import LazyIterator, UserSource
from lit_prefetch._utils import ranks
from lit_prefetch._utils.errors import check_bool, log, warn
from lit_prefetch._utils.iterators import followed_by
from lit_prefetch.images._cache.cache import ImageCache, cache_from
from lit_prefetch.images._datasets import caches_of, check_decode, choose_reception, share_caches

_FORMAT = "lit_prefetch.Prefetcher"


class PrefetcherState:
    """Without Fabric's epochs or ``resume`` to add, the state dict is the loader's own."""

    def __init__(self, reader: Reader, device: torch.device, fabric: Fabric | None, resume: bool) -> None:
        # The epoch of the next pass.
        self.next_epoch = 0
        self.resume = resume
        self._reader = reader
        self._source = reader.source
        self._device = device
        self._fabric = fabric
        self._is_stateful = reader.capabilities.stateful
        # Our own loaders count their epochs themselves.
        self._sets_epochs = fabric is not None and not reader.capabilities.has_cursor
        self._is_in_pass = False
        # How many batches of the latest pass were handed over.
        self._batches = 0
        # From a state dict that was saved during a pass, until the next pass begins.
        self._interrupted: StateDict | None = None
        self._generators_for_pass: States = {}
        self._exchange: ranks.RankExchange | None = None
        if resume and fabric is not None and fabric.world_size > 1:
            self._exchange = ranks.RankExchange()
        self._replay = self._source.record(device) if resume and isinstance(self._source, UserSource) else None

    @property
    def exists(self) -> bool:
        return self._is_stateful or self._sets_epochs or self.resume

    @property
    def _ranks(self) -> tuple[int, int]:
        if self._fabric is not None:
            return self._fabric.global_rank, self._fabric.world_size
        return ranks.rank_and_world_size()

    # Passes

    @property
    def goes_on_inside_pass(self) -> bool:
        """Whether the next pass is the rest of an interrupted one. A loader's own state decides for itself."""
        if isinstance(self._source, CursorSource):
            return self._source.progress.goes_on_inside_pass
        return self._interrupted is not None and self._interrupted["batches"] > 0 and not self._is_stateful

    @contextmanager
    def starting_pass(self) -> Iterator[None]:
        """Call ``iter(loader)`` inside."""
        if self._sets_epochs:
            self._source.resumable().set_epoch(self.next_epoch)
        yield
        stored = self._interrupted
        self._interrupted = None
        self.next_epoch += 1
        self._is_in_pass = True
        self._batches = 0 if stored is None else stored["batches"]
        if stored is not None:  # Nothing that the script has drawn since it loaded the state counts.
            self._process().restore(self._generators_for_pass)

    def follow(self, iterator: OwnIterator | None) -> None:
        if isinstance(self._replay, Replay) and isinstance(iterator, LazyIterator) and iterator.recording is not None:
            self._replay.follow(iterator.recording)

    def count(self, item: Item) -> Item:
        self._batches += 1
        return item

    def record_end(self) -> None:
        self._is_in_pass = False

    # The state dict

    def state_dict(self) -> Any:
        """The point after the last batch that was handed over."""
        of_loader = self._source.resumable().state_dict() if self._is_stateful else None
        if not self._sets_epochs and not self.resume:
            return of_loader
        if self._interrupted is not None:
            return self._interrupted
        return {
            "format": _FORMAT,
            "version": run_state.VERSION,
            "epoch": self.next_epoch - 1 if self._is_in_pass else self.next_epoch,
            "is_in_pass": self._is_in_pass,
            "batches": self._batches if self._is_in_pass else 0,
            "loader": of_loader,
            "random": self._random_state() if self.resume else None,
        }

    def _process(self) -> Generators:
        return Generators.of_process(self._device)

    def _random_state(self) -> StateDict:
        replay: Any = self._replay
        replayed = None if replay is None else replay.state_dict(replay.place(), is_over=not self._is_in_pass)
        own = RankState(self._process().capture(), [replayed])._asdict()
        rank, world_size = self._ranks
        states = {rank: own}
        if self._exchange is not None:
            # The ranks may end a pass after different numbers of batches.
            batches = self._batches if self._is_in_pass else None
            states = self._exchange.collect((self.next_epoch, batches), rank, own)
        return run_state.to_store(states, world_size)

    def load_state_dict(self, state_dict: Any) -> None:
        """Make the next pass go on from ``state_dict``. With ``resume`` and Fabric, all ranks must call it."""
        self._reader.close()
        self._is_in_pass = False
        self._interrupted = None
        self._generators_for_pass = {}
        if not isinstance(state_dict, dict) or state_dict.get("format") != _FORMAT:
            self._load_loaders_state(state_dict)
            self._report_missing_random_state()
            return
        run_state.check_version(state_dict)
        if state_dict["loader"] is not None:
            self._load_loaders_state(state_dict["loader"])
            if self.resume and state_dict["epoch"] and not state_dict["is_in_pass"]:
                self._finish_loaded_pass()
        self.next_epoch = state_dict["epoch"]
        goes_on = state_dict["loader"] is not None
        if self.resume and state_dict["random"] is not None:
            goes_on |= self._load_random_state(state_dict["random"])
        else:
            self._report_missing_random_state()
        if state_dict["is_in_pass"] and goes_on:
            self._interrupted = state_dict
        elif state_dict["is_in_pass"]:
            self._leave_epoch(state_dict["batches"])

    def _load_loaders_state(self, state_dict: object) -> None:
        if not self._is_stateful:
            raise ValueError(f"this state is from a loader with a state of its own, and {self._source.name} has none")
        self._source.resumable().load_state_dict(state_dict)

    def _finish_loaded_pass(self) -> None:
        """torchdata's loader would do this at its next ``iter``, with draws that the unbroken run does not make."""
        if isinstance(self._source, UserSource) and self._source.is_torchdatas:
            self._source.bind(Binding(receiver=self._reader.receiver))
            self._source.resumable().start_iterator()

    def _load_random_state(self, stored: StateDict) -> bool:
        """Return whether the loader is replayed."""
        rank, world_size = self._ranks
        gather = ranks.gather if self._exchange is not None else lambda value: [value]
        state, losses = run_state.own_state(stored, rank, world_size, gather)
        (replayed,) = state.loaders
        is_replayed = False
        if self._replay is not None and replayed is not None and self._replay.can_resume_from(replayed):
            is_replayed = True
            self._replay.resume_from(replayed)
            self._replay.start_persistent_workers()
        losses += run_state.restore_generators(self._process(), state.generators)
        self._generators_for_pass = state.generators
        if self._fabric is None or not rank:
            run_state.warn_of_losses(losses)
        return is_replayed

    def _report_missing_random_state(self) -> None:
        if self.resume:
            run_state.warn_of_losses(["the random generators, as the state was saved without resume=True"])

    def _leave_epoch(self, batches: int) -> None:
        """For a loader that cannot go on from the middle of a pass."""
        if batches == self._source.length(0):
            self.next_epoch += 1
        elif batches:
            warn(
                f"{self._source.name} has no state, so the interrupted epoch starts over. With "
                "Prefetcher(resume=True), later checkpoints go on from the next batch."
            )


class _PrefetcherPass(Pass):
    """It runs with the device current, because a DataLoader's pin thread takes the device that is current."""

    def __init__(self, reader: Reader, device: torch.device, state: PrefetcherState, waits: LoopReport) -> None:
        self._reader = reader
        self._waits = waits
        self._device = device
        self._state = state
        with on_device(device), state.starting_pass():
            super().__init__(reader)
        state.follow(self._own_iterator)

    def __next__(self) -> Any:
        with on_device(self._device):
            return super().__next__()

    def _build_chain(self, own_iterator: OwnIterator | None) -> Chain:
        reader = self._reader
        if self._device.type != "cpu":
            reader.source.bind(Binding(device=self._device))
        request = PassRequest(reader.source.resumable().begin_pass(), iterator=own_iterator)
        read_ahead = ReadAhead(reader, request)
        items = map(self._state.count, self._waits.timed(read_ahead))
        return Chain(followed_by(items, self._state.record_end), read_ahead)


class _RestOrNextEpoch(Iterator[Any]):
    """The rest of an interrupted pass. If that has no batch, it is the next epoch."""

    def __init__(self, new_pass: Callable[[], Pass]) -> None:
        self._pass = new_pass()
        self._new_pass: Callable[[], Pass] | None = new_pass

    def __next__(self) -> Any:
        new_pass = self._new_pass
        self._new_pass = None
        if new_pass is not None:
            with suppress(StopIteration):
                return next(self._pass)
            self._pass = new_pass()
        return next(self._pass)

    def close(self) -> None:
        self._new_pass = None
        self._pass.close()


class Prefetcher:
    """Wraps any loader, and yields its batches already on ``device``.

    It has the loader's length and attributes, and can be iterated again. It has ``state_dict`` and
    ``load_state_dict`` if the loader does, and with ``fabric`` or ``resume``. A state counts the batches that were
    handed over, not those read ahead. ``stats`` holds the waits of all its passes, as in ``stats.wait_fraction``.

    Args:
        iterable: A ``DataLoader``, also one that Accelerate has prepared, a ``Loader`` or any other iterable.
        device: The default is Fabric's or Accelerate's device, or else the current accelerator, or the CPU.
        depth: The most batches held on the host. ``None`` sets no bound, and 0 reads inline.
        device_depth: The most batches held on the device.
        device_transform: A function of the batch, run after the copy and on its stream; or a dict of them by stage,
            of which ``stage`` picks one.
        stage: One of train, val, test and predict.
        timeout: Seconds to wait for a batch before raising ``TimeoutError``.
        fuse: Whether to wrap Pillow's and torchvision's functions while batches load. No byte changes.
        cache: Keep decoded images and ``cached`` results in memory, up to a size for each node such as ``"8GB"``.
            ``"auto"`` is half of the available memory. No byte changes.
        fabric: A launched ``lightning.Fabric``. The loader is sharded as by ``setup_dataloaders``, and each pass takes
            the next epoch.
        resume: Whether the state holds all that it takes to go on with an unbroken run's batches and random draws,
            for any loader. Loading it sets the process's generators too.
        decode: ``"gpu"`` decodes, resizes and augments JPEG files on the GPU. No byte changes.
        report: Whether to say if data is the bottleneck: early in a loop that waits, and on ``close`` or at exit.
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
        report: bool = False,
    ) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"Prefetcher needs an iterable, not {type(iterable).__name__}")
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        check_bool("resume", resume)
        inner = accelerate.inner_loader(iterable)
        self._prefetch_is_prepared = inner is not None
        if inner is not None:
            device = _device_under_accelerate(iterable, device, has_own_state=resume or fabric is not None)
        if fabric is not None:
            fabric_internals.check(fabric)
            iterable = fabric_internals.set_up(fabric, iterable)
            device = fabric.device if device is None else device
        self._prefetch_fabric = fabric
        self._loader = iterable
        self._source = source_of(iterable if inner is None else inner)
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
        _, world_size = ranks.rank_and_world_size()
        loading = Loading(self._loader, self._source, reception, world_size)
        self._prefetch_waits = LoopReport(stage, self.device, loading, check_bool("report", report))
        if report:
            weakref.finalize(self, self._prefetch_waits.report)
        # Checkpointing code looks for these two without `__getattr__`, and a stateless loader must not have them.
        for name in ("state_dict", "load_state_dict"):
            if self._prefetch_state.exists and inner is None and not hasattr(type(self), name):
                setattr(self, name, getattr(self._prefetch_state, name))

    def __reduce__(self) -> tuple[Any, ...]:
        loading = (self._loader, self.device, self._depths, self._transform, self._fuse, self._prefetch_cache)
        state = self._prefetch_state
        options = {"decode": self._prefetch_decode, "report": self._prefetch_waits.reporter is not None}
        return _rebuilt, (*loading, self._prefetch_fabric, state.resume, state.next_epoch, options)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        self.__check_caller(inspect.currentframe())
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate goes by ``isinstance``, which asks for this."""
        self.__check_caller(inspect.currentframe())
        return type(self._loader) if vars(self).get("_prefetch_is_prepared") else type(self)

    def __check_caller(self, frame: FrameType | None) -> None:
        """Accelerate has no hook for a wrapper, and these two calls would give other data in silence."""
        caller = None if frame is None else frame.f_back
        if accelerate.is_preparing(caller) and not self._prefetch_is_prepared and isinstance(self._loader, DataLoader):
            raise TypeError(
                "Accelerate cannot shard a Prefetcher. Prepare first: Prefetcher(accelerator.prepare(loader))"
            )
        if accelerate.is_skipping(caller) and self._transform is not None:
            raise TypeError(
                "skip_first_batches would drop the device_transform. Skip first, and wrap the result: "
                "Prefetcher(skip_first_batches(loader, count), device_transform=...)"
            )

    def __delattr__(self, name: str) -> None:
        # Lightning deletes the iterator that it has found on a loader.
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self._loader, name)

    @cached_property
    def stats(self) -> StageStats:
        return self._prefetch_waits.stats

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._prefetch_is_prepared:
            return accelerate.iterate(self._loader, self.__new_pass, self._prefetch_state.state_dict)
        return self.__new_pass()

    def __new_pass(self) -> Iterator[Any]:
        share_caches(self._loader, self._prefetch_cache)
        self._prefetch_waits.cache_use.record_start(caches_of(self._loader, self._prefetch_cache))
        self._source.set_image_options(self._fuse, self._prefetch_cache)
        self._source.bind(Binding(receiver=self._reader.receiver))
        new_pass = partial(_PrefetcherPass, self._reader, self.device, self._prefetch_state, self._prefetch_waits)
        return _RestOrNextEpoch(new_pass) if self._prefetch_state.goes_on_inside_pass else new_pass()

    def close(self) -> None:
        """End every pass and its thread. The loader can be iterated again."""
        self._reader.close()
        self._prefetch_waits.report()


def _device_under_accelerate(
    prepared: object, device: torch.device | str | int | None, has_own_state: bool
) -> torch.device | str | int | None:
    if has_own_state:
        raise ValueError(
            "resume= and fabric= do not apply to a loader that Accelerate has prepared. Resume it with "
            "accelerator.save_state and use_stateful_dataloader=True, or with skip_first_batches."
        )
    own = accelerate.device_of(prepared)
    if own is not None and device is not None and resolve_device(device) != resolve_device(own):
        raise ValueError(f"Accelerate moves this loader's batches to {own}, not to {device}; leave out device")
    return device if own is None else own


def _take_ranks(source: BatchSource, fabric: Fabric) -> None:
    ranks = fabric_internals.data_ranks(fabric)
    source.bind(Binding(ranks=ranks, local_ranks=fabric_internals.local_ranks(fabric)))
    if isinstance(source, CursorSource) and fabric.world_size > 1:
        seed_and_ranks = source.seed_and_ranks
        if seed_and_ranks.given_seed is None and seed_and_ranks.binding.seed is None:
            # Scripts often add the rank to the global seed, and ranks must shuffle alike.
            source.bind(Binding(seed=fabric.broadcast(seed_and_ranks.seed)))


def _rebuilt(
    loader: Iterable[Any],
    device: torch.device,
    depths: Depths,
    transform: Transform | None,
    fuse: bool,
    cache: ImageCache | None,
    fabric: Fabric | None,
    resume: bool,
    next_epoch: int,
    options: dict[str, Any],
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
        **options,
    )
    prefetcher._prefetch_state.next_epoch = next_epoch
    prefetcher._prefetch_cache = cache
    return prefetcher
