"""Carry our code into the workers of a user's loader, and leave the loader and its dataset as they are."""

import functools
import inspect
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import default_collate

from lit_prefetch._adapters import torch_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._prefetch.deferred import Receiver, resolve
from lit_prefetch._utils.envelope import Envelope, pickled
from lit_prefetch.images._datasets import SendingFiles, can_send_files
from lit_prefetch.images._deferred.packer import Packer
from lit_prefetch.images._fusing.loader_fusing import Fusing

WorkerLoop = Callable[..., None]
# It returns what a worker runs in place of its loop, which must pickle.
WrapLoop = Callable[[WorkerLoop], WorkerLoop]


class _Starting(threading.local):
    # For the workers that this thread starts.
    wrappers: tuple[WrapLoop, ...] = ()
    blocked_signals: tuple[int, ...] = ()


_starting = _Starting()


# By a worker's pid: the iterators that resolve deferred tensors when they hand a batch over, and not when it arrives.
resolving_late: "weakref.WeakValueDictionary[int, Iterator[Any]]" = weakref.WeakValueDictionary()


def _arrive(pid: int, batch: object) -> object:
    return batch if pid in resolving_late else resolve(batch)


def _has_default_collation(fetcher: Any) -> bool:
    return fetcher.collate_fn is default_collate and bool(fetcher.auto_collation)


@contextmanager
def packing(fetcher: Any, fusing: Fusing, receiver: Receiver) -> Iterator[Packer | None]:
    """Inside, one of torch's fetchers defers the images of its batch, where it can."""
    dataset = fetcher.dataset
    collate_fn = fetcher.collate_fn
    has_default_collation = _has_default_collation(fetcher)
    sends_files = has_default_collation and receiver is Receiver.DECODER and can_send_files(dataset)
    packer = fusing.new_packer(receiver, False, has_default_collation) if fusing.enabled or sends_files else None
    if packer is None:
        yield None
        return
    fetcher.collate_fn = packer.collate if has_default_collation else packer.in_place_of(collate_fn)
    if sends_files:
        fetcher.dataset = SendingFiles(dataset, packer)
    try:
        yield packer
    finally:
        fetcher.collate_fn = collate_fn
        fetcher.dataset = dataset


def _fusing_fetch(original: Callable[..., Any], fusing: Fusing, receiver: Receiver) -> Callable[..., Any]:
    @functools.wraps(original)
    def fetch(fetcher: object, *args: object, **kwargs: object) -> Any:
        # A dataset may read a DataLoader of its own. Only the worker's loop sends a batch away unseen.
        if not torch_internals.is_called_by_worker_loop(inspect.currentframe()):
            return original(fetcher, *args, **kwargs)
        with packing(fetcher, fusing, receiver) as packer, fusing.fetch(packer):
            batch = original(fetcher, *args, **kwargs)
            if packer is not None:
                batch = packer.finish(batch)
        if _has_default_collation(fetcher):  # Its tensors are new, so nothing can rely on their being shared.
            batch = pickled(batch)
        if packer is not None and packer.has_packed:
            batch = Envelope(_arrive, os.getpid(), batch)
        return fusing.with_stats(batch)

    return fetch


def _run_fusing(loop: WorkerLoop, fusing: Fusing, receiver: Receiver, *args: object, **kwargs: object) -> None:
    fusing = fusing.for_worker()
    for kind in torch_internals.fetchers():
        kind.fetch = _fusing_fetch(kind.fetch, fusing, receiver)
    loop(*args, **kwargs)


@contextmanager
def _blocking(numbers: tuple[int, ...]) -> Iterator[None]:
    with ExitStack() as stack:
        if numbers:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _start_patch() -> list[Patch]:
    """Every start method, and torchdata's loader too, comes through here on the thread that wants the workers."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        wrappers = _starting.wrappers
        _starting.wrappers = ()
        try:
            is_worker = torch_internals.has(torch_internals.WORKER_LOOP) and torch_internals.is_worker(process)
            if is_worker:
                torch_internals.wrap_worker_loop(process, wrappers)
            # A fork server that starts now would pass the blocked signals on to all its later children.
            can_block = is_worker and torch_internals.start_method(process) != "forkserver"
            with _blocking(_starting.blocked_signals if can_block else ()):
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


@contextmanager
def blocking_at_start(numbers: tuple[int, ...]) -> Iterator[None]:
    """The wrapped workers that this thread starts inside begin with these signals blocked."""
    outer = _starting.blocked_signals
    _starting.blocked_signals = numbers
    try:
        yield
    finally:
        _starting.blocked_signals = outer


@dataclass(frozen=True)
class _Fuse:
    fusing: Fusing
    receiver: Receiver

    def __call__(self, loop: WorkerLoop) -> WorkerLoop:
        return functools.partial(_run_fusing, loop, self.fusing, self.receiver)


def starting_workers(fusing: Fusing, receiver: Receiver) -> AbstractContextManager[None]:
    """Any DataLoader worker that this thread starts inside uses ``fusing``, and loads for ``receiver``."""
    others = (wrap for wrap in _starting.wrappers if not isinstance(wrap, _Fuse))
    return _using((*others, _Fuse(fusing, receiver)))
