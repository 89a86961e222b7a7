"""Free the caches of finished runs when a run brings a new one.

A trainer lies in reference cycles, so its cache would otherwise wait for the garbage collector.
"""

from weakref import WeakSet

from lit_prefetch.images.cache import AUTO, ImageCache

_seen: WeakSet[ImageCache] = WeakSet()
# They are kept full for now, as a `test` or a second `fit` may use them again.
_finished: WeakSet[ImageCache] = WeakSet()


def begin_using(caches: list[ImageCache]) -> None:
    """Call before the caches are shared with other ranks."""
    new = [cache for cache in caches if cache not in _seen]
    _seen.update(caches)
    _finished.difference_update(caches)
    if not new or not _finished:
        return
    for cache in list(_finished):
        cache.clear()
    _seen.difference_update(_finished)
    _finished.clear()
    for cache in new:
        if cache.size == AUTO and not cache.used:
            cache.clear()  # Its budget was a share of what the others had left.


def finish_using(caches: list[ImageCache]) -> None:
    _finished.update(caches)
