"""Load the samples of one batch, the same way inline, on a thread or in a worker process."""

import gc
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset, default_convert

from lit_prefetch._loader.workers.collate import collate
from lit_prefetch._loader.workers.readers import DatasetEntry
from lit_prefetch._loader.workers.seeding import Seeder, SeedSample
from lit_prefetch._loader.workers.tasks import BatchTask, FetchHooks, LoadedBatch, Packer, ReplacedSample
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._rng.sample import current
from lit_prefetch._storage.read_ahead import holding_reads
from lit_prefetch._storage.retrying import StorageError, retried
from lit_prefetch._utils import dataset_parts
from lit_prefetch._utils.batch_reader import BatchBuffer, PartialBatch
from lit_prefetch._utils.errors import explain
from lit_prefetch._utils.keys import derive

_MAX_REPLACEMENTS = 100
# A batch of so many samples sets off collections, and garbage may wait for so long.
_MANY_SAMPLES = 256
_QUICK_BATCH_SECONDS = 0.2


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Samples live until they are collated. A collection meanwhile promotes them, which leads to full ones."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(slots=True)
class Job:
    """A task that has begun."""

    task: BatchTask
    entry: DatasetEntry
    batch: PartialBatch
    # What gives the sample of an index.
    dataset: Any
    # The remote reads that were started for it. They end with the job.
    reads: list[object]
    # By row.
    replaced: dict[int, list[ReplacedSample]] = field(default_factory=dict)
    gathered: LoadedBatch | None = None


class Fetcher:
    """Loads batches from a loader's datasets. Each worker process gets a copy.

    ``run`` loads a whole batch. To share one among threads, call ``begin``, then ``load`` for each range of rows,
    and then ``finish``. The last two go inside ``fetching``.
    """

    def __init__(
        self,
        entries: Mapping[str | None, DatasetEntry],
        hooks: FetchHooks,
        *,
        batched: bool,
        device: torch.device | None = None,
        pin: bool = False,
    ) -> None:
        # By name in a `Mixture`. Any other loader has one, under `None`.
        self.entries = entries
        self.hooks = hooks
        self.device = device
        self.seeder = Seeder()
        self._batched = batched
        self._pin = pin
        self._was_quick = False
        # The datasets and collate functions, unless all of them are built in.
        self.user_code: list[object] = []
        if not all(entry.is_built_in for entry in entries.values()):
            self.user_code += [entry.dataset for entry in entries.values()]
            self.user_code += [entry.collate_fn for entry in entries.values()]

    def move_into_process(self) -> None:
        self.seeder.in_worker_process = True
        self.hooks = self.hooks.for_worker()
        self._pin = False

    def set_epoch(self, epoch: int) -> None:
        for entry in self.entries.values():
            for hook in dataset_parts.hooks(entry.dataset, "set_epoch"):
                hook(epoch)

    def new_packer(self, entry: DatasetEntry, receiver: Receiver) -> Packer | None:
        """Packing pays if the batch goes to another process or device."""
        if receiver is not Receiver.HOST or self.seeder.in_worker_process:
            return self.hooks.new_packer(receiver, self._pin, self.has_default_collation(entry))
        return None

    def fetching(self, entry: DatasetEntry, packer: Packer | None) -> AbstractContextManager[None]:
        """Return the context for loading and collating."""
        if entry.is_built_in or (type(entry.dataset) in dataset_parts.CONTAINERS and entry.collate_fn is None):
            return self.hooks.caching()
        return self.hooks.fetch(packer)

    def run(self, task: BatchTask) -> LoadedBatch:
        return self._gathered(task) or self._load_alone(task)

    def _gathered(self, task: BatchTask) -> LoadedBatch | None:
        """A gather runs no user's code, so it needs no seeding, hooks or collation."""
        gather = self.entries[task.batch.source].gather
        data = None if gather is None else gather(task.batch.indices)
        return None if data is None else LoadedBatch(data, task.batch.indices)

    def _load_alone(self, task: BatchTask) -> LoadedBatch:
        began = time.perf_counter()
        job = self.begin(task)
        count = len(task.batch.indices)
        pauses = self._was_quick and count >= _MANY_SAMPLES
        with _collector_paused() if pauses else nullcontext(), self.fetching(job.entry, job.batch.packer):
            self._read(job, range(count))
            loaded = self.finish(job)
            job.batch.samples = []
        self._was_quick = time.perf_counter() - began < _QUICK_BATCH_SECONDS
        return loaded

    def begin(self, task: BatchTask) -> Job:
        entry = self.entries[task.batch.source]
        count = len(task.batch.indices)
        self.seeder.find_generators(self.user_code, task.key)
        reads: list[object] = []
        if entry.prefetches:
            with self.hooks.caching(), holding_reads() as reads:
                entry.reader.prefetch(task.batch.indices)
        packer = self.new_packer(entry, task.receiver)
        batch = PartialBatch(
            indices=list(task.batch.indices),
            key=task.key,
            position=task.batch.position,
            size=task.batch.size,
            samples=[None] * count,
            buffer=BatchBuffer(count, self._pin) if self.has_default_collation(entry) else None,
            packer=packer,
        )
        sending_files = entry.sending_files if task.receiver is Receiver.DECODER else None
        dataset = entry.dataset if sending_files is None else sending_files(packer)
        return Job(task, entry, batch, dataset, reads)

    def load(self, job: Job, rows: range) -> None:
        """If the dataset can be gathered, ``rows`` must be the whole batch."""
        job.gathered = self._gathered(job.task)
        if job.gathered is None:
            self._read(job, rows)

    def _read(self, job: Job, rows: range) -> None:
        left = job.entry.reader.read(job.batch, rows)
        if not left:
            return
        with self.seeder.seeding(for_user_code=not job.entry.is_built_in) as seed_sample:
            current.size = job.batch.size
            if job.entry.uses_getitems:
                _load_with_getitems(job, seed_sample)
            else:
                _load_rows(job, left, seed_sample)

    def finish(self, job: Job) -> LoadedBatch:
        if job.gathered is not None:
            return job.gathered
        batch = job.batch
        # Only a user's `collate_fn` is seeded, so the others are spared a hash for each batch.
        key = batch.key if job.entry.collate_fn is None else derive(batch.key, "collate")
        data = self.collate(job.entry, batch.samples, key, batch.position, batch.indices, batch.packer)
        replaced = [sample for row in sorted(job.replaced) for sample in job.replaced[row]]
        has_deferred = batch.packer is not None and batch.packer.has_packed
        return LoadedBatch(data, batch.indices, replaced, retried.take(), has_deferred)

    def collate(
        self,
        entry: DatasetEntry,
        samples: list[Any],
        key: int,
        position: int,
        indices: list[Any] | None = None,
        packer: Packer | None = None,
    ) -> Any:
        """``key`` and ``position`` seed a user's ``collate_fn``. ``indices`` name the samples in an error."""
        if not self._batched and len(samples) > 1:
            raise ValueError("batch_size=None gives single samples, but the sampler makes batches; leave it out")
        if entry.collate_fn is not None:
            with self.seeder.seeding(for_user_code=True) as seed_sample:
                seed_sample(key, position)
                collate_fn = entry.collate_fn if packer is None else packer.in_place_of(entry.collate_fn)
                batch = collate_fn(samples if self._batched else samples[0])
        elif self._batched:
            batch = collate(samples, indices, self.device, self._pin, packer)
        else:
            batch = default_convert(samples[0])
        return batch if packer is None else packer.finish(batch)

    def has_default_collation(self, entry: DatasetEntry) -> bool:
        return self._batched and entry.collate_fn is None


def _load_with_getitems(job: Job, seed_sample: SeedSample) -> None:
    batch = job.batch
    dataset = job.entry.dataset
    seed_sample(batch.key, batch.position)
    try:
        batch.samples = dataset.__getitems__(batch.indices)
    except Exception as error:
        # Loading one by one names or replaces the bad sample. If none is bad, this error stands.
        if _has_getitem(dataset):
            _load_rows(job, range(len(batch.indices)), seed_sample)
        if not job.replaced:
            explained = explain(error, f"samples {batch.indices}")
            raise explained from explained.__cause__


def _has_getitem(dataset: object) -> bool:
    innermost, _ = dataset_parts.locate(dataset, 0)
    return getattr(type(innermost), "__getitem__", None) not in (None, Dataset.__getitem__)


def _load_rows(job: Job, rows: Sequence[int], seed_sample: SeedSample) -> None:
    """A cheap sample takes about as long as a few calls, so this loop makes few."""
    batch = job.batch
    get_sample = dataset_parts.getter(job.dataset)
    for row in rows:
        seed_sample(batch.key, batch.position + row)
        try:
            batch.samples[row] = get_sample(batch.indices[row])
        except Exception as error:
            _replace_row(job, row, error, seed_sample)


def _replace_row(job: Job, row: int, error: Exception, seed_sample: SeedSample) -> None:
    """Load another sample in place of one that has failed, if the task allows it."""
    batch = job.batch
    dataset = job.entry.dataset
    index = batch.indices[row]
    for attempt in itertools.count():
        name = _name_of_sample(job, index, error)
        may_replace = job.task.replaces_bad_samples and attempt < _MAX_REPLACEMENTS
        if not may_replace or isinstance(error, MemoryError | StorageError):
            explained = explain(error, name if isinstance(error, StorageError) else f"{name}; {job.task.advice}")
            raise explained from explained.__cause__
        job.replaced.setdefault(row, []).append(ReplacedSample(job.task.batch.source, index, f"{error} ({name})"))
        index = derive(batch.key, "replace", batch.position + row, attempt) % len(dataset)
        seed_sample(batch.key, batch.position + row)
        try:
            batch.samples[row] = dataset_parts.getter(job.dataset)(index)
        except Exception as next_error:
            error = next_error
        else:
            batch.indices[row] = index
            return


def _name_of_sample(job: Job, index: object, error: Exception) -> str:
    name = f"sample {index}"
    path = dataset_parts.sample_path(job.entry.dataset, index)
    if path and path not in str(error):
        name += f", {path}"
    if job.task.batch.source:
        name += f" of source {job.task.batch.source!r}"
    return name
