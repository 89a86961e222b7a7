"""Load the samples of one batch, the same way inline, on a thread or in a worker process."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_convert

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import derive, key_at
from lit_prefetch._core.private_rng import PrivateRandom, seed_process
from lit_prefetch._core.sample import BatchBuffer, current, finished, restored
from lit_prefetch._loading import inspection
from lit_prefetch._loading.collate import collate
from lit_prefetch.samplers.order import Draw

_MOST_REPLACEMENTS = 100


@dataclass(frozen=True)
class Task:
    draw: Draw
    key: int
    epoch: int
    max_bad_samples: int = 0
    advice: str = ""


@dataclass
class Fetched:
    data: Any = None
    indices: list[Any] = field(default_factory=list)
    # The samples that were replaced, each as its source, its index and the reason.
    bad: list[tuple[str | None, Any, str]] = field(default_factory=list)


@dataclass
class Work:
    """A batch being loaded. Threads fill disjoint rows."""

    task: Task
    samples: list[Any]
    indices: list[Any]
    buffer: BatchBuffer | None
    bad: dict[int, list[tuple[str | None, Any, str]]] = field(default_factory=dict)


def seed_sample(key: int, position: int, private: PrivateRandom | None, whole_process: bool) -> None:
    current.key, current.position, current.calls, current.rng = key, position, 0, None
    if whole_process:
        seed_process(key_at(key, position))
    elif private is not None:
        private.reseed(key_at(key, position))


def explain(error: Exception, note: str) -> Exception:
    """``error`` with ``note`` in its message, keeping its type wherever that can be done."""
    original = error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    elif len(original) <= 1 and not isinstance(error, StopIteration):
        error.args = (f"{original[0]} ({note})" if original else note,)
    if note in str(error) or repr(note)[1:-1] in str(error):
        return error
    error.args = original
    wrapper = DataError(f"{type(error).__name__}: {error} ({note})")
    wrapper.__cause__ = error
    return wrapper


class Fetcher:
    """Holds the datasets, and is what a worker process receives."""

    def __init__(
        self,
        sources: inspection.Sources,
        collate_fn: Callable[[Any], Any] | None,
        *,
        batched: bool,
        device: torch.device | None = None,
        pin: bool = False,
    ) -> None:
        self.sources, self.device, self.pin, self._batched = sources, device, pin, batched
        self.in_process = False
        self._collates = {
            name: collate_fn or next(iter(inspection.hooks(dataset, "collate_fn")), None)
            for name, dataset in sources.items()
        }
        self._quiet = {
            name: inspection.suits_threads(dataset) and self._collates[name] is None
            for name, dataset in sources.items()
        }
        self._whole = {name: inspection.loads_in_batches(dataset) for name, dataset in sources.items()}

    def is_known_code(self) -> bool:
        return all(self._quiet.values())

    def is_a_gather(self, source: str | None) -> bool:
        """Whether a batch is one indexing operation on tensors in memory."""
        dataset = self.sources[source]
        plain = type(dataset) is TensorDataset and all(x.layout == torch.strided for x in dataset.tensors)
        return plain and self._quiet[source] and self._batched

    def is_divisible(self, source: str | None) -> bool:
        return not self._whole[source] and not self.is_a_gather(source)

    def run(self, task: Task) -> Fetched:
        work = self.begin(task)
        self.load(work, 0, len(work.samples))
        return self.finish(work)

    def begin(self, task: Task) -> Work:
        count = len(task.draw.indices)
        own_collate = self._batched and self._collates[task.draw.source] is None
        buffer = BatchBuffer(count, self.pin and not self.in_process) if own_collate else None
        return Work(task, [None] * count, list(task.draw.indices), buffer)

    def load(self, work: Work, start: int, stop: int) -> None:
        draw = work.task.draw
        if self.is_a_gather(draw.source):
            return
        private = self._private(draw.source)
        with restored(), private or nullcontext():
            current.size, current.buffer = draw.size, work.buffer
            if self._whole[draw.source]:
                self._load_together(work, private)
            else:
                for row in range(start, stop):
                    self._load_row(work, row, private)

    def finish(self, work: Work) -> Fetched:
        draw = work.task.draw
        bad = [entry for row in sorted(work.bad) for entry in work.bad[row]]
        if self.is_a_gather(draw.source):
            rows = torch.tensor(draw.indices, device="cpu")
            gathered = [tensor[rows] for tensor in self.sources[draw.source].tensors]
            return Fetched([x if x.is_cpu else x.to(self.device or x.device) for x in gathered], work.indices)
        data = self.collate(draw.source, work.samples, derive(work.task.key, "collate"), draw.position, work)
        finished("collate")
        return Fetched(data, work.indices, bad)

    def collate(self, source: str | None, samples: Any, key: int, position: int, work: Work | None = None) -> Any:
        function = self._collates[source]
        if function is None:
            if not self._batched:
                return default_convert(samples[0])
            return collate(samples, work.indices if work else None, self.device, work.buffer if work else None)
        private = self._private(source)
        with restored(), private or nullcontext():
            seed_sample(key, position, private, self.in_process)
            return function(samples if self._batched else samples[0])

    def _private(self, source: str | None) -> PrivateRandom | None:
        return None if self.in_process or self._quiet[source] else PrivateRandom()

    def _load_together(self, work: Work, private: PrivateRandom | None) -> None:
        task = work.task
        dataset = self.sources[task.draw.source]
        seed_sample(task.key, task.draw.position, private, self.in_process)
        try:
            work.samples = dataset.__getitems__(work.indices)
        except Exception as error:
            # One by one the culprit can be named or replaced. If there is none, this error stands.
            for row in range(len(work.indices) if _gives_single_samples(dataset) else 0):
                self._load_row(work, row, private)
            if not work.bad:
                explained = explain(error, f"samples {work.indices}")
                raise explained from explained.__cause__

    def _load_row(self, work: Work, row: int, private: PrivateRandom | None) -> None:
        task = work.task
        dataset, index = self.sources[task.draw.source], work.indices[row]
        seed_all = self.in_process and not self._quiet[task.draw.source]
        for attempt in range(_MOST_REPLACEMENTS + 1):
            seed_sample(task.key, task.draw.position + row, private, seed_all)
            current.row = row
            try:
                inner, place = inspection.locate(dataset, index)
                work.samples[row], work.indices[row] = inner[place], index
                finished("transform")
                return
            except Exception as error:
                path = inspection.sample_path(dataset, index)
                note = f"sample {index}" + (f", {path}" if path and path not in str(error) else "")
                note += f" of source {task.draw.source!r}" if task.draw.source else ""
                if not task.max_bad_samples or attempt == _MOST_REPLACEMENTS or isinstance(error, MemoryError):
                    explained = explain(error, f"{note}; {task.advice}")
                    raise explained from explained.__cause__
                work.bad.setdefault(row, []).append((task.draw.source, index, f"{error} ({note})"))
            index = derive(task.key, "replace", task.draw.position + row, attempt) % len(dataset)


def _gives_single_samples(dataset: Any) -> bool:
    inner = inspection.locate(dataset, 0)[0]
    return getattr(type(inner), "__getitem__", None) not in (None, torch.utils.data.Dataset.__getitem__)
