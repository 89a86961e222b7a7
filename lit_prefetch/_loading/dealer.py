"""Put the workers' pieces of a stream in order, with no sample served twice and none left out."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lit_prefetch._loading.ranks import content
from lit_prefetch._loading.source import Item
from lit_prefetch._workers.stream import Piece, StreamTask, WorkerState
from lit_prefetch._workers.tasks import Failure


class Dealer:
    """The first worker reads alone, unless the stream asks which worker it is or a ``worker_init_fn`` divides it.

    Each item's ``after`` is the ``stream`` part of a cursor. ``stored`` is one of those, to go on from.
    """

    def __init__(self, first: StreamTask, workers: int, has_init: bool, stored: dict[str, Any] | None) -> None:
        self._first, self._workers, self._has_init, self._stored = first, workers, has_init, stored or {}
        self.seeks = first.stateful and "points" in self._stored
        self._readers: int | None = 1 if workers == 1 else None
        if self.seeks:
            self._check(self._stored["readers"] if self._stored["readers"] == 1 and not has_init else workers)
            self._readers = self._stored["readers"]
        self._points: list[WorkerState | None] = list(self._stored["points"]) if self.seeks else [None] * workers
        self._queues = [deque[Piece | Failure]() for _ in range(workers)]
        self._arrived, self._on_trial = 0, False

    def tasks(self) -> Iterator[StreamTask]:
        starts, tried = dict(enumerate(self._points)), set[int]()
        for number in itertools.count():
            worker = number % self._workers
            trial = self._on_trial and worker > 0 and worker not in tried
            tried.update([worker] * trial)
            active = trial or worker < (self._readers or 1)
            fresh, start = number < self._workers, starts.pop(worker, None)
            alone = self._readers == 1 or not self._has_init
            yield replace(self._first, is_first=fresh, active=active, is_probe=trial, may_read_alone=alone, start=start)

    def _check(self, readers: int) -> None:
        if self._stored.get("readers", readers) != readers:
            raise ValueError(
                f"the stream was divided among {self._stored['readers']} workers, and would now be among {readers}, so "
                f"the interrupted epoch would miss samples; resume with num_workers={self._stored['readers']}"
            )

    def _peek(self, pieces: Iterator[Piece | Failure | None], worker: int) -> Piece | Failure:
        while not self._queues[worker]:
            if (piece := next(pieces)) is not None:
                self._queues[self._arrived % self._workers].append(piece)
            self._arrived += 1
        return self._queues[worker][0]

    def _count_readers(self, pieces: Iterator[Piece | Failure | None], first: Piece) -> int:
        if first.shards_by_worker or not self._has_init:
            return self._workers if first.shards_by_worker else 1
        self._on_trial = True
        firsts = [self._peek(pieces, worker) for worker in range(self._workers)]
        self._on_trial = False
        marks = {content(piece[:2]) if isinstance(piece, Piece) else None for piece in firsts}
        if len(marks) == 1 and (mark := marks.pop()) is not None and not mark.blank:
            return 1
        warnings.warn(
            "The stream's workers begin with different samples, so its worker_init_fn is taken to divide it among "
            "them, as in DataLoader. If it does not, set num_workers=1.",
            stacklevel=2,
        )
        return self._workers

    def _mark(self, turn: int, tail: int = 0) -> dict[str, Any]:
        where = {"points": list(self._points), "turn": turn, "tail": tail} if self._first.stateful else {}
        return {"readers": self._readers, **where}

    def items(
        self, pieces: Iterator[Piece | Failure | None], drop_last: bool, collate: Callable[[list[Any], int], Any]
    ) -> Iterator[Item]:
        """Workers take turns. Their leftovers are joined, so only the last batch is short."""
        while self._readers is None:
            if isinstance(first := self._peek(pieces, 0), Failure):
                self._queues[0].popleft()
                yield Item(None, error=first.error)
            else:
                self._readers = self._count_readers(pieces, first)
        self._check(self._readers)
        size, turn = self._first.batch_size, self._stored.get("turn", 0) if self.seeks else 0
        rounds = [(point[0] if point else 0) // size for point in self._points]
        rests: dict[int, list[Any]] = {}
        while len(rests) < self._readers:
            worker, turn = turn, (turn + 1) % self._readers
            if worker not in rests:
                piece = self._peek(pieces, worker)
                self._queues[worker].popleft()
                if isinstance(piece, Failure):
                    yield Item(None, error=piece.error)
                elif piece.leftovers is not None:
                    rests[worker] = piece.leftovers
                else:
                    self._points[worker], rounds[worker] = piece.state, rounds[worker] + 1
                    yield Item(piece.batch, after=self._mark(turn), samples=size)
                del piece
        rest = [sample for worker in sorted(rests, key=lambda n: (rounds[n], n)) for sample in rests[worker]]
        done = self._stored.get("tail", 0) if self.seeks else 0
        for number, start in list(enumerate(range(0, len(rest) - (size - 1) * drop_last, size)))[done:]:
            samples = rest[start : start + size]
            yield Item(
                collate(samples, len(rest) - start - len(samples)),
                after=self._mark(0, number + 1),
                samples=len(samples),
            )
