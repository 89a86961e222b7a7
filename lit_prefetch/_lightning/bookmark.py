"""A train loader's state as of the last batch that was trained on, however far it has been read ahead."""

import copy
from collections import deque
from typing import Any

from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.resume import Resume
from lit_prefetch._loading import foreign
from lit_prefetch._loading.epochs import Cursor, EpochLoader
from lit_prefetch._loading.reader import Pass


class Bookmark:
    """A state is a ``Cursor`` for a loader of ours, and a ``state_dict`` for a foreign one.

    ``number`` is the loader's place among the ``count`` train loaders that have a state, if it has one.
    """

    def __init__(self, loader: Any, context: Context, number: int | None, count: int) -> None:
        self._loader, self._context, self._number, self._count = loader, context, number, count
        self._ours = isinstance(loader, EpochLoader)
        # The state before the epoch, and after each of its latest batches.
        self._history: deque[Any] = deque(maxlen=0)
        self._resumed: tuple[Resume, Any] | None = None

    def stored(self, resume: Resume) -> Any:
        """The state to go on from, or ``None`` if a foreign loader needs none."""
        if self._resumed is None or self._resumed[0] is not resume:
            state = None if self._number is None else resume.state_of(self._number, self._count)
            epoch, step, over = resume.position
            if self._ours:
                cursor = None if state is None else self._loader._restore(state, bool(step) and not over)
                state = cursor if cursor is not None and step else Cursor(epoch, 0, step if resume.aligned else 0)
            elif state is not None and resume.after_a_pass:
                self._loader.load_state_dict(state)
                iter(self._loader)  # Takes the finished pass with it, so that the next is a full one.
                state = None
            self._resumed = (resume, state)
        return self._resumed[1]

    def begin_epoch(self, current: Pass, cursor: Cursor) -> Cursor:
        """Bring the loader to where the epoch starts, or on resume goes on."""
        resume = self._context.resume
        self._history = deque(maxlen=self._context.trainer.accumulate_grad_batches + 3)
        if self._ours:
            cursor = cursor if resume is None else self.stored(resume)._replace(epoch=cursor.epoch)
            self._history.append(cursor)
            return cursor
        if resume is not None:
            state = self.stored(resume)
            if self._context.before_first_epoch:  # Lightning reads an unsized loader before it calls set_epoch.
                foreign.set_epoch(self._loader, self._context.epoch())
            if state is not None:
                self._loader.load_state_dict(copy.deepcopy(state))
        if self._number is not None:
            if current.iterator is None:
                current.iterator = foreign.open_iterator(self._loader)
            self._history.append(copy.deepcopy(self._loader.state_dict()))
        return cursor

    def note(self, state: Any) -> None:
        self._history.append(state)

    def state_dict(self, back: int = 0) -> Any:
        """As of the last batch that was trained on, or ``back`` batches before it."""
        if self._history:
            state = self._history[max(0, len(self._history) - 1 - back - self._context.untrained())]
        elif self._context.resume is not None:
            state = self.stored(self._context.resume)
        else:
            state = Cursor(self._context.epoch()) if self._ours else None
        if self._ours:
            return self._loader._state_at(state)
        return self._loader.state_dict() if state is None else state
