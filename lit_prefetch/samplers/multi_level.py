"""``MultiLevel`` and ``RowGroups``: shuffles that keep to a few files, or row groups, at a time."""

from functools import lru_cache

import numpy as np
from torch.utils.data import ConcatDataset

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import Indices, Permutation, derive, shuffled
from lit_prefetch.samplers.order import EpochSpec, Flat, GlobalBatch, Order, Sampler, Stepped, Take, chain


class MultiLevel(Sampler):
    """Shuffles the files of a nested ``IndexFile`` (or TFRecord shards), then each few files' records.

    A pass holds every record once, whatever the size of its file, and ranks are disjoint.

    Args:
        files_at_once: How many files are mixed at a time.
        steps_per_epoch: Make an epoch this many steps. The next goes on where it stopped.
        endless: Make one epoch that never ends.
    """

    known_code = True

    def __init__(self, *, files_at_once: int = 8, steps_per_epoch: int | None = None, endless: bool = False) -> None:
        if endless and steps_per_epoch is not None:
            raise ValueError("MultiLevel takes steps_per_epoch or endless, not both")
        self.files_at_once = check_int("files_at_once", files_at_once)
        self.steps_per_epoch = None if steps_per_epoch is None else check_int("steps_per_epoch", steps_per_epoch)
        self.endless = endless

    def _counts(self, dataset: Indexed) -> Indices:
        return np.asarray(getattr(dataset, "records_per_file", [len(dataset)]), np.int64)

    def _plan_order(self, spec: EpochSpec) -> Order:
        size = len(spec.dataset)
        counts = self._counts(spec.dataset)
        if not size or (self.steps_per_epoch is None and not self.endless):
            return Flat(spec, size, self._pass(counts, spec.key(spec.epoch)))
        if self.steps_per_epoch is None:
            return Flat(spec, None, chain(size, lambda n: self._pass(counts, spec.key(spec.epoch, n))))
        batch = spec.global_batch
        first = spec.epoch * self.steps_per_epoch * batch
        take = chain(size, lambda n: self._pass(counts, spec.key(n)), first)
        return Stepped(self.steps_per_epoch, lambda step: GlobalBatch(take, step * batch, (step + 1) * batch))

    def _pass(self, counts: Indices, key: int) -> Take:
        return shuffled_by_parts(counts, self.files_at_once, key)


def shuffled_by_parts(counts: Indices, at_once: int, key: int) -> Take:
    """Shuffle the files, which have these counts of records, and then the records of each few."""
    files = shuffled(key, len(counts))
    files = files[counts[files] > 0]
    # Lay the shuffled files end to end, then shuffle within each group of them.
    ends = np.cumsum(counts[files])
    shift = np.cumsum(counts)[files] - ends
    edges = np.append(np.append(0, ends)[:-1:at_once], ends[-1:])

    @lru_cache(maxsize=2)
    def within(group: int) -> Permutation:
        return Permutation(derive(key, group), int(edges[group + 1] - edges[group]))

    def take(start: int, stop: int) -> Indices:
        parts = []
        while start < stop:
            group = int(np.searchsorted(edges, start, "right")) - 1
            low = int(edges[group])
            high = min(stop, int(edges[group + 1]))
            parts.append(low + within(group)(start - low, high - low))
            start = high
        places = np.concatenate(parts)
        return np.asarray(places + shift[np.searchsorted(ends, places, "right")])

    return take


def _records_per_group(dataset: object) -> Indices:
    if isinstance(dataset, ConcatDataset):
        return np.concatenate(list(map(_records_per_group, dataset.datasets)))
    counts = getattr(dataset, "records_per_group", None)
    if counts is None:
        raise ValueError(
            f"RowGroups needs ParquetImages or ParquetRecords, or a ConcatDataset of them, not {type(dataset).__name__}"
        )
    return np.asarray(counts, np.int64)


class RowGroups(Sampler):
    """Shuffles the row groups of Parquet files, then each few groups' rows. A batch waits for those groups alone.

    An epoch holds every row once. Rows are mixed less than by ``Shuffle``, so it does not suit files sorted by label.

    Args:
        groups_at_once: How many row groups are mixed at a time.
    """

    known_code = True

    def __init__(self, *, groups_at_once: int = 4) -> None:
        self.groups_at_once = check_int("groups_at_once", groups_at_once)

    def _plan_order(self, spec: EpochSpec) -> Order:
        take = shuffled_by_parts(_records_per_group(spec.dataset), self.groups_at_once, spec.key(spec.epoch))
        return Flat(spec, len(spec.dataset), take)
