"""One worker's reading of an iterable dataset."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lit_prefetch._adapters.torch_internals import set_worker_info
from lit_prefetch._core.errors import explain
from lit_prefetch._core.keys import derive
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.sample import restored
from lit_prefetch._workers.fetch import Fetcher

# Where a worker is: how many samples it has read, and the dataset's own state.
Point = tuple[int, Any]


@dataclass(frozen=True)
class StreamTask:
    """Asks a worker for its next batch. Its first task of a pass is ``fresh``."""

    key: int
    epoch: int
    batch_size: int
    fresh: bool
    # False while it is not known that this worker has samples of its own.
    active: bool = True
    # Read with the first worker's draws, to show whether the samples are the first worker's too.
    trial: bool = False
    # Whether a first worker that is not asked which one it is may take the stream for itself.
    may_go_alone: bool = True
    stateful: bool = False
    start: Point | None = None


class Piece(NamedTuple):
    """A full batch; or, once a worker's stream has ended, the samples that were left over."""

    batch: Any = None
    rest: list[Any] | None = None
    asked_which_worker: bool = False
    point: Point | None = None


class StreamReader:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._samples: Iterator[Any] | None = None
        self._count = self._workers = 0
        self._ended = self._shards_itself = self._alone = False

    def watch(self) -> None:
        """Note, from now on, whether this process asks which worker it is."""
        info, reader = get_worker_info(), self
        self._workers = getattr(info, "num_workers", 0)

        class Watched(type(info)):  # type: ignore[misc]
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                if name in ("id", "num_workers"):
                    reader._shards_itself = True
                return super().__getattribute__(name)

        set_worker_info(__class__=Watched)

    def read(self, task: StreamTask, worker: int = 0) -> Piece | None:
        with self._fetcher.fetch(None, self._fetcher.packer(None, expands=False)):
            return self._read(task, worker)

    def _read(self, task: StreamTask, worker: int) -> Piece | None:
        fetcher, dataset = self._fetcher, self._fetcher.sources[None]
        if task.fresh:
            self._samples, self._count, self._ended = None, 0, False
            fetcher.find_generators(task.key)
            if fetcher.in_process:  # As in torch: one seed for the pass, plus the worker's number.
                set_worker_info(seed=(derive(task.key, "workers") >> 1) + worker)
            if task.start is not None:
                self._count = task.start[0]
                dataset.load_state_dict(copy.deepcopy(task.start[1]))
        if self._ended or not task.active:
            return None
        key, samples = derive(task.key, 0 if task.trial else worker), list[Any]()
        private = None if fetcher.in_process else PrivateRandom()
        with restored(), private or nullcontext():
            while not self._ended and len(samples) < task.batch_size:
                fetcher.seed_sample(key, self._count, private, fetcher.in_process)
                samples += self._next()
                if self._workers > 1 and not (worker or self._shards_itself or self._alone) and task.may_go_alone:
                    self._alone = True
                    set_worker_info(num_workers=1)  # So a later part of the stream that does ask gets all of it.
        asked = self._shards_itself and not self._alone
        if len(samples) < task.batch_size:
            return Piece(None, samples, asked)
        point = (self._count, copy.deepcopy(dataset.state_dict())) if task.stateful else None
        return Piece(fetcher.collate(None, samples, derive(key, "collate"), self._count), None, asked, point)

    def _next(self) -> list[Any]:
        try:
            if self._samples is None:
                self._samples = iter(self._fetcher.sources[None])
            sample = next(self._samples)
        except StopIteration:
            self._ended = True
            return []
        except Exception as error:
            shared = f", which num_workers={self._workers} share; each needs a shard" * (
                self._workers > 1 and not self._count
            )
            explained = explain(error, f"sample {self._count} of the stream{shared}")
            raise explained from explained.__cause__
        self._count += 1
        return [sample]
