"""``RowGroups``: a shuffle that keeps to a few of Parquet's row groups at a time."""

import numpy as np
from torch.utils.data import ConcatDataset

from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import Indices
from lit_prefetch.samplers.multi_level import shuffled_by_parts
from lit_prefetch.samplers.order import EpochSpec, Flat, Order, Sampler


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
