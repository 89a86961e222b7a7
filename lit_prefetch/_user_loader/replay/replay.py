"""``Replay``: the state of a user's loader that has none of its own. It is a stored format: see ``docs/formats.md``."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from lit_prefetch._adapters import torch_internals
from lit_prefetch._rng.generators import Generators, States
from lit_prefetch._user_loader.fusing import UserLoaderFusing, data_loaders
from lit_prefetch._user_loader.replay.recording import MAX_ENTRIES, Draws, PassStart, Point, Recording
from lit_prefetch._user_loader.replay.sampler_memory import SamplerMemory
from lit_prefetch._user_loader.replay.worker_states import StatesByWorker, WorkerStates
from lit_prefetch._utils.iterators import length_of
from lit_prefetch._utils.keys import derive, digest

StateDict = dict[str, Any]


class RecordedLoader(NamedTuple):
    """The loader that is recorded, and how it is read."""

    loader: Any
    fusing: UserLoaderFusing
    name: str
    one_shot: bool
    reads_ahead: bool


class ReplayMark(NamedTuple):
    """A point, and what the consumer had done by then. It is cheap to take at every step."""

    point: Point | None
    own_generators: States
    next_read_from: States | None


class _Workers(NamedTuple):
    states: WorkerStates
    # The generators from which they were seeded.
    seeded_from: States


def position_only(stored: StateDict) -> StateDict:
    """Keep of a state dict only how many batches to skip, which is the same on all ranks."""
    return {"is_over": stored["is_over"], "batches": stored["batches"]}


class Replay:
    """Records each pass over a loader, and starts the first from a state dict if it was given one.

    It outlives a loader that the trainer reloads, as the sampler and the workers may too.
    """

    def __init__(self, device: torch.device, report: Callable[[list[str]], None]) -> None:
        self._device = device
        # It is told what a resume could not restore.
        self._report = report
        self._memory = SamplerMemory()
        self._subject: RecordedLoader | None = None
        self._latest: Recording | None = None
        self._followed: Recording | None = None
        # The point of the last batch that was delivered, and the one before.
        self._delivered: deque[Point] = deque(maxlen=2)
        self._workers: _Workers | None = None
        self._pending: StateDict | None = None
        # That of the latest pass.
        self._key = 0
        # Whether the consumer has run the pass that it follows to its end.
        self.has_ended = False
        # Why the latest pass cannot be restored.
        self._lost: list[str] = []

    def attach(self, subject: RecordedLoader) -> None:
        if self._subject is not None and self._subject.loader is not subject.loader:
            self._workers = None
            self._latest = None
        self._subject = subject

    @property
    def _attached(self) -> RecordedLoader:
        assert self._subject is not None
        return self._subject

    def _own_generators(self) -> Generators:
        return Generators.held_by(self._attached.loader)

    # Recording

    def start(self) -> tuple[Iterator[Any], Recording]:
        """Return ``iter(loader)`` and its recording."""
        self.start_persistent_workers()
        stored = self._pending
        self._pending = None
        if stored is not None:
            iterator, recording = self._start_from(stored)
        elif self._attached.one_shot and self._latest is not None:
            iterator, recording = self._iterate(), self._latest
        else:
            iterator, recording = self._start({})
        self._latest = recording
        if self._followed is None:
            self.follow(recording)
        return iterator, recording

    def follow(self, recording: Recording) -> None:
        """Note that the consumer takes its batches from this pass."""
        if recording is not self._followed:
            self._followed = recording
            self.has_ended = False
            self._delivered.append(recording.point)
        if recording is not self._latest and torch_internals.uses_persistent_workers(self._attached.loader):
            self._lost.append("its order, as a second iterator reset its persistent workers in mid-epoch")

    def deliver(self, point: Point) -> None:
        self._delivered.append(point)

    def _iterate(self) -> Iterator[Any]:
        return self._attached.fusing.start()

    def _start(self, stored: StateDict) -> tuple[Iterator[Any], Recording]:
        loader = self._attached.loader
        process = Generators.of_process(self._device)
        own = self._own_generators()
        is_data_loader = torch_internals.can_skip_batches(loader)
        reuses_workers = torch_internals.has_running_workers(loader)
        self._key = stored.get("key", derive(self._key, digest(torch.get_rng_state().numpy())))
        start = PassStart((process | own).capture(), self._memory.capture(loader), reuses_workers, self._key)
        draws = Draws(tuple(stored.get("draws", ())), stored.get("has_all_draws", True))
        recording = Recording(start, process, own, draws)
        skipped = stored.get("batches", 0)
        workers = loader.num_workers if is_data_loader else 0
        worker_states = self._stored_worker_states(stored)
        has_sampler = is_data_loader and not isinstance(loader.dataset, IterableDataset)
        # Batch k goes to worker k mod n, but a new pass begins with worker 0.
        empty_tasks = skipped % workers if has_sampler and workers else 0

        with ExitStack() as stack:
            if workers and not reuses_workers:
                self._workers = _Workers(WorkerStates(worker_states), start.generators)
                stack.enter_context(self._workers.states.starting())
            if has_sampler:
                tap = recording.tap(torch_internals.index_sampler(loader), skipped, empty_tasks)
                stack.enter_context(torch_internals.index_sampler_replaced(loader, tap))
            iterator = self._iterate()
        reports = self._workers.states if workers and self._workers is not None else None
        if reuses_workers and reports is not None:
            worker_states = reports.before_pass
        self._lost = []
        if has_sampler:
            recording.skip_batches()
            for _ in range(empty_tasks):
                next(iterator)
            recording.begin(skipped, reports, worker_states)
        else:
            recording.begin(0, reports, worker_states)
            self._read_through(iterator, recording, skipped)
        return iterator, recording

    def _read_through(self, iterator: Iterator[Any], recording: Recording, batches: int) -> None:
        if batches:
            next_batch = self._attached.fusing.reader(iterator, self._attached.fusing.receiver)
            with suppress(StopIteration):
                for _ in range(batches):
                    recording.read(next_batch)

    # Saving

    def place(self, untrained: int = 0) -> ReplayMark:
        """``untrained`` is 1 if the consumer holds the last batch that was delivered in reserve."""
        recording = self._followed
        if recording is None:
            return ReplayMark(None, self._own_generators().capture(), None)
        last = self._delivered[-1]
        own = recording.own_generators.capture()
        if recording.begun > last.batches and not self.has_ended:  # They are ahead of the consumer.
            own = last.own_generators
        if untrained and last.batches:
            return ReplayMark(self._delivered[0], own, last.before_last)
        return ReplayMark(last, own, None)

    def state_dict(self, place: ReplayMark, is_over: bool) -> StateDict:
        """With ``is_over``, the pass must still be the latest. The state then leads to the next."""
        if self._pending is not None:
            return self._pending
        loader = self._attached.loader
        point = place.point
        stored: StateDict = {"own_generators": place.own_generators, "length": length_of(loader)}
        if point is None or (is_over and not self._attached.one_shot):
            stored |= {"is_over": True, "batches": 0, "memory": self._memory.capture(loader), "key": self._key}
            if self._workers is not None and torch_internals.uses_persistent_workers(loader):
                stored["workers"] = self._describe_workers(self._workers.states.latest, are_reused=True)
            return stored | {"lost": self._lost_in_workers()}
        stored |= {
            "is_over": False,
            "batches": point.batches,
            "memory": point.start.memory,
            "key": point.start.key,
            "start": point.start.generators,
            "draws": list(point.draws.entries),
            "has_all_draws": point.draws.is_complete,
            "order": tuple(point.order),
            "order_beside_images": tuple(point.beside_images.checksums),
            "has_deferred": point.beside_images.has_deferred,
            "next_read_from": place.next_read_from,
            "lost": self._lost_in_workers() + self._lost_in_pass(point),
        }
        if self._workers is not None:
            stored["workers"] = self._describe_workers(point.workers, point.start.reuses_workers)
        return stored

    def _describe_workers(self, states: StatesByWorker, are_reused: bool) -> StateDict:
        assert self._workers is not None
        seeded_from = self._workers.seeded_from if are_reused else None
        return {"count": self._attached.loader.num_workers, "states": states, "seeded_from": seeded_from}

    def _lost_in_workers(self) -> list[str]:
        if self._attached.reads_ahead:
            return ["its order and draws, as it loads ahead by itself"]
        if self._workers is not None or self._latest is None:
            return []
        if not any(map(torch_internals.holds_workers, data_loaders(self._attached.loader))):
            return []
        return ["its order and draws, as its persistent workers were started before the run, or by a wrapper"]

    def _lost_in_pass(self, point: Point) -> list[str]:
        lost = list(dict.fromkeys(self._lost))
        if any(inner.num_workers > 1 and not inner.in_order for inner in data_loaders(self._attached.loader)):
            lost.append("its order, which in_order=False leaves to the workers' timing")
        if not point.has_sampler and not point.draws.is_complete:
            lost.append(f"its draws, as it took turns with the step at one generator for over {MAX_ENTRIES} batches")
        return lost

    # Resuming

    def can_resume_from(self, stored: StateDict) -> bool:
        return "has_own_state" not in stored

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """A pass that begins inside is a new one, and the next after it still resumes."""
        pending, followed, key = self._pending, self._followed, self._key
        self._pending = None
        try:
            yield
        finally:
            self._pending, self._followed, self._key = pending, followed, key

    def resume_from(self, stored: StateDict) -> None:
        """Make the next pass go on from ``stored``. This leaves the process's generators alone."""
        loader = self._attached.loader
        torch_internals.stop_persistent_workers(loader)
        self._workers = None
        self._followed = None
        self._pending = stored
        self._key = stored.get("key", 0)
        if stored["is_over"]:  # Now, as the caller may set the sampler's epoch before the next pass.
            self._memory.restore(loader, stored.get("memory", {}))
            self._own_generators().restore(stored.get("own_generators", {}))
        self._report([f"{self._attached.name}: {what}" for what in (*stored.get("lost", ()), *self._changes(stored))])

    def _changes(self, stored: StateDict) -> Iterator[str]:
        if "length" not in stored:
            return
        loader = self._attached.loader
        if stored["own_generators"].keys() != self._own_generators().names:
            yield "its own generators, which are not the ones that it had"
        workers_then = stored["workers"]["count"] if "workers" in stored else 0
        workers_now = loader.num_workers if torch_internals.can_skip_batches(loader) else 0
        if workers_then != workers_now and (workers_then or not stored["is_over"]) and not stored["lost"]:
            yield f"its draws, and a stream's order, as num_workers was {workers_then} and is now {workers_now}"

    def _stored_worker_states(self, stored: StateDict) -> StatesByWorker:
        workers = stored.get("workers")
        fits = workers is not None and workers["count"] == getattr(self._attached.loader, "num_workers", 0)
        return stored["workers"]["states"] if fits else {}

    def start_persistent_workers(self) -> None:
        """Start the persistent workers that an earlier pass of the interrupted run had started."""
        stored = self._pending
        if stored is None:
            return
        loader = self._attached.loader
        seeded_from = stored.get("workers", {}).get("seeded_from")
        if seeded_from is not None and torch_internals.uses_persistent_workers(loader) and self._workers is None:
            self._workers = _Workers(WorkerStates(self._stored_worker_states(stored)), seeded_from)
            generators = Generators.of_process(self._device) | self._own_generators()
            with generators.kept(), self._workers.states.starting():
                generators.restore(seeded_from)
                self._attached.fusing.start_idle_workers()
        if stored["is_over"]:
            self._pending = None

    def _start_from(self, stored: StateDict) -> tuple[Iterator[Any], Recording]:
        if "start" not in stored:
            return self._start(stored)
        loader = self._attached.loader
        process = Generators.of_process(self._device)
        self._memory.restore(loader, stored["memory"])
        own = self._own_generators()
        with process.kept():
            (process | own).restore(stored["start"])
            iterator, recording = self._start(stored)
        own.restore(stored["own_generators"])
        recording.next_read_from = stored["next_read_from"]
        is_same = _has_same_order(recording.point, stored) and stored["length"] == length_of(loader)
        if not is_same and not stored["lost"]:
            loss = (
                f"{self._attached.name}: its order, so this epoch may repeat or miss samples (its data, "
                "batch size or sampler has changed, or it draws from a generator that it does not keep)"
            )
            self._report([loss])
        return iterator, recording


def _has_same_order(point: Point, stored: StateDict) -> bool:
    order = point.order
    of_all, of_last = stored["order"]
    if "order_beside_images" in stored and (stored["has_deferred"] or point.beside_images.has_deferred):
        order = point.beside_images.checksums
        of_all, of_last = stored["order_beside_images"]
    # Without all its draws, a sampler can still go on if it has no memory of the batches before.
    same_batches = order.of_all == of_all if stored["has_all_draws"] else order.of_last == of_last
    return bool(same_batches and point.batches == stored["batches"])
