"""``PassPlan``: which batches one of the trainer's loops will take from a loader."""

import math
from typing import NamedTuple

from lit_prefetch._loading.reader import Reader
from lit_prefetch._sources.base import PassRequest
from lit_prefetch._sources.item import Cursor


class PassPlan(NamedTuple):
    cursor: Cursor
    training: bool
    # The most batches that the loop will take in this pass.
    limit: float
    # The fewer that `max_steps` may leave.
    budget: float = math.inf

    def request(self) -> PassRequest:
        limit = None if math.isinf(self.limit) else int(self.limit)
        return PassRequest(self.cursor, limit, self.training)

    def thread_budget(self, reader: Reader) -> float:
        """Return the most batches that the pipeline's threads may read."""
        # A source with a cursor stops at the limit by itself. Asking it for one more lets it release its workers.
        if reader.capabilities.has_cursor and self.budget >= self.limit:
            return math.inf
        return self.budget
