"""What the report says about caches: how they did, or which size would help."""

import math
from collections.abc import Sequence, Sized
from contextlib import suppress
from weakref import WeakKeyDictionary

from lit_prefetch._report.stats import StageStats
from lit_prefetch._utils.limits import available_memory, size_text
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._cache.shared_table import Lookups
from lit_prefetch.images._context import FusionStats
from lit_prefetch.images._datasets import datasets_of, image_datasets_of

# Below this share of the loading time, decoding is not what a run waits on.
_DECODE_BOUND = 0.3
# A suggested size is this much above the estimate.
_MARGIN = 1.1


def _rate(lookups: Lookups) -> str:
    total = lookups.hits + lookups.misses
    return f"{lookups.hits / total:.0%} of {total:,} lookups"


class CacheUse:
    """The lookups of one run in some caches. A cache counts for its whole node, and for every run that has used it."""

    def __init__(self) -> None:
        # Weak, as a dataset that is made anew for each epoch has a new cache.
        self._at_start: WeakKeyDictionary[ImageCache, Lookups] = WeakKeyDictionary()
        self._after_first_epoch: WeakKeyDictionary[ImageCache, Lookups] = WeakKeyDictionary()

    def record_start(self, caches: Sequence[ImageCache]) -> None:
        for cache in caches:
            self._at_start.setdefault(cache, cache.table.lookups())

    def record_epoch_end(self) -> None:
        for cache in self._at_start:
            self._after_first_epoch.setdefault(cache, cache.table.lookups())

    def lines(self, epochs: int) -> list[str]:
        return [self._line(cache, epochs) for cache in list(self._at_start)]

    def _line(self, cache: ImageCache, epochs: int) -> str:
        now = cache.table.lookups()
        whole_run = now.since(self._at_start[cache])
        if not any(whole_run):
            return "  The cache was not used. It serves Pillow, OpenCV and torchvision.io, and cached functions."
        hits = _rate(whole_run)
        later = now.since(self._after_first_epoch.get(cache, now))
        if epochs > 1 and any(later):
            hits += f", and {_rate(later)} after the first epoch"
        return f"  Cache hits: {hits}. Memory used: {size_text(cache.used)} of {size_text(cache.budget)}."


def _samples_of_an_epoch(stats: StageStats, loader: object, ranks: int) -> float:
    datasets = datasets_of(loader)
    if all(isinstance(dataset, Sized) for dataset in datasets):
        with suppress(TypeError, NotImplementedError):  # Some streams have a `__len__` that only raises.
            return sum(map(len, datasets))
    return ranks * stats.samples / max(1, stats.epochs)


def _bytes_to_cache(stats: StageStats, loader: object, work: FusionStats, ranks: int) -> float:
    """Return 0 unless decoding is a large part of loading."""
    if work.gpu_images > work.record_images:
        return 0
    if work.record_images:  # The kernel decodes and resizes these in one call, so their decodes are not timed.
        built_in = dict.fromkeys(image_datasets_of(loader))
        images = sum(len(dataset) for dataset in built_in if dataset._own_image_cache() is None)
        return work.record_bytes / work.record_images * (images or _samples_of_an_epoch(stats, loader, ranks))
    if not stats.samples or work.decode_seconds < _DECODE_BOUND * work.seconds:
        return 0
    return work.decoded_bytes / stats.samples * _samples_of_an_epoch(stats, loader, ranks)


def _rounded_up(size: float) -> str:
    """Return a size of two digits, such as ``1.3GB``."""
    step = 10 ** (math.floor(math.log10(size)) - 1)
    size = math.ceil(size / step) * step
    return f"{size / 1e9:g}GB" if size >= 1e9 else f"{max(1, size / 1e6):g}MB"


def suggestion(stats: StageStats, loader: object, work: FusionStats, ranks: int) -> str | None:
    """For a loader without a cache: suggest one, if it spends its time decoding images that would fit in memory."""
    size = _MARGIN * _bytes_to_cache(stats, loader, work, ranks)
    if not 0 < size <= available_memory():
        return None
    return f"pass cache='{_rounded_up(size)}', so that later epochs decode nothing"
