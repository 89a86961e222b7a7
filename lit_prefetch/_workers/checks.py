"""Choose the batches in which worker processes look for side effects."""

from collections.abc import Mapping

from lit_prefetch._core.dataset_parts import group_by_part, innermost_parts
from lit_prefetch._workers.entry import DatasetEntry
from lit_prefetch._workers.tasks import BatchTask

_LEAST_SAMPLES = 64
# A check takes time, so a smaller batch counts as this many samples.
_LEAST_FOR_A_BATCH = 8
_MOST_BATCHES = 32


class Checks:
    """The first samples are checked, and the first batch that has any of each part of the data."""

    def __init__(self, entries: Mapping[str | None, DatasetEntry]) -> None:
        self._entries = entries
        self._samples_left = _LEAST_SAMPLES
        self._batches_left = _MOST_BATCHES
        self._parts_left = {id(part) for entry in entries.values() for part in innermost_parts(entry.dataset)}
        # The checks whose results have not come.
        self.under_way = 0

    @property
    def are_complete(self) -> bool:
        return self._has_asked_for_all and not self.under_way

    @property
    def _has_asked_for_all(self) -> bool:
        return self._samples_left <= 0 and not self._parts_left

    def added_to(self, task: BatchTask) -> BatchTask:
        """Return the task, with a check if one is due."""
        if self._has_asked_for_all or not self._batches_left:
            return task
        indices = task.batch.indices
        groups = group_by_part(self._entries[task.batch.source].dataset, range(len(indices)), indices)
        new_parts = self._parts_left & {id(part) for part, _ in groups}
        if self._samples_left <= 0 and not new_parts:
            return task
        self._parts_left -= new_parts
        self._samples_left -= max(len(indices), _LEAST_FOR_A_BATCH)
        self._batches_left -= 1
        self.under_way += 1
        return task._replace(checks_side_effects=True)
