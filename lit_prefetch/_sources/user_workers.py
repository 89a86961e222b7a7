"""Carry our code into the workers of a user's loader, and leave the loader and its dataset as they are."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import default_collate

from lit_prefetch._adapters import torch_internals
from lit_prefetch._core.patching import Patch, SharedPatches
from lit_prefetch.images._fusing.loader_fusing import Fusing
from lit_prefetch.images._fusing.packing import Packer, collate_packed

WorkerLoop = Callable[..., None]
# It returns what a worker runs in place of its loop, which must pickle.
WrapLoop = Callable[[WorkerLoop], WorkerLoop]


class _Starting(threading.local):
    # For the workers that this thread starts.
    wrappers: tuple[WrapLoop, ...] = ()


_starting = _Starting()


def pack_when_collating(fetcher: Any) -> bool:
    """Whether one of torch's fetchers has the default collation, which it is then made to do with packing."""
    if fetcher.collate_fn is default_collate and fetcher.auto_collation:
        fetcher.collate_fn = collate_packed
    return fetcher.collate_fn is collate_packed


def _fusing_fetch(original: Callable[..., Any], fusing: Fusing, stays_packed: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def fetch(fetcher: object, *args: object, **kwargs: object) -> Any:
        # A dataset may read a DataLoader of its own. Only the worker's loop sends a batch away unseen.
        if not torch_internals.is_called_by_worker_loop(inspect.currentframe()):
            return original(fetcher, *args, **kwargs)
        packer = Packer(stays_packed) if fusing.enabled and pack_when_collating(fetcher) else None
        with fusing.fetch(packer):
            batch = original(fetcher, *args, **kwargs)
        return fusing.with_report(batch)

    return fetch


def _run_fusing(loop: WorkerLoop, fusing: Fusing, stays_packed: bool, *args: object, **kwargs: object) -> None:
    fusing = fusing.for_worker()
    for kind in torch_internals.fetchers():
        kind.fetch = _fusing_fetch(kind.fetch, fusing, stays_packed)
    loop(*args, **kwargs)


def _start_patch() -> list[Patch]:
    """Every start method, and torchdata's loader too, comes through here on the thread that wants the workers."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        wrappers = _starting.wrappers
        _starting.wrappers = ()
        try:
            if wrappers and torch_internals.has(torch_internals.WORKER_LOOP):
                torch_internals.wrap_worker_loop(process, wrappers)
            original(process)
        finally:
            _starting.wrappers = wrappers

    return [Patch(BaseProcess, "start", start)]


_patches = SharedPatches(_start_patch)


@contextmanager
def _using(wrappers: tuple[WrapLoop, ...]) -> Iterator[None]:
    outer = _starting.wrappers
    _starting.wrappers = wrappers
    try:
        with _patches.applied():
            yield
    finally:
        _starting.wrappers = outer


def wrapping_workers(wrap: WrapLoop) -> AbstractContextManager[None]:
    """Any DataLoader worker that this thread starts inside runs ``wrap`` of its loop."""
    return _using((*_starting.wrappers, wrap))


@dataclass(frozen=True)
class _Fuse:
    fusing: Fusing
    stays_packed: bool

    def __call__(self, loop: WorkerLoop) -> WorkerLoop:
        return functools.partial(_run_fusing, loop, self.fusing, self.stays_packed)


def starting_workers(fusing: Fusing, stays_packed: bool = False) -> AbstractContextManager[None]:
    """Any DataLoader worker that this thread starts inside uses ``fusing``. See ``Packer`` for ``stays_packed``."""
    others = (wrap for wrap in _starting.wrappers if not isinstance(wrap, _Fuse))
    return _using((*others, _Fuse(fusing, stays_packed)))
