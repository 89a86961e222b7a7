"""One loader's use of the wrappers around Pillow and torchvision."""

import copy
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from lit_prefetch._adapters import pillow_decoding
from lit_prefetch._adapters.patching import SharedPatches
from lit_prefetch._adapters.torch_internals import collates_as_stock
from lit_prefetch._adapters.torchvision_internals import functional
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.source import BatchSource
from lit_prefetch._utils.envelope import Envelope
from lit_prefetch._utils.errors import log
from lit_prefetch._utils.profiler import MAX_EVENTS_PER_BATCH, ProfileRequest, SampleTimes, profiling
from lit_prefetch.images._backends.cpu import wanted_path
from lit_prefetch.images._cache import decoders, encoders, pillow_loads
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._context import FusionStats, UsingCache, current, entered
from lit_prefetch.images._deferred.file_packer import FilePacker
from lit_prefetch.images._deferred.packer import Packer
from lit_prefetch.images._deferred.recorded_packer import RecordedPacker
from lit_prefetch.images._fusing import wrappers
from lit_prefetch.images._fusing.recording import start as recording
from lit_prefetch.images.lookup import Spares, hold_spares

# After so many batches with nothing to fuse, the wrappers act on only one batch in `_RETRY_EVERY`.
_IDLE_FETCHES = 4
_RETRY_EVERY = 32

# By key: who counts the work that worker processes report.
_listeners: "weakref.WeakValueDictionary[int, Fusing]" = weakref.WeakValueDictionary()
_NO_STATS = FusionStats()


def not_in_use(obstacle: str | None) -> str:
    return f"lit_prefetch: decode='gpu' is not in use, because {obstacle}. The CPU gives the same pixels."


def _count_for(key: int, stats: FusionStats) -> None:
    listener = _listeners.get(key)
    if listener is not None:
        if stats.recording_obstacle is not None and listener.stats.recording_obstacle is None:
            log.warning(not_in_use(stats.recording_obstacle))
        listener.count(stats)


def _arrive(key: int, stats: FusionStats, value: object) -> object:
    _count_for(key, stats)
    return value


class Fusing:
    """Whether a loader fuses, its cache, and the counters of its work. A worker's copy reports under the same ``key``.

    From its first fetch until ``release``, the wrappers stay in place. They act only inside a fetch.
    """

    def __init__(
        self,
        enabled: bool = True,
        key: int | None = None,
        cache: ImageCache | None = None,
        gpu_steps: frozenset[str] | None = None,
        profile_request: ProfileRequest | None = None,
    ) -> None:
        self.enabled = enabled
        self.cache = cache
        # If worker processes may record calls for a GPU: the kinds of step that it can run.
        self.gpu_steps = gpu_steps
        # How many batches in a row gave the wrappers nothing to do.
        self._idle_fetches = 0
        self._is_in_worker = False
        self.stats = FusionStats()
        self._profile_request = profile_request or ProfileRequest()
        self._earlier_times = SampleTimes()
        self._key = id(self) if key is None else key
        self._lock = threading.Lock()
        self._releases: dict[SharedPatches, weakref.finalize[[], Fusing]] = {}
        self._spares: Spares | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusing, (self.enabled, self._key, self.cache, self.gpu_steps, self._profile_request)

    def for_worker(self) -> "Fusing":
        fusing = Fusing(self.enabled, self._key, self.cache, self.gpu_steps, self._profile_request)
        fusing._is_in_worker = True
        return fusing

    def new_packer(self, receiver: Receiver, pin: bool, has_default_collation: bool) -> Packer | None:
        if receiver is not Receiver.DECODER:
            return Packer() if has_default_collation else None
        counters = (self.count, partial(_count_for, self._key))
        recorded = RecordedPacker(*counters) if self._may_record() else None
        if not has_default_collation:
            return None if recorded is None else Packer(None, recorded)
        return Packer(FilePacker(pin, *counters) if collates_as_stock() else None, recorded)

    def _may_record(self) -> bool:
        """Recording patches ``torch.Tensor``, so only a worker process does it. Its tensors come from torchvision."""
        if self.gpu_steps is None or not self.enabled or not self._is_in_worker or functional("v1") is None:
            return False
        obstacle = recording.obstacle()
        if obstacle is not None:
            self.count(FusionStats(recording_obstacle=obstacle))
        return obstacle is None

    def begin(self) -> None:
        """Call where a pass starts, in the process that reads the batches."""
        wanted_path()  # A wrong setting is raised here, and not inside a dataset's `try`.
        pillow_decoding.is_supported()  # A worker would not say that it is not.
        _listeners[self._key] = self
        self._idle_fetches = 0
        self._spares = hold_spares()

    def caching(self) -> AbstractContextManager[None]:
        """Return the context in which built-in datasets find the loader's cache and its counters."""
        caching = UsingCache(self.cache or current.cache, self.stats)
        return self._profiled(caching) if self._profile_request.is_open else caching

    @contextmanager
    def _profiled(self, caching: UsingCache) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with caching, profiling(lambda times: self.count(FusionStats(times=times)), MAX_EVENTS_PER_BATCH):
                yield
        finally:
            self._profile_request.spend(time.perf_counter() - began)

    def ask_for_profile(self) -> None:
        """Profile the next few batches, wherever they load. A profile that is under way goes on."""
        if self._profile_request.is_open:
            return
        with self._lock:
            self._earlier_times = self.stats.times or self._earlier_times
            self.stats.times = None
        self._profile_request.ask()

    def sample_times(self) -> SampleTimes:
        """Return a copy of the latest profile. It is empty if there was none.

        One that has barely begun does not count. It may hold only the end of a batch, such as its collation.
        """
        with self._lock:
            latest = self.stats.times if self._profile_request.is_half_done else None
            return copy.deepcopy(latest or self._earlier_times)

    def fetch(self, packer: Packer | None = None) -> AbstractContextManager[None]:
        """Return the context in which a user's code loads and collates a batch."""
        is_retry = self._idle_fetches % _RETRY_EVERY == 0
        has_wrappers = bool(self._releases)
        if self._idle_fetches >= _IDLE_FETCHES and has_wrappers and not is_retry:
            self._idle_fetches += 1
            return self.caching()
        return self._fetch(packer)

    @contextmanager
    def _fetch(self, packer: Packer | None) -> Iterator[None]:
        encoders.forget()
        if self.enabled or self.cache is not None:
            self._keep_wrappers()
        with self.caching(), nullcontext() if self.cache is None else decoders.patches.applied():
            if not self.enabled:
                with entered(None, turned_off=True):
                    yield
                return
            began = time.perf_counter()
            origins = None if packer is None else packer.origins
            records = packer is not None and packer.recorded is not None
            with wrappers.fetching(origins, self.gpu_steps if records else None) as fetch:
                try:
                    yield
                finally:
                    fetch.stats.seconds = time.perf_counter() - began
                    self.count(fetch.stats)
        is_idle = self.cache is None and not fetch.stats.done and not fetch.stats.recorded_calls
        self._idle_fetches = self._idle_fetches + 1 if is_idle else 0

    def _keep_wrappers(self) -> None:
        """Keep the wrappers in place until ``release``.

        Swapping functions at every batch would break a ``torch.compile`` that runs on another thread.
        """
        needed = [wrappers.patches] if self.cache is None else [wrappers.patches, pillow_loads.patches]
        with self._lock:
            for patches in needed:
                if patches not in self._releases:
                    patches.acquire()
                    self._releases[patches] = weakref.finalize(self, patches.release)
                    self._releases[patches].atexit = False

    def release(self) -> None:
        self._spares = None
        with self._lock:
            releases = self._releases
            self._releases = {}
        for release in releases.values():
            release()

    def count(self, stats: FusionStats) -> None:
        with self._lock:
            self.stats.add(stats)

    def with_stats(self, value: object) -> object:
        """In a worker: what to send in place of ``value``, to report the work since the last call too."""
        stats = self.stats
        if stats == _NO_STATS:
            return value
        self.stats = FusionStats()
        return Envelope(_arrive, self._key, stats, value)


class FusingSource(BatchSource):
    """A source that may load images."""

    fusings: tuple[Fusing, ...] = ()

    @abstractmethod
    def set_image_options(self, fuse: bool, cache: ImageCache | None) -> None:
        """They hold from the next pass on. A loader's own ``fuse=False`` takes precedence."""

    def release(self) -> None:
        for fusing in self.fusings:
            fusing.release()
