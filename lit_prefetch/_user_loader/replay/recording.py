"""One pass over a user's loader, with all that it takes to go on from any of its batches."""

import zlib
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from lit_prefetch._adapters import torch_internals
from lit_prefetch._prefetch.deferred import is_deferred
from lit_prefetch._rng.generators import Generators, States, changed
from lit_prefetch._user_loader.replay.sampler_memory import Memory
from lit_prefetch._user_loader.replay.worker_states import EmptyTask, StatesByWorker, WorkerStates
from lit_prefetch._utils.nesting import leaves

T = TypeVar("T")

# It bounds the size of a checkpoint: an entry for torch's generator takes 5 kB.
MAX_ENTRIES = 128


class Draws(NamedTuple):
    # The number of a read, and the states that it began with.
    entries: tuple[tuple[int, States], ...] = ()
    # False once entries had to be dropped. The first and the latest ones are kept.
    is_complete: bool = True


class DrawLog:
    """Notes a generator's state before a read that draws from it, unless the reads before have left it in that state.

    So a shuffle takes one entry, and only an iterator that takes turns with the step at one generator takes many.
    The reads that ``earlier`` has an entry for begin with those states again.
    """

    def __init__(self, generators: Generators, earlier: Draws) -> None:
        self.draws = Draws(is_complete=earlier.is_complete)
        self._generators = generators
        self._earlier = dict(earlier.entries)
        self._reads = 0
        self._left_in: States = {}

    def read(self, next_value: Callable[[], T]) -> T:
        number = self._reads
        self._reads += 1
        self._generators.restore(self._earlier.pop(number, {}))
        before = self._generators.capture()
        try:
            return next_value()
        finally:
            self._record(number, before, self._generators.capture())

    def _record(self, number: int, before: States, after: States) -> None:
        entry = {}
        for name in changed(before, after):
            if before[name] != self._left_in.get(name):
                entry[name] = before[name]
            self._left_in[name] = after[name]
        if not entry:
            return
        entries = (*self.draws.entries, (number, entry))
        if len(entries) > MAX_ENTRIES:
            self.draws = Draws((entries[0], *entries[2:]), is_complete=False)
        else:
            self.draws = Draws(entries, self.draws.is_complete)


_END = object()
_MAX_LEAVES = 8
_MAX_VALUES = 16


class PassStart(NamedTuple):
    """How things stood just before ``iter(loader)``."""

    generators: States
    memory: Memory
    # Whether the pass was served by the persistent workers of an earlier one.
    reuses_workers: bool
    # Seeds the device transform. It differs from pass to pass.
    key: int


class Checksums(NamedTuple):
    """Checksums of a sampler's batches, or else of some values of the loader's, to notice another order."""

    of_all: int = 0
    of_last: int = 0

    def after(self, indices: object) -> "Checksums":
        text = repr(indices).encode()
        return Checksums(zlib.crc32(text, self.of_all), zlib.crc32(text))


def _is_plain_tensor(value: object) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.is_cpu and value.layout == torch.strided and not value.is_nested and not value.is_quantized


def _some_values(leaf: Any) -> object:
    """Return a few values of an array. Reading those of a tensor on a device would wait for it."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return leaf.flat[:: 1 + leaf.size // _MAX_VALUES].tolist()
    if _is_plain_tensor(leaf):
        return leaf.detach().reshape(-1)[:: 1 + leaf.numel() // _MAX_VALUES].tolist()
    return None


def _is_image_batch(leaf: Any) -> bool:
    return _is_plain_tensor(leaf) and leaf.ndim == 4 and leaf.shape[1] == 3


class OrderBesideImages(NamedTuple):
    """The checksums without a batch's images. One run may defer those, where another has their values."""

    checksums: Checksums = Checksums()
    has_deferred: bool = False


class Point(NamedTuple):
    """The point after some batches of a pass."""

    start: PassStart
    batches: int
    # Whether the batches before it are skipped by their indices, and not read again.
    has_sampler: bool
    draws: Draws
    order: Checksums
    workers: StatesByWorker
    # All generators before the last of the batches was read, and the loader's own ones after it.
    before_last: States
    own_generators: States
    beside_images: OrderBesideImages = OrderBesideImages()


class Recording:
    """A sampler's batches can be skipped without loading them. Any other pass is read again up to its point."""

    def __init__(self, start: PassStart, process: Generators, own: Generators, earlier: Draws) -> None:
        self.own_generators = own
        self.point = Point(start, 0, False, earlier, Checksums(), {}, {}, {})
        # How many batches have begun to be read.
        self.begun = 0
        # The states to read the next batch with, if the interrupted run had already taken that batch.
        self.next_read_from: States | None = None
        self._generators = process | own
        self._log = DrawLog(self._generators, earlier)
        self._workers: WorkerStates | None = None
        self._has_sampler = False
        # By the number of batches that the sampler had given, until the last of them is loaded.
        self._orders: dict[int, Checksums] = {}
        # A task's number less its batch's.
        self._task_offset = 0
        self._sends_tasks = True
        self._batches: Iterator[object] = iter(())
        self._order = Checksums()
        self._beside_images = OrderBesideImages()
        self._drawn = 0
        self._skipped = 0

    def tap(self, sampler: Any, skipped: int, empty_tasks: int) -> "_Tap":
        """Return what stands for the index sampler. It begins with the empty tasks, and then the batch ``skipped``."""
        self._has_sampler = True
        self._skipped = skipped
        self._task_offset = empty_tasks - skipped
        return _Tap(sampler, partial(self._watch, empty_tasks))

    def _watch(self, empty_tasks: int, batches: Iterator[object]) -> Iterator[object]:
        self._batches = batches
        return self._tasks(empty_tasks)

    def _tasks(self, empty_tasks: int) -> Iterator[object]:
        self.skip_batches()
        for _ in range(empty_tasks):
            yield EmptyTask()
        while self._sends_tasks and (indices := self._draw_batch()) is not _END:
            yield indices

    def skip_batches(self) -> None:
        """Draw the sampler's batches that are skipped, unless that has been done."""
        while self._drawn < self._skipped and self._draw_batch() is not _END:
            pass

    def _draw_batch(self) -> object:
        indices = self._log.read(partial(next, self._batches, _END))
        if indices is not _END:
            self._order = self._order.after(indices)
            self._drawn += 1
            if self._drawn >= self._skipped:
                self._orders[self._drawn] = self._order
        return indices

    def begin(self, batches: int, workers: WorkerStates | None, worker_states: StatesByWorker) -> None:
        """Call once the iterator is at its first batch that is not skipped."""
        self._workers = workers
        self.begun = batches
        self._advance(batches, worker_states, {})

    def read(self, next_batch: Callable[[], Any]) -> Any:
        states = self.next_read_from
        self.next_read_from = None
        if states is None:
            return self._read(next_batch)
        with self._generators.kept():
            self._generators.restore(states)
            return self._read(next_batch)

    def _read(self, next_batch: Callable[[], Any]) -> Any:
        before = self._generators.capture()
        number = self.begun
        self.begun += 1
        try:
            if self._has_sampler:
                return next_batch()
            batch = self._log.read(next_batch)
            self._add_to_order(batch)
            return batch
        finally:  # A batch that fails counts too.
            self._advance(number + 1, {**self.point.workers, **self._worker_after(number)}, before)

    def _add_to_order(self, batch: object) -> None:
        first_leaves = leaves(batch)[:_MAX_LEAVES]
        found = [(leaf, values) for leaf in first_leaves if (values := _some_values(leaf)) is not None]
        self._order = self._order.after([values for _, values in found])
        checksums, has_deferred = self._beside_images
        self._beside_images = OrderBesideImages(
            checksums.after([values for leaf, values in found if not _is_image_batch(leaf)]),
            has_deferred or any(map(is_deferred, first_leaves)),
        )

    def _worker_after(self, number: int) -> StatesByWorker:
        if self._workers is None:
            return {}
        if self._has_sampler:
            return self._workers.after_task(number + self._task_offset)
        self._workers.forget_tasks()  # A stream's workers go back to the start of the pass.
        return {}

    def _advance(self, batches: int, workers: StatesByWorker, before: States) -> None:
        order = self._orders.pop(batches, Checksums()) if self._has_sampler else self._order
        own = self.own_generators.capture()
        place = (self.point.start, batches, self._has_sampler, self._log.draws)
        self.point = Point(*place, order, workers, before, own, self._beside_images)

    def finish_tasks(self, iterator: Iterator[Any]) -> None:
        """Wait for the tasks that the workers were sent past the last batch, and send no more.

        Persistent workers run those before their next pass, which therefore begins with the states after them.
        """
        self._sends_tasks = False
        for _ in range(torch_internals.WorkerIterator(iterator).tasks_left):
            with suppress(Exception):  # Torch drops the errors of these tasks too.
                next(iterator, None)


class _Tap:
    def __init__(self, sampler: Any, watch: Callable[[Iterator[object]], Iterator[object]]) -> None:
        self._sampler = sampler
        self._watch = watch

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))

    def __iter__(self) -> Iterator[object]:
        # This is no generator, because a sampler may draw in its `__iter__`, before torch draws the workers' seed.
        return self._watch(iter(self._sampler))
