"""``Loader``: DataLoader's arguments, with exact order, seeding and resume."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch

from lit_prefetch._core.closing import close
from lit_prefetch._core.errors import DataError, describe, log, seconds, whole
from lit_prefetch._core.keys import derive
from lit_prefetch._core.transfer import pin_batch
from lit_prefetch._loading import inspection, ranks
from lit_prefetch._loading.engine import Engine, WorkerOptions, set_epoch
from lit_prefetch._loading.epochs import Cursor, EpochLoader, Item, Request
from lit_prefetch._loading.fetch import Fetcher, Task
from lit_prefetch._loading.stream import stream_batches, stream_tasks
from lit_prefetch.samplers import Mixture, Sequential, Shuffle
from lit_prefetch.samplers.foreign import as_sampler
from lit_prefetch.samplers.order import Job, Order, Span, plan


def check_workers(num_workers: int | str, worker_type: str) -> None:
    if num_workers != "auto":
        whole("num_workers (or 'auto')", num_workers, 0)
    if worker_type not in ("auto", "thread", "process"):
        raise ValueError(f"worker_type must be 'thread', 'process' or 'auto', not {worker_type!r}")


class Loader(EpochLoader):
    """Loads batches in order, on threads or processes. Worker count and type never change a batch.

    Each pass takes the next epoch, unless ``set_epoch`` chose one. After each batch, ``batch_indices``
    holds its sample indices and ``batch_padding`` how many of them only repeat another rank's.

    The arguments are DataLoader's, with these differences.

    Args:
        sampler: One of ``lit_prefetch.samplers``, a torch sampler or batch sampler, or a function that
            makes one from the dataset.
        num_workers: A number, or ``"auto"`` for this rank's share of the CPUs.
        worker_type: ``"auto"`` is threads for built-in datasets and transforms, and else processes.
        seed: The default is ``generator``'s, or ``seed_everything``'s, or a draw from torch's generator.
        rank: With ``world_size``. The default is the trainer's, or else ``torch.distributed``'s.
        max_bad_samples: How many different samples may fail and be replaced before that is an error.
        device: Where to stack samples that are already on some device.
        shard_stream: Whether ranks take turns at the batches of an iterable dataset. ``False`` says that
            the dataset shards itself. By default a trainer compares the ranks' first batches.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int | str = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        pin_memory_device: str = "",
        in_order: bool = True,
        worker_type: str = "auto",
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        max_bad_samples: int = 0,
        device: torch.device | str | None = None,
        shard_stream: bool | None = None,
    ) -> None:
        super().__init__(generator.initial_seed() if seed is None and generator else seed, rank, world_size)
        check_workers(num_workers, worker_type)
        if isinstance(dataset, str | bytes) or not any(hasattr(dataset, f"__{n}__") for n in _PROTOCOLS):
            raise TypeError(f"dataset must have __getitem__ or __iter__, but it is {dataset!r:.80}")
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) > 1:
            raise ValueError("pass only one of shuffle, sampler and batch_sampler")
        if batch_sampler is not None and batch_size != 1:
            raise ValueError("a batch_sampler sets the batch size, so pass no batch_size beside it")
        if inspection.is_stream(dataset) and (shuffle or sampler is not None or batch_sampler is not None):
            raise ValueError(f"{type(dataset).__name__} is iterable and sets its own order: pass no sampler or shuffle")
        self.dataset, self.drop_last, self.collate_fn, self.pin_memory = (dataset, drop_last, collate_fn, pin_memory)
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size)
        self.max_bad_samples = whole("max_bad_samples", max_bad_samples, 0)
        self.replaced_samples = 0
        if batch_sampler is not None:
            self._order = as_sampler(batch_sampler, batches=True)
        elif sampler is not None:
            self._order = as_sampler(sampler, batches=False if batch_size is None else None)
        else:
            self._order = Shuffle() if shuffle else Sequential()
        ahead = 2 if prefetch_factor is None else whole("prefetch_factor", prefetch_factor)
        timeout = seconds("timeout", timeout or None)
        self._options = WorkerOptions(
            num_workers, worker_type, worker_init_fn, ahead, persistent_workers, multiprocessing_context, timeout
        )
        self._device = None if device is None else torch.device(device)
        self._shard_stream = shard_stream
        self._bad: set[tuple[str | None, str]] = set()
        self._forget()

    def _forget(self) -> None:
        self._engine: Engine | None = None
        self._engine_made_for: Any = None
        self._memo: dict[Any, Any] = {}
        self._planned: tuple[Any, Order, Job] | None = None

    def __getstate__(self) -> dict[str, Any]:
        clone = object.__new__(Loader)
        vars(clone).update(vars(self))
        clone._forget()
        return vars(clone)

    @property
    def num_workers(self) -> int:
        """The number of workers, with ``"auto"`` settled."""
        return self._workers().count

    @property
    def worker_type(self) -> str:
        """``"thread"`` or ``"process"``, with ``"auto"`` settled."""
        return self._workers().kind

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sources(self) -> dict[str | None, Any]:
        mixed = isinstance(self._order, Mixture) and isinstance(self.dataset, Mapping)
        return dict(self.dataset) if mixed else {None: self.dataset}

    def _is_stream(self) -> bool:
        return inspection.is_stream(self.dataset)

    def _changes_by_epoch(self) -> bool:
        return any(inspection.hooks(dataset, "set_epoch") for dataset in self._sources().values())

    def _may_open_early(self) -> bool:
        return not self._is_stream() and not self._changes_by_epoch() and self._order._is_pure()

    def _appearance(self) -> Any:
        return self._look(), self.batch_size, self.drop_last, self.seed, repr(self._order)

    def _look(self) -> Any:
        parts = (*self._sources().values(), self.collate_fn)
        return [(inspection.appearance(part), isinstance(part, Sized) and len(part)) for part in parts]

    def _workers(self) -> Engine:
        binding = self._binding
        device = self._device or (binding.device if binding else None)
        pin = (self.pin_memory and torch.cuda.is_available()) or (device is not None and device.type == "cuda")
        made_for = (
            device,
            pin,
            id(self.dataset),
            id(self.collate_fn),
            list(map(inspection.suits_threads, self._sources().values())),
        )
        if self._engine is None or made_for != self._engine_made_for:
            self.close()
            batched = self.batch_size is not None
            fetcher = Fetcher(self._sources(), self.collate_fn, batched=batched, device=device, pin=pin)
            seed = derive(self._seed or 0, self.rank)
            self._engine = Engine(fetcher, self._options, seed, binding.local_ranks if binding else None)
            self._engine_made_for, self._last_look = made_for, None
            weakref.finalize(self, self._engine.close).atexit = False
        return self._engine

    def _fresh_workers(self, epoch: int) -> Engine:
        """The engine, less any processes whose copy of the dataset has gone stale."""
        engine = self._workers()
        if engine.kind == "process" and self._last_look not in (None, self._look()):
            self._engine = None  # A pass that is still running keeps the old one.
            engine.retire()
            engine = self._workers()
        set_epoch(engine.fetcher, epoch)
        self._last_look = self._look()
        return engine

    def _plan(self, cursor: Cursor) -> tuple[Order, Job]:
        if not self._order._is_pure() or isinstance(self.dataset, Sized):
            size = len(self.dataset) if isinstance(self.dataset, Sized) else None
        else:
            raise TypeError(f"{type(self.dataset).__name__} has no __len__; add one, or pass a torch sampler")
        batch = self.batch_size or 1
        job = Job(self.dataset, self._seed_of(cursor), cursor.epoch, batch, *self._ranks(), self.drop_last, self._memo)
        key = (id(self.dataset), size, job.seed, job.epoch, batch, job.rank, job.world_size, job.drop_last)
        planned = self._planned
        # A user's sampler is drawn in full, which is too slow to do again for each len().
        if planned is None or planned[0] != key or self._order._is_pure() or planned[1].steps is None:
            planned = self._planned = (key, *plan(self._order, job))
        return planned[1:]

    def _steps(self, epoch: int) -> int | None:
        if not self._is_stream():
            return self._plan(Cursor(epoch))[0].steps
        if not isinstance(self.dataset, Sized) or self.world_size > 1:
            return None  # On several ranks, a stream's length may be that of the whole or of a share.
        full, rest = divmod(len(self.dataset), self.batch_size or 1)
        return full + bool(rest and not self.drop_last)

    def _step_at(self, cursor: Cursor) -> int | None:
        if self._is_stream() or cursor.position is None:
            return None
        return self._plan(cursor)[0].step_at(cursor.position)

    def _identity(self) -> dict[str, Any]:
        sources = self._sources()
        key = ("fingerprint", *((id(d), isinstance(d, Sized) and len(d)) for d in sources.values()))
        if key not in self._memo:
            marks = (
                f"{f'{name}: ' if name else ''}{inspection.fingerprint(sources[name])}"
                for name in sorted(sources, key=str)
            )
            self._memo[key] = ", ".join(marks)
        ranks = self.world_size if self._is_stream() else self._plan(self._cursor)[1].world_size
        sampler = "an iterable dataset" if self._is_stream() else repr(self._order)
        if ranks < self.world_size and not self._order._is_pure():
            sampler += f" on {self.world_size} ranks"  # It shards by itself, so a position is one rank's.
        return {"dataset": self._memo[key], "sampler": sampler, "global_batch_size": (self.batch_size or 1) * ranks}

    def _order_mark(self, cursor: Cursor) -> int | None:
        if self._is_stream() or self._order._is_pure():
            return None
        order, job = self._plan(cursor)
        if job.world_size < self.world_size or isinstance(self._order, Mixture):
            return None  # These orders may differ by rank.
        indices = (index for span in order.walk() for index in span.take(span.start, span.stop).tolist())
        return derive(*map(str, itertools.islice(indices, 16)))

    def _open(self, request: Request) -> Iterator[Item]:
        engine = self._fresh_workers(request.cursor.epoch)
        items = self._stream_items(engine, request) if self._is_stream() else self._indexed_items(engine, request)
        next(items)  # Plans the epoch and starts the workers now, on this thread.
        return items

    def _indexed_items(self, engine: Engine, request: Request) -> Iterator[Any]:
        cursor = request.cursor
        order, job = self._plan(cursor)
        spans: Iterator[Span] = itertools.islice(order.walk(cursor.step, cursor.position), request.limit)
        if request.gather and job.world_size > 1 and not self._order._is_pure():
            spans = self._agreed(spans, request.gather)
        # Where a user's sampler does the sharding, every rank counts positions from 0.
        own_shard = job.world_size < self.world_size and not self._order._is_pure()
        key = derive(job.seed, "sample", cursor.epoch, request.training, self.rank if own_shard else "all")
        allowed = self.max_bad_samples if request.training else 0
        advice = "fix it or set max_bad_samples" if request.training else "evaluation samples are never replaced"
        for_tasks, for_items = itertools.tee((span, span.share(job.rank, job.world_size)) for span in spans)
        results = engine.run(Task(draw, key, cursor.epoch, allowed, advice) for _, draw in for_tasks)
        try:
            yield None
            for step, (fetched, (span, draw)) in enumerate(zip(results, for_items, strict=False), cursor.step + 1):
                after = cursor._replace(step=step, position=span.after)
                seed = derive(key, "device", draw.position)
                data = self._pinned_if_asked(fetched.data)
                yield Item(data, seed, after, len(draw.indices), fetched.indices, draw.padding, fetched.bad)
        finally:
            close(results)

    def _agreed(self, spans: Iterator[Span], gather: Callable[[Any], list[Any]]) -> Iterator[Span]:
        first = list(itertools.islice(spans, 4))
        if len(set(gather(derive(*(str(span.take(span.start, span.stop).tolist()) for span in first))))) > 1:
            raise ValueError(
                f"{self._order!r} gives each rank another order, so it cannot be sharded. Let it draw from torch, "
                "numpy or random, or from one seed; if it shards by itself, give it a `num_replicas` attribute."
            )
        return itertools.chain(first, spans)

    def _stream_items(self, engine: Engine, request: Request) -> Iterator[Any]:
        cursor, batch, workers = request.cursor, self.batch_size or 1, max(1, engine.count)
        # The same on every rank: a stream that shuffles before it is sharded must shuffle alike.
        key = derive(self._seed_of(cursor), "stream", cursor.epoch, request.training)
        pieces = engine.run(stream_tasks(key, cursor.epoch, batch, workers), stream=True)
        try:
            yield None
            batches = stream_batches(
                pieces, workers, batch, self.drop_last, lambda rest, n: engine.fetcher.collate(None, rest, key, n)
            )
            stop = None if request.limit is None else cursor.step + request.limit
            wanted = itertools.islice(self._own_share(batches, request), cursor.step, stop)
            for step, (data, count) in enumerate(wanted, cursor.step + 1):
                seed = derive(key, "device", step, self.rank)
                yield Item(
                    self._pinned_if_asked(data), seed, cursor._replace(step=step), count or 1, padding=int(not count)
                )
        finally:
            close(pieces)

    def _own_share(self, batches: ranks.Batches, request: Request) -> ranks.Batches:
        shard = self._shard_stream
        if self.world_size > 1 and shard is None:
            if request.gather is not None:
                shard, batches = ranks.looks_unsharded(batches, request.gather, describe(self))
                self._shard_stream = shard
            else:
                raise ValueError(
                    f"{describe(self)} is iterable, and every rank would get duplicates unless it shards itself. "
                    "Pass shard_stream=True to shard it here, or shard_stream=False if it does."
                )
        return ranks.every_nth(batches, *self._ranks(), pad=not request.training) if shard else batches

    def _pinned_if_asked(self, data: Any) -> Any:
        return pin_batch(data) if self.pin_memory and torch.cuda.is_available() else data

    def _deliver(self, item: Item) -> None:
        for source, index, reason in item.bad:
            if (source, str(index)) not in self._bad:
                if len(self._bad) >= self.max_bad_samples:
                    raise DataError(f"{reason}: that is more than max_bad_samples={self.max_bad_samples} bad samples")
                self._bad.add((source, str(index)))
                log.warning("replaced a bad sample: %s", reason)
        self.replaced_samples += len(item.bad)
        super()._deliver(item)


_PROTOCOLS = ("getitem", "getitems", "iter")
