"""One loader's use of the wrappers around Pillow and torchvision."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_prefetch.images._fusing import wrappers
from lit_prefetch.images._fusing.packing import Packer
from lit_prefetch.images._fusing.state import Work, stock_libraries
from lit_prefetch.images._kernel.choice import wanted_path
from lit_prefetch.images.recycling import Spares, hold_spares

# By key: who counts the work that worker processes report.
_listeners: "weakref.WeakValueDictionary[int, Fusing]" = weakref.WeakValueDictionary()


def _arrive(key: int, work: Work, value: object) -> object:
    listener = _listeners.get(key)
    if listener is not None:
        listener.count(work)
    return value


class _Report:
    """Unpickling it counts a worker's work, and gives the value alone. So no reader of the worker sees it."""

    def __init__(self, key: int, work: Work, value: object) -> None:
        self._arguments = (key, work, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


class Fusing:
    """Whether a loader fuses, and the counters of what that did. A copy in a worker reports under the same ``key``.

    From its first fetch until ``release``, the wrappers stay in place. They act only inside a fetch.
    """

    def __init__(self, enabled: bool = True, key: int | None = None) -> None:
        self.enabled = enabled
        self.work = Work()
        self._key = id(self) if key is None else key
        self._lock = threading.Lock()
        self._release: weakref.finalize[[], Fusing] | None = None
        self._spares: Spares | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusing, (self.enabled, self._key)

    def for_worker(self) -> "Fusing":
        return Fusing(self.enabled, self._key)

    def new_packer(self, stays_packed: bool) -> Packer:
        return Packer(stays_packed)

    def begin(self) -> None:
        """Call where a pass starts, in the process that reads the batches."""
        wanted_path()  # A wrong setting is raised here, and not inside a dataset's `try`.
        _listeners[self._key] = self
        self._spares = hold_spares()

    @contextmanager
    def fetch(self, packer: Packer | None = None) -> Iterator[None]:
        if not self.enabled:
            with stock_libraries():
                yield
            return
        self._keep_wrappers()
        with wrappers.fetching(packer) as fetch:
            try:
                yield
            finally:
                self.count(fetch.work)

    def _keep_wrappers(self) -> None:
        """Keep the wrappers in place until ``release``.

        Swapping functions at every batch would break a ``torch.compile`` that runs on another thread.
        """
        with self._lock:
            if self._release is None:
                wrappers.patches.acquire()
                self._release = weakref.finalize(self, wrappers.patches.release)
                self._release.atexit = False

    def release(self) -> None:
        self._spares = None
        with self._lock:
            release = self._release
            self._release = None
        if release is not None:
            release()

    def count(self, work: Work) -> None:
        with self._lock:
            self.work.add(work)

    def with_report(self, value: object) -> object:
        """In a worker: what to send in place of ``value``, to report the work since the last call too."""
        work = self.work
        self.work = Work()
        return _Report(self._key, work, value)
