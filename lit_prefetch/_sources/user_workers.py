"""Carry fusing into the workers of a user's loader, and leave the loader and its dataset as they are."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from lit_prefetch._adapters import torch_internals
from lit_prefetch._core.patching import Patch, SharedPatches
from lit_prefetch.images._fusing.loader_fusing import Fusing
from lit_prefetch.images._fusing.packing import Packer, collate_packed


class _Settings(NamedTuple):
    fusing: Fusing
    stays_packed: bool


class _Starting(threading.local):
    """For the workers that this thread starts."""

    settings: _Settings | None = None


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


def _run_worker(loop: Callable[..., None], settings: _Settings, *args: object, **kwargs: object) -> None:
    fusing = settings.fusing.for_worker()
    for kind in torch_internals.FETCHERS:
        kind.fetch = _fusing_fetch(kind.fetch, fusing, settings.stays_packed)
    loop(*args, **kwargs)


def _start_patch() -> list[Patch]:
    """Every start method, and torchdata's loader too, comes through here on the thread that wants the workers."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        settings = _starting.settings
        _starting.settings = None
        try:
            if settings is not None:
                torch_internals.wrap_worker_loop(process, lambda loop: functools.partial(_run_worker, loop, settings))
            original(process)
        finally:
            _starting.settings = settings

    return [Patch(BaseProcess, "start", start)]


_patches = SharedPatches(_start_patch)


@contextmanager
def starting_workers(fusing: Fusing, stays_packed: bool = False) -> Iterator[None]:
    """Any DataLoader worker that this thread starts inside uses ``fusing``. See ``Packer`` for ``stays_packed``."""
    outer = _starting.settings
    _patches.acquire()
    _starting.settings = _Settings(fusing, stays_packed)
    try:
        yield
    finally:
        _starting.settings = outer
        _patches.release()
