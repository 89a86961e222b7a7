"""Keep a ``Loader``'s workers from pass to pass, for as long as they cannot be stale."""

import copy
import os
import weakref
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from lit_prefetch._loader.settings import Settings
from lit_prefetch._loader.staleness import data_key
from lit_prefetch._loader.workers.fetch import Fetcher
from lit_prefetch._loader.workers.pool import WorkerOptions, WorkerPool, choose_count, choose_worker_type
from lit_prefetch._loader.workers.readers import entries_of
from lit_prefetch._prefetch.source import Binding
from lit_prefetch._utils.dataset_parts import all_parts_have
from lit_prefetch._utils.traits import TRAITS
from lit_prefetch.datasets._gather.gatherer import can_gather
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._fusing.loader_fusing import Fusing


class _PoolKey(NamedTuple):
    """All that a pool was built from. A change to any field needs a new pool."""

    process: int
    device: torch.device | None
    pin: bool
    batched: bool
    persistent: bool
    fuse: bool
    cache: ImageCache | None
    gpu_steps: frozenset[str] | None
    object_ids: list[int]
    traits: list[bool]
    gathers: list[bool]
    worker_options: list[object]


class PoolKeeper:
    """Its pool ends when it is dropped."""

    def __init__(self, settings: Settings) -> None:
        self.fusing = Fusing()
        self.pool: WorkerPool | None = None
        self._settings = settings
        self._pool_key: _PoolKey | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        # The key of the data that the pool's processes have copied.
        self._data_key: object = None

    def current(self, binding: Binding, fuse: bool, cache: ImageCache | None) -> WorkerPool:
        """Return a pool for the present settings. This starts no worker."""
        key = self._key(binding, fuse, cache)
        if self.pool is None or key != self._pool_key:
            self._retire()
            self.fusing.enabled = key.fuse
            self.fusing.cache = key.cache
            fetcher = self._fetcher(key.device, key.pin)
            self.pool = WorkerPool(fetcher, copy.copy(self._settings), key.persistent, binding.local_ranks)
            self._pool_key = key
            self._finalizer = weakref.finalize(self, self.pool.close)
            self._finalizer.atexit = False
        return self.pool

    def for_pass(self, binding: Binding, fuse: bool, cache: ImageCache | None, epoch: int) -> WorkerPool:
        """Return a pool whose processes have the data as it is now, and tell the datasets their epoch."""
        pool = self.current(binding, fuse, cache)
        # Workers that are kept have copies of the data.
        depends_on_data = pool.may_start_processes and self._settings.changes_are_visible()
        if depends_on_data and self._data_key not in (None, data_key(self._settings)):
            self._retire()
            pool = self.current(binding, fuse, cache)
        pool.fetcher.set_epoch(epoch)
        self._data_key = data_key(self._settings) if depends_on_data else None
        return pool

    def workers(self) -> tuple[str | None, Fetcher]:
        """Return the type of workers that the present settings give, and a fetcher like theirs.

        The type is ``None`` if there are no workers. This leaves the pool alone.
        """
        fetcher = self._fetcher(None, False)
        worker_type = choose_worker_type(fetcher, self._settings)
        has_workers = choose_count(fetcher, self._settings, worker_type, None) > 0
        return worker_type if has_workers else None, fetcher

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    def _fetcher(self, device: torch.device | None, pin: bool) -> Fetcher:
        settings = self._settings
        batched = settings.batch_size is not None
        entries = entries_of(settings.datasets(), settings.collate_fn, batched, device)
        return Fetcher(entries, self.fusing, batched=batched, device=device, pin=pin)

    def _key(self, binding: Binding, fuse: bool, cache: ImageCache | None) -> _PoolKey:
        settings = self._settings
        datasets = list(settings.datasets().values())
        device = settings.device or binding.device
        is_for_cuda = device is not None and device.type == "cuda"
        return _PoolKey(
            process=os.getpid(),
            device=device,
            pin=is_for_cuda or (settings.pin_memory and torch.cuda.is_available()),
            batched=settings.batch_size is not None,
            persistent=settings.persistent_workers is not False and settings.changes_are_visible(),
            fuse=settings.fuse and fuse,
            cache=cache,
            gpu_steps=self.fusing.gpu_steps,
            object_ids=[id(thing) for thing in (*datasets, settings.collate_fn)],
            traits=[all_parts_have(dataset, trait) for dataset in datasets for trait in TRAITS],
            gathers=list(map(can_gather, datasets)),
            worker_options=[getattr(settings, field.name) for field in fields(WorkerOptions)],
        )

    def _retire(self) -> None:
        """Let go of the pool. A pass that is still running keeps it until the pass ends."""
        if self.pool is not None and self._finalizer is not None:
            self._finalizer.detach()
            self.pool.retire()
        self.pool = None
        self._data_key = None
