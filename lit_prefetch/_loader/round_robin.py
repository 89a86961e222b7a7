"""Take a stream's batches from its workers in turn, with no sample served twice and none left out."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lit_prefetch._loader.stream_sharding import are_alike, content
from lit_prefetch._loader.workers.stream import Piece, StreamTask, WorkerState
from lit_prefetch._loader.workers.tasks import Failure
from lit_prefetch._prefetch.deferred import Receiver, resolve
from lit_prefetch._prefetch.source import Item
from lit_prefetch._utils.errors import warn
from lit_prefetch.samplers.order import count_batches

# The answers to `RoundRobin.tasks`, in their order. A worker that is not reading answers `None`.
_Pieces = Iterator[Piece | Failure | None]


class RoundRobin:
    """Worker 0 reads alone, unless the stream asks which worker it is in or a ``worker_init_fn`` divides it.

    Each item's ``state`` is the ``stream`` part of a cursor. ``stored`` is one of those, to go on from. Its keys are
    part of the stored format:

    - ``readers``: how many workers read the stream
    - ``points``: the state of each worker
    - ``turn``: the worker whose batch is next
    - ``tail``: how many of the batches that were made from leftovers have been served
    """

    def __init__(self, task: StreamTask, workers: int, has_init: bool, stored: dict[str, Any] | None) -> None:
        self._task = task
        self._workers = workers
        self._has_init = has_init
        self._stored = stored or {}
        # Whether the pass goes on from the stream's own state. If not, it starts from the beginning.
        self.seeks = task.stateful and "points" in self._stored
        # It is `None` until the first batches show how many workers have samples of their own.
        self._readers: int | None = 1 if workers == 1 else None
        self._states: list[WorkerState | None] = [None] * workers
        if self.seeks:
            read_alone = self._stored["readers"] == 1 and not has_init
            self._check_readers(1 if read_alone else workers)
            self._readers = self._stored["readers"]
            self._states = list(self._stored["points"])
        self._queues = [deque[Piece | Failure]() for _ in range(workers)]
        self._answers = 0
        self._is_probing = False

    def tasks(self) -> Iterator[StreamTask]:
        """Yield tasks without end. Task n goes to worker n modulo their number."""
        starts = dict(enumerate(self._states))
        probed = set[int]()
        for number in itertools.count():
            worker = number % self._workers
            is_probe = self._is_probing and worker > 0 and worker not in probed
            if is_probe:
                probed.add(worker)
            yield replace(
                self._task,
                is_first=number < self._workers,
                start=starts.pop(worker, None),
                active=is_probe or worker < (self._readers or 1),
                is_probe=is_probe,
                may_read_alone=self._readers == 1 or not self._has_init,
            )

    def items(self, pieces: _Pieces, drop_last: bool, collate: Callable[..., Any]) -> Iterator[Item]:
        """Workers take turns. Their leftovers are joined, so only the last batch is short."""
        while self._readers is None:
            first = self._peek(pieces, 0)
            if isinstance(first, Failure):
                self._queues[0].popleft()
                yield Item(None, error=first.error)
            else:
                self._readers = self._count_readers(pieces, first)
            del first
        self._check_readers(self._readers)
        leftovers: list[Any] = []
        yield from self._full_batches(pieces, self._readers, leftovers)
        yield from self._leftover_batches(leftovers, drop_last, collate)

    def _full_batches(self, pieces: _Pieces, readers: int, leftovers: list[Any]) -> Iterator[Item]:
        """At the end, add the workers' last samples to ``leftovers``, in the order in which the workers ended."""
        size = self._task.batch_size
        turn = self._stored.get("turn", 0) if self.seeks else 0
        batches_served = [0 if state is None else state[0] // size for state in self._states]
        ended: dict[int, list[Any]] = {}
        while len(ended) < readers:
            worker = turn
            turn = (turn + 1) % readers
            if worker in ended:
                continue
            piece = self._peek(pieces, worker)
            self._queues[worker].popleft()
            if isinstance(piece, Failure):
                yield Item(None, error=piece.error)
            elif piece.leftovers is not None:
                ended[worker] = piece.leftovers
            else:
                self._states[worker] = piece.state
                batches_served[worker] += 1
                yield Item(piece.batch, state=self._state(turn), samples=size)
            del piece
        for worker in sorted(ended, key=lambda worker: (batches_served[worker], worker)):
            leftovers += ended[worker]

    def _leftover_batches(self, leftovers: list[Any], drop_last: bool, collate: Callable[..., Any]) -> Iterator[Item]:
        size = self._task.batch_size
        served = self._stored.get("tail", 0) if self.seeks else 0
        for number in range(served, count_batches(len(leftovers), size, drop_last)):
            samples = leftovers[number * size : (number + 1) * size]
            samples_after = len(leftovers) - number * size - len(samples)
            batch = collate(samples, position=samples_after)
            yield Item(batch, state=self._state(turn=0, tail=number + 1), samples=len(samples))

    def _state(self, turn: int, tail: int = 0) -> dict[str, Any]:
        if not self._task.stateful:
            return {"readers": self._readers}
        return {"readers": self._readers, "points": list(self._states), "turn": turn, "tail": tail}

    def _check_readers(self, readers: int) -> None:
        before = self._stored.get("readers", readers)
        if before != readers:
            raise ValueError(
                f"the stream was divided among {before} workers, and would now be among {readers}, so "
                f"the interrupted epoch would miss samples; resume with num_workers={before}"
            )

    def _peek(self, pieces: _Pieces, worker: int) -> Piece | Failure:
        """Return the worker's next piece, and leave it in its queue."""
        while not self._queues[worker]:
            piece = next(pieces)
            if isinstance(piece, Piece) and piece.has_deferred and self._task.receiver is Receiver.HOST:
                piece = piece._replace(batch=resolve(piece.batch), has_deferred=False)
            if piece is not None:
                self._queues[self._answers % self._workers].append(piece)
            self._answers += 1
        return self._queues[worker][0]

    def _count_readers(self, pieces: _Pieces, first: Piece) -> int:
        if first.shards_by_worker:
            return self._workers
        if not self._has_init or self._workers_begin_alike(pieces):
            return 1
        warn(
            "The stream's workers begin with different samples, so its worker_init_fn is taken to divide it among "
            "them, as in DataLoader. If it does not, set num_workers=1."
        )
        return self._workers

    def _workers_begin_alike(self, pieces: _Pieces) -> bool:
        self._is_probing = True
        firsts = [self._peek(pieces, worker) for worker in range(self._workers)]
        self._is_probing = False
        return are_alike([content((p.batch, p.leftovers)) if isinstance(p, Piece) else None for p in firsts])
