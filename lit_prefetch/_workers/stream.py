"""Batches from an iterable dataset, with no sample served twice by two workers."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lit_prefetch._core.closing import close
from lit_prefetch._core.keys import derive
from lit_prefetch._core.private_rng import PrivateRandom
from lit_prefetch._core.sample import restored
from lit_prefetch._core.torch_internals import set_worker_info
from lit_prefetch._workers.fetch import Fetcher, explain, seed_sample


@dataclass(frozen=True)
class StreamTask:
    """Asks a worker for its next batch. Its first task of a pass is ``fresh``."""

    key: int
    epoch: int
    batch_size: int
    fresh: bool


class Piece(NamedTuple):
    """A full batch; or, once a worker's stream has ended, the samples that were left over."""

    batch: Any = None
    rest: list[Any] | None = None


class StreamReader:
    """One worker's position in the dataset.

    A dataset that never looks at its worker's ``id`` or ``num_workers`` would give every worker the same
    samples. Such a dataset is read by the first worker alone.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._samples: Iterator[Any] | None = None
        self._count = 0
        self._ended = self._shards_itself = False

    def watch(self) -> None:
        """Note, from now on, whether this process asks which worker it is."""
        info, reader = get_worker_info(), self

        class Watched(type(info)):  # type: ignore[misc]
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                if name in ("id", "num_workers"):
                    reader._shards_itself = True
                return super().__getattribute__(name)

        set_worker_info(__class__=Watched)

    def read(self, task: StreamTask, worker: int = 0) -> Piece:
        if task.fresh:
            self._samples, self._count, self._ended = None, 0, False
        key, samples = derive(task.key, worker), list[Any]()
        private = None if self._fetcher.in_process else PrivateRandom()
        with restored(), private or nullcontext():
            while not self._ended and len(samples) < task.batch_size:
                seed_sample(key, self._count, private, self._fetcher.in_process)
                samples += self._next()
                if worker and not self._shards_itself:
                    self._ended, samples = True, []
        if len(samples) < task.batch_size:
            return Piece(rest=samples)
        return Piece(self._fetcher.collate(None, samples, derive(key, "collate"), self._count))

    def _next(self) -> list[Any]:
        try:
            if self._samples is None:
                self._samples = iter(self._fetcher.sources[None])
            sample = next(self._samples)
        except StopIteration:
            self._ended = True
            return []
        except Exception as error:
            explained = explain(error, f"sample {self._count} of the stream")
            raise explained from explained.__cause__
        self._count += 1
        return [sample]


def stream_tasks(key: int, epoch: int, batch_size: int, workers: int) -> Iterator[StreamTask]:
    return (StreamTask(key, epoch, batch_size, number < workers) for number in itertools.count())


def stream_batches(
    pieces: Iterator[Piece], workers: int, batch_size: int, drop_last: bool, collate: Callable[[list[Any], int], Any]
) -> Iterator[tuple[Any, int]]:
    """Each batch with its size. The workers' leftovers are joined, so only the last batch is short."""
    rest: deque[Any] = deque()
    ended: set[int] = set()
    try:
        for number, piece in enumerate(pieces):
            if piece.rest is None:
                yield piece.batch, batch_size
                continue
            rest.extend(piece.rest)
            ended.add(number % workers)
            if len(ended) == workers:
                break
    finally:
        close(pieces)
    while len(rest) >= (batch_size if drop_last else 1):
        samples = [rest.popleft() for _ in range(min(batch_size, len(rest)))]
        yield collate(samples, len(rest)), len(samples)
