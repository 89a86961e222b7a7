"""What image code knows about the thread that calls it: the fetch that it is in, its cache, and its counters."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from PIL import Image

from lit_prefetch._utils.batch_reader import Size
from lit_prefetch._utils.profiler import SampleTimes
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._table import FloatOrigins


class Operation(Enum):
    """What a wrapper can do. Each has a self-check and a counter. The values are their names in the report."""

    DECODE = "decode"
    CROP = "crop"
    RESIZE = "resize"
    FLIP = "flip"
    BLUR = "Gaussian blur"
    FILTER = "3 x 3 filter"
    TO_HSV = "RGB to HSV"
    FROM_HSV = "HSV to RGB"
    BILINEAR = "bilinear affine"
    BICUBIC = "bicubic affine"
    TO_FLOATS = "conversion to floats"
    NORMALIZE = "normalization"

    # Enum's own hash is a Python function, and each wrapped call looks its operation up several times.
    __hash__ = object.__hash__


# These only add to a deferred image's view.
VIEW_OPERATIONS = (Operation.DECODE, Operation.CROP, Operation.RESIZE, Operation.FLIP)
TENSOR_OPERATIONS = (Operation.TO_FLOATS, Operation.NORMALIZE)


@dataclass
class FusionStats:
    """Counters of what ran."""

    done: Counter[Operation] = field(default_factory=Counter)
    # How often a call was left to the library, by reason.
    declined: Counter[str] = field(default_factory=Counter)
    fetches: int = 0
    packed_images: int = 0
    # The time in fetches, the part of it that went into decoding, and the memory that a cache would need for that.
    seconds: float = 0.0
    decode_seconds: float = 0.0
    decoded_bytes: int = 0
    # The images that built-in datasets read without a cache, and the memory that their decodes would take.
    record_images: int = 0
    record_bytes: int = 0
    # The time that went into decoding and resizing the JPEG files among those.
    record_jpeg_seconds: float = 0.0
    # Under `decode="gpu"`: the images that the GPU decoded, and by their reason those that the CPU did.
    gpu_images: int = 0
    cpu_images: Counter[str] = field(default_factory=Counter)
    # The calls that a worker recorded for the GPU, and by their name the callers that needed pixels after all.
    recorded_calls: int = 0
    forcing_calls: Counter[str] = field(default_factory=Counter)
    # Why a worker could not record.
    recording_obstacle: str | None = None
    # Of the batches that were profiled.
    times: SampleTimes | None = None

    def count_decode(self, seconds: float, size: int) -> None:
        self.decode_seconds += seconds
        self.decoded_bytes += size

    def counts(self, operations: Iterable[Operation]) -> str:
        return ", ".join(f"{kind.value} ({self.done[kind]:,})" for kind in operations if self.done[kind])

    def add(self, other: "FusionStats") -> None:
        self.done.update(other.done)
        self.declined.update(other.declined)
        self.fetches += other.fetches
        self.packed_images += other.packed_images
        self.seconds += other.seconds
        self.decode_seconds += other.decode_seconds
        self.decoded_bytes += other.decoded_bytes
        self.record_images += other.record_images
        self.record_bytes += other.record_bytes
        self.record_jpeg_seconds += other.record_jpeg_seconds
        self.gpu_images += other.gpu_images
        self.cpu_images.update(other.cpu_images)
        self.recorded_calls += other.recorded_calls
        self.forcing_calls.update(other.forcing_calls)
        self.recording_obstacle = other.recording_obstacle or self.recording_obstacle
        if other.times is not None:
            self.times = self.times or SampleTimes()
            self.times.add(other.times)


@dataclass
class Fetch:
    """One thread's loading of a batch, or of a part of one."""

    # False if other code has replaced a function of Pillow's, whose effect a wrapper could skip.
    pillow_is_intact: bool
    origins: FloatOrigins | None = None
    # If calls are recorded for a GPU: the kinds of step that it can run.
    gpu_steps: frozenset[str] | None = None
    # In a self-check, the only operations that are on.
    on_trial: tuple[Operation, ...] = ()
    stats: FusionStats = field(default_factory=lambda: FusionStats(fetches=1))
    # The images that must have their pixels by its end. In a worker process, none must.
    deferred: list[weakref.ref[Image.Image]] | None = field(default_factory=list)


class _Current(threading.local):
    fetch: Fetch | None = None
    # The cache and the counters of the loader that this thread works for.
    cache: ImageCache | None = None
    stats: FusionStats | None = None
    # Whether the loader that this thread works for has `fuse=False`.
    turned_off = False
    # Whether the latest file had several views cut from it.
    several_views = False


current = _Current()


@contextmanager
def entered(fetch: Fetch | None, turned_off: bool = False) -> Iterator[None]:
    outer = (current.fetch, current.turned_off)
    current.fetch = fetch
    current.turned_off = turned_off
    try:
        yield
    finally:
        current.fetch, current.turned_off = outer


class UsingCache:
    """A context manager. It is a class, which costs each batch less than a generator does."""

    def __init__(self, cache: ImageCache | None, stats: FusionStats | None = None) -> None:
        self._inner = (cache, stats)

    def __enter__(self) -> None:
        self._outer = (current.cache, current.stats)
        current.cache, current.stats = self._inner

    def __exit__(self, *_: object) -> None:
        current.cache, current.stats = self._outer


def count_record_images(sizes: Sequence[Size], shrinks: Sequence[int]) -> None:
    stats = current.stats
    if stats is not None:
        stats.record_images += len(sizes)
        pixels = [height * width // shrink**2 for (height, width), shrink in zip(sizes, shrinks, strict=True)]
        stats.record_bytes += 3 * sum(pixels)


def count_jpeg_seconds(seconds: float) -> None:
    if current.stats is not None:
        current.stats.record_jpeg_seconds += seconds


@contextmanager
def stock_libraries() -> Iterator[None]:
    """Inside, the wrappers do nothing on this thread."""
    with entered(None, turned_off=True), UsingCache(None):
        yield


def _after_fork() -> None:
    """A child that is forked during a fetch never reaches the end of it."""
    current.fetch = None
    current.cache = None
    current.stats = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
