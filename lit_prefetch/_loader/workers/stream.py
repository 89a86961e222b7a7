"""One worker's reading of an iterable dataset."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lit_prefetch._adapters import datasets_internals
from lit_prefetch._adapters.torch_internals import on_worker_info_read, set_worker_info
from lit_prefetch._loader.workers.fetch import Fetcher
from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._utils.errors import explain
from lit_prefetch._utils.keys import derive

# Where a worker is: how many samples it has read, and the dataset's own state. Checkpoints hold these.
WorkerState = tuple[int, Any]


@dataclass(frozen=True)
class StreamTask:
    """Asks a worker for its next batch."""

    key: int
    epoch: int
    batch_size: int
    # Whether to answer with the dataset's `state_dict`.
    stateful: bool = False
    # Whether no pass of the run comes before this one.
    is_first_pass: bool = True
    receiver: Receiver = Receiver.HOST
    # Whether this is the worker's first task of the pass, and the state that it then starts from.
    is_first: bool = True
    start: WorkerState | None = None
    # False while it is not known that this worker has samples of its own.
    active: bool = True
    # Read with worker 0's draws, to show whether the samples are worker 0's too.
    is_probe: bool = False
    # Whether worker 0 may read the whole stream, if the dataset does not ask which worker it is in.
    may_read_alone: bool = True


class Piece(NamedTuple):
    """A full batch; or, once a worker's stream has ended, the samples that were left over."""

    batch: Any = None
    leftovers: list[Any] | None = None
    # Whether the dataset asked which worker it is in, and so divides itself among them.
    shards_by_worker: bool = False
    state: WorkerState | None = None
    # As for `LoadedBatch`.
    has_deferred: bool = False


class StreamReader:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._samples: Iterator[Any] | None = None
        self._count = 0
        self._ended = False
        self._num_workers = 0
        self._worker_id_was_read = False
        self._reads_alone = False

    def watch_worker_info(self) -> None:
        """From now on, note whether this process asks which worker it is."""
        self._num_workers = getattr(get_worker_info(), "num_workers", 0)
        on_worker_info_read(("id", "num_workers"), self._record_worker_id_read)

    def _record_worker_id_read(self) -> None:
        self._worker_id_was_read = True

    def read(self, task: StreamTask, worker_id: int = 0) -> Piece | None:
        fetcher = self._fetcher
        entry = fetcher.entries[None]
        packer = fetcher.new_packer(entry, task.receiver)
        with fetcher.fetching(entry, packer):
            if task.is_first:
                self._start_pass(task, worker_id)
            if self._ended or not task.active:
                return None
            key = derive(task.key, 0 if task.is_probe else worker_id)
            samples = self._read_samples(task, worker_id, key)
            if task.is_first and task.start is not None:
                datasets_internals.forget_loaded_state([entry.dataset])
            shards_by_worker = self._worker_id_was_read and not self._reads_alone
            if len(samples) < task.batch_size:
                return Piece(leftovers=samples, shards_by_worker=shards_by_worker)
            state = (self._count, copy.deepcopy(entry.dataset.state_dict())) if task.stateful else None
            batch = fetcher.collate(entry, samples, derive(key, "collate"), self._count, packer=packer)
            has_deferred = packer is not None and packer.has_packed
            return Piece(batch, shards_by_worker=shards_by_worker, state=state, has_deferred=has_deferred)

    def _start_pass(self, task: StreamTask, worker_id: int) -> None:
        fetcher = self._fetcher
        self._samples = None
        self._count = 0
        self._ended = False
        fetcher.seeder.find_generators(fetcher.user_code, task.key)
        if fetcher.seeder.in_worker_process:  # As in torch: one seed for the pass, plus the worker's id.
            set_worker_info(seed=(derive(task.key, "workers") >> 1) + worker_id)
        if task.start is not None:
            self._count, state = task.start
            fetcher.entries[None].dataset.load_state_dict(copy.deepcopy(state))

    def _read_samples(self, task: StreamTask, worker_id: int, key: int) -> list[Any]:
        samples: list[Any] = []
        may_read_alone = task.may_read_alone and worker_id == 0 and self._num_workers > 1
        with self._fetcher.seeder.seeding(for_user_code=True) as seed_sample:
            while not self._ended and len(samples) < task.batch_size:
                seed_sample(key, self._count)
                self._append_next(samples)
                if may_read_alone and not self._worker_id_was_read and not self._reads_alone:
                    self._reads_alone = True
                    set_worker_info(num_workers=1)  # So a later part of the stream that does ask gets all of it.
        return samples

    def _append_next(self, samples: list[Any]) -> None:
        try:
            if self._samples is None:
                self._samples = iter(self._fetcher.entries[None].dataset)
            samples.append(next(self._samples))
        except StopIteration:
            self._ended = True
        except Exception as error:
            note = f"sample {self._count} of the stream"
            if self._num_workers > 1 and not self._count:
                note += f", which num_workers={self._num_workers} share; each needs a shard"
            explained = explain(error, note)
            raise explained from explained.__cause__
        else:
            self._count += 1
