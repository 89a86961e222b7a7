"""A train loader's state as of the last batch that was trained on, however far it has been read ahead."""

from collections import deque
from contextlib import nullcontext
from typing import Any, NamedTuple

from lit_prefetch._lightning.checkpoints.resume import Resume
from lit_prefetch._lightning.run import Run
from lit_prefetch._prefetch.source import Cursor, OwnIterator, Resumable
from lit_prefetch._rng.generators import Generators

# Besides the batches that are accumulated: the state before them, the step under way, and Lightning's reserve batch.
_EXTRA_STATES = 3


class StateSlot(NamedTuple):
    """A loader's place among the train loaders that have a state. ``number`` is ``None`` if it has none."""

    number: int | None
    total: int


class EndOfPass(NamedTuple):
    state: object
    ran_out: bool


class TrainedState:
    def __init__(self, resumable: Resumable, has_cursor: bool, run: Run, slot: StateSlot) -> None:
        self._resumable = resumable
        self._has_cursor = has_cursor
        self._run = run
        self._slot = slot
        # The source's states before the epoch, and after each of its latest batches.
        self._history: deque[object] = deque()
        self._epoch = -1
        self._ran_out = False
        self._end_of_earlier_pass: EndOfPass | None = None
        self._restored_from: Resume | None = None
        self._restored: object = None

    @property
    def is_saved(self) -> bool:
        return self._slot.number is not None

    def restored(self) -> object:
        """Return the state to go on from, or ``None`` if the run is not resuming."""
        resume = self._run.resume
        if resume is None:
            return None
        if resume is not self._restored_from:
            number, total = self._slot
            state_dict = None if number is None else resume.state_dict_of(number, total)
            point = resume.point._replace(ran_out=number in resume.loaders_that_ran_out)
            self._restored = self._resumable.restore(state_dict, point)
            if point.after_a_pass and state_dict is not None:
                self._end_of_earlier_pass = EndOfPass(state_dict, point.ran_out)
            self._restored_from = resume
        return self._restored

    def begin_epoch(self, iterator: OwnIterator | None, cursor: Cursor) -> Cursor:
        """Bring the loader to where the epoch starts, or on resume goes on. Return that point."""
        run = self._run
        state = self.restored()
        resume = run.resume
        if resume is not None and not resume.has_started and not self._has_cursor:
            self._resumable.set_epoch(run.epoch())  # Lightning reads an unsized loader before it calls set_epoch.
        # The restored generators are from after the draws that the interrupted run made for this pass's iterator.
        has_drawn = resume is not None and resume.has_random_state and not resume.progress.is_between_passes
        with Generators.of_process().kept() if has_drawn else nullcontext():
            cursor, state = self._resumable.seek(state, cursor, iterator)
        if self._history and self._epoch < cursor.epoch:
            self._end_of_earlier_pass = EndOfPass(self._history[-1], self._ran_out)
        self._history = deque([state])
        self._epoch = cursor.epoch
        self._ran_out = False
        return cursor

    def record(self, state: object) -> None:
        self._ran_out = False
        self._history.append(state)
        if len(self._history) > self._run.trainer.accumulate_grad_batches + _EXTRA_STATES:
            self._history.popleft()

    def record_end(self) -> None:
        self._ran_out = True

    def end_of_pass_before(self, epoch: int) -> EndOfPass | None:
        """For a user's loader. Its state from the start of a pass would lack the draws that began that pass."""
        if self._has_cursor:
            return None
        if self._history and self._epoch < epoch:
            return EndOfPass(self._history[-1], self._ran_out)
        return self._end_of_earlier_pass

    def state_dict(self, batches_back: int = 0) -> Any:
        """Return the state dict as of the last batch that was trained on, or so many batches before it."""
        if self._history:
            latest = len(self._history) - 1
            state = self._history[max(0, latest - batches_back - self._run.untrained_batches())]
        else:
            state = self.restored()
        return self._resumable.state_dict_at(state, self._run.epoch())
