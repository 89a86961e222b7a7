"""A train loader's state as of the last batch that was trained on, however far it has been read ahead."""

from collections import deque
from typing import Any

from lit_prefetch._lightning.context import Context
from lit_prefetch._lightning.resume import Resume
from lit_prefetch._loading.source import BatchSource, Cursor, LazyIterator


class TrainedState:
    def __init__(self, source: BatchSource, context: Context, number: int | None, count: int) -> None:
        self._source, self._context, self._number, self._count = source, context, number, count
        # The source's marks before the epoch, and after each of its latest batches.
        self._history: deque[object] = deque(maxlen=0)
        self._resumed: tuple[Resume, object] | None = None

    def restored(self, resume: Resume) -> object:
        """The mark to go on from."""
        if self._resumed is None or self._resumed[0] is not resume:
            state = None if self._number is None else resume.state_of(self._number, self._count)
            self._resumed = (resume, self._source.restore(state, resume.point))
        return self._resumed[1]

    def begin_epoch(self, iterator: LazyIterator, cursor: Cursor) -> Cursor:
        """Bring the loader to where the epoch starts, or on resume goes on."""
        context = self._context
        mark = None if context.resume is None else self.restored(context.resume)
        if context.resume is not None and context.before_first_epoch and not self._source.exact:
            self._source.set_epoch(context.epoch())  # Lightning reads an unsized loader before it calls set_epoch.
        cursor, mark = self._source.seek(mark, cursor, iterator)
        self._history = deque([mark], context.trainer.accumulate_grad_batches + 3)
        return cursor

    def note(self, mark: object) -> None:
        self._history.append(mark)

    def state_dict(self, back: int = 0) -> Any:
        """As of the last batch that was trained on, or ``back`` batches before it."""
        context = self._context
        if self._history:
            mark = self._history[max(0, len(self._history) - 1 - back - context.untrained())]
        else:
            mark = None if context.resume is None else self.restored(context.resume)
        return self._source.state_at(mark, context.epoch())
