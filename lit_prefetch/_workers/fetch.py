"""Load the samples of one batch, the same way inline, on a thread or in a worker process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, default_convert

from lit_prefetch._adapters import albumentations, lightning_internals, monai
from lit_prefetch._core.batch_buffer import BatchBuffer
from lit_prefetch._core.errors import explain
from lit_prefetch._core.keys import derive, key_at
from lit_prefetch._core.overrides import method_of
from lit_prefetch._core.private_rng import PrivateRandom, seed_process
from lit_prefetch._core.reach import reachable
from lit_prefetch._core.sample import current, enter_sample, mark_phase, restored
from lit_prefetch._core.traits import has_trait
from lit_prefetch._storage.retrying import StorageError, retried
from lit_prefetch._workers import inspection
from lit_prefetch._workers.collate import collate
from lit_prefetch._workers.fusing import Fusing
from lit_prefetch.datasets.base import BuiltIn
from lit_prefetch.datasets.image_records import ImageRecords, image_reader
from lit_prefetch.images._fusing.packing import Packer
from lit_prefetch.samplers.order import RankBatch

_MOST_REPLACEMENTS = 100
# The files of one run are in memory together.
LONGEST_RUN = 32
_CONTAINERS = (list, tuple, range, np.ndarray, torch.Tensor)


@dataclass(frozen=True)
class BatchTask:
    batch: RankBatch
    key: int
    epoch: int
    max_bad_samples: int = 0
    advice: str = ""
    # Whether the reader of the batch expands packed images.
    expands: bool = False


@dataclass
class LoadedBatch:
    data: Any = None
    indices: list[Any] = field(default_factory=list)
    # The samples that were replaced, each as its source, its index and the reason.
    bad: list[tuple[str | None, Any, str]] = field(default_factory=list)
    retried_reads: int = 0


@dataclass
class PartialBatch:
    """A batch being loaded. Threads fill disjoint rows."""

    task: BatchTask
    samples: list[Any]
    indices: list[Any]
    buffer: BatchBuffer | None
    packer: Packer | None
    bad: dict[int, list[tuple[str | None, Any, str]]] = field(default_factory=dict)


def _reseeder(value: object) -> Callable[[int], object] | None:
    """albumentations' and MONAI's transforms draw from generators of their own, which a fork copies."""
    if not callable(value) or isinstance(value, Dataset):
        return None
    return albumentations.seed_function(value) or monai.seed_function(value)


def _closed(value: object) -> bool:
    return _reseeder(value) is not None or lightning_internals.is_trainer(value)


@dataclass
class Failure:
    """In place of one task's result. The tasks after it are not affected."""

    error: Exception


def _beside(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Indexing a GPU tensor with pageable memory would make the host wait for the GPU."""
    return rows.pin_memory().to(tensor.device, non_blocking=True) if tensor.is_cuda else rows


class Fetcher:
    """Holds the datasets, and is what a worker process receives."""

    def __init__(
        self,
        sources: inspection.Sources,
        collate_fn: Callable[[Any], Any] | None,
        fusing: Fusing,
        *,
        batched: bool,
        device: torch.device | None = None,
        pin: bool = False,
    ) -> None:
        self.sources, self.device, self.pin, self._batched = sources, device, pin, batched
        self.in_process = False
        self._reseeders: list[Callable[[int], object]] = []
        self._searched_for: int | None = None
        self.fusing = fusing
        self._collates = {
            name: collate_fn or next(iter(inspection.hooks(dataset, "collate_fn")), None)
            for name, dataset in sources.items()
        }
        self._known = {
            name: inspection.all_parts_have(dataset, "known_code") and self._collates[name] is None
            for name, dataset in sources.items()
        }
        self._has_built_ins = {
            name: any(isinstance(part, BuiltIn) for part in inspection.parts(dataset))
            for name, dataset in sources.items()
        }
        self._in_batches = {name: batched and inspection.loads_in_batches(dataset) for name, dataset in sources.items()}

    def is_known_code(self) -> bool:
        return all(self._known.values())

    def is_thread_safe(self) -> bool:
        safe = (inspection.all_parts_have(dataset, "thread_safe") for dataset in self.sources.values())
        return all(safe) and all(has_trait(function, "thread_safe") for function in self._collates.values())

    def move_into_process(self) -> None:
        self.in_process = True
        self.fusing = self.fusing.for_worker()

    def packer(self, source: str | None, expands: bool) -> Packer | None:
        """Images are packed where our own collation makes the batch, and it then goes to another process or device."""
        own_collate = self._batched and self._collates[source] is None
        return Packer(stays_packed=expands) if own_collate and (expands or self.in_process) else None

    def fetch(self, source: str | None, packer: Packer | None) -> AbstractContextManager[None]:
        """For loading and collating. Built-in code and plain containers call nothing that is wrapped."""
        if self._known[source] or (type(self.sources[source]) in _CONTAINERS and self._collates[source] is None):
            return nullcontext()
        return self.fusing.fetch(packer)

    def is_a_gather(self, source: str | None) -> bool:
        """Whether a batch is one indexing operation on tensors in memory."""
        dataset = self.sources[source]
        plain = type(dataset) is TensorDataset and all(x.layout == torch.strided for x in dataset.tensors)
        return plain and self._known[source] and self._batched

    def loads_in_runs(self, source: str | None) -> bool:
        """Whether the kernel takes many rows at a call, which is what keeps them off the GIL."""
        images = [part for part in inspection.parts(self.sources[source]) if isinstance(part, ImageRecords)]
        return (
            self._known[source]
            and self._batched
            and bool(images)
            and all(image_reader(part).reads_runs_natively() for part in images)
        )

    def is_divisible(self, source: str | None) -> bool:
        return not self._in_batches[source] and not self.is_a_gather(source)

    def run(self, task: BatchTask) -> LoadedBatch:
        work = self.begin(task)
        with self.fetch(task.batch.source, work.packer):
            self.load(work, 0, len(work.samples))
            return self.finish(work)

    def begin(self, task: BatchTask) -> PartialBatch:
        self.find_generators(task.key)
        count, dataset = len(task.batch.indices), self.sources[task.batch.source]
        if self._has_built_ins[task.batch.source]:
            for inner, run in inspection.runs(dataset, range(count), task.batch.indices, count):
                if isinstance(inner, BuiltIn):
                    with suppress(Exception):  # Loading the sample raises it, with its name.
                        method_of(inner, BuiltIn.read_ahead)(list(run.values()))
        own_collate = self._batched and self._collates[task.batch.source] is None
        buffer = BatchBuffer(count, self.pin and not self.in_process) if own_collate else None
        packer = self.packer(task.batch.source, task.expands)
        return PartialBatch(task, [None] * count, list(task.batch.indices), buffer, packer)

    def load(self, work: PartialBatch, start: int, stop: int) -> None:
        batch = work.task.batch
        if self.is_a_gather(batch.source):
            return
        if type(dataset := self.sources[batch.source]) in _CONTAINERS:  # No code runs, so there is nothing to seed.
            with suppress(Exception):
                work.samples[start:stop] = [dataset[index] for index in work.indices[start:stop]]
                return
        private = self._private(batch.source)
        with restored(), private or nullcontext():
            current.size = batch.size
            if self._in_batches[batch.source]:
                self._load_together(work, private)
            else:
                for row in self._load_runs(work, start, stop):
                    self._load_row(work, row, private)

    def finish(self, work: PartialBatch) -> LoadedBatch:
        batch = work.task.batch
        bad = [entry for row in sorted(work.bad) for entry in work.bad[row]]
        if self.is_a_gather(batch.source):
            rows = torch.tensor(batch.indices, device="cpu")
            gathered = [x[_beside(x, rows)] for x in self.sources[batch.source].tensors]
            return LoadedBatch([x if x.is_cpu else x.to(self.device or x.device) for x in gathered], work.indices)
        data = self.collate(batch.source, work.samples, work.task.key, batch.position, work)
        mark_phase("collate")
        return LoadedBatch(data, work.indices, bad, retried.take())

    def collate(
        self, source: str | None, samples: list[Any], key: int, position: int, work: PartialBatch | None = None
    ) -> Any:
        function = self._collates[source]
        if function is None:
            if not self._batched:
                return default_convert(samples[0])
            return collate(samples, work.indices if work else None, self.device, self.pin and not self.in_process)
        private = self._private(source)
        with restored(), private or nullcontext():
            self.seed_sample(key if work is None else derive(key, "collate"), position, private, self.in_process)
            return function(samples if self._batched else samples[0])

    def seed_sample(self, key: int, position: int, private: PrivateRandom | None, whole_process: bool) -> None:
        enter_sample(key, position)
        if not whole_process and private is None:
            return
        seed = key_at(key, position)
        (seed_process if whole_process or private is None else private.reseed)(seed)
        for number, reseed in enumerate(self._reseeders):
            reseed(key_at(seed, number) >> 32)

    def find_generators(self, key: int) -> None:
        """Look again, once a pass, for transforms with generators of their own."""
        if key != self._searched_for and not self.is_known_code():
            found = reachable([*self.sources.values(), *self._collates.values()], _closed)
            self._reseeders, self._searched_for = list(filter(None, map(_reseeder, found))), key

    def _private(self, source: str | None) -> PrivateRandom | None:
        return None if self.in_process or self._known[source] else PrivateRandom()

    def _load_runs(self, work: PartialBatch, start: int, stop: int) -> Iterable[int]:
        """Load what can be loaded without Python for each sample, and give the rows that are left."""
        task, rows = work.task, range(start, stop)
        dataset, indices = self.sources[task.batch.source], work.indices[start:stop]
        if work.buffer is None or not self._known[task.batch.source]:
            return rows
        left: list[int] = []
        for inner, run in inspection.runs(dataset, rows, indices, LONGEST_RUN):
            try:
                batched = isinstance(inner, ImageRecords)
                samples = (
                    image_reader(inner).read_run(run, task.key, task.batch.position, work.buffer) if batched else None
                )
            except StorageError:
                raise
            except Exception:  # One by one the culprit can be named or replaced.
                samples = None
            if samples is None:
                left += run
            else:
                for row, sample in zip(run, samples, strict=True):
                    work.samples[row] = sample
        return sorted(left)

    def _load_together(self, work: PartialBatch, private: PrivateRandom | None) -> None:
        task = work.task
        dataset = self.sources[task.batch.source]
        self.seed_sample(task.key, task.batch.position, private, self.in_process)
        try:
            work.samples = dataset.__getitems__(work.indices)
        except Exception as error:
            # One by one the culprit can be named or replaced. If there is none, this error stands.
            for row in range(len(work.indices) if _gives_single_samples(dataset) else 0):
                self._load_row(work, row, private)
            if not work.bad:
                explained = explain(error, f"samples {work.indices}")
                raise explained from explained.__cause__

    def _load_row(self, work: PartialBatch, row: int, private: PrivateRandom | None) -> None:
        task = work.task
        dataset, index = self.sources[task.batch.source], work.indices[row]
        seed_all = self.in_process and not self._known[task.batch.source]
        for attempt in range(_MOST_REPLACEMENTS + 1):
            self.seed_sample(task.key, task.batch.position + row, private, seed_all)
            try:
                inner, place = inspection.locate(dataset, index)
                work.samples[row], work.indices[row] = inner[place], index
                mark_phase("transform")
                return
            except Exception as error:
                path = inspection.sample_path(dataset, index)
                note = f"sample {index}" + (f", {path}" if path and path not in str(error) else "")
                note += f" of source {task.batch.source!r}" if task.batch.source else ""
                if (
                    not task.max_bad_samples
                    or attempt == _MOST_REPLACEMENTS
                    or isinstance(error, MemoryError | StorageError)
                ):
                    explained = explain(error, note if isinstance(error, StorageError) else f"{note}; {task.advice}")
                    raise explained from explained.__cause__
                work.bad.setdefault(row, []).append((task.batch.source, index, f"{error} ({note})"))
            index = derive(task.key, "replace", task.batch.position + row, attempt) % len(dataset)


def _gives_single_samples(dataset: object) -> bool:
    inner = inspection.locate(dataset, 0)[0]
    return getattr(type(inner), "__getitem__", None) not in (None, torch.utils.data.Dataset.__getitem__)
