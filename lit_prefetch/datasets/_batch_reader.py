"""The ``BatchReader`` of the built-in datasets, also inside a ``Subset`` or a ``ConcatDataset``."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lit_prefetch._rng.sample import current, restored
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._utils.batch_reader import LONGEST_RUN, PartialBatch, ReadCost
from lit_prefetch._utils.dataset_parts import all_parts_have, group_by_part, parts
from lit_prefetch._utils.traits import BUILT_IN
from lit_prefetch.datasets._base import BuiltIn
from lit_prefetch.datasets.image_records import ImageRecords


def has_built_in_part(dataset: object) -> bool:
    return any(isinstance(part, BuiltIn) for part in parts(dataset))


class BuiltInReader:
    """Starts remote reads early. If no user's code is involved, it also decodes runs of images in the kernel."""

    def __init__(self, dataset: object, default_collation: bool) -> None:
        self._dataset = dataset
        self._reads_runs = default_collation and all_parts_have(dataset, BUILT_IN)

    def cost(self) -> ReadCost:
        images = [part for part in parts(self._dataset) if isinstance(part, ImageRecords)]
        if self._reads_runs and images and all(part._image_reader().reads_runs_natively() for part in images):
            return ReadCost.NATIVE
        return ReadCost.PYTHON

    def prefetch(self, indices: Sequence[Any]) -> None:
        for part, rows in group_by_part(self._dataset, range(len(indices)), indices):
            if isinstance(part, BuiltIn):
                with suppress(Exception):  # Loading the sample raises it, with the sample's name.
                    part._start_remote_reads(list(rows.values()))

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        if not self._reads_runs:
            return rows
        left: list[int] = []
        for part, indices in group_by_part(self._dataset, rows, batch.indices[rows.start : rows.stop]):
            pairs = list(indices.items())
            for first in range(0, len(pairs), LONGEST_RUN):
                run = dict(pairs[first : first + LONGEST_RUN])
                if not _read_run(part, run, batch):
                    left += run
        return sorted(left)


def _read_run(part: object, run: dict[int, int], batch: PartialBatch) -> bool:
    """Fill in the rows of ``run``, and return whether that worked."""
    if not isinstance(part, ImageRecords) or batch.buffer is None:
        return False
    try:
        with restored():
            current.size = batch.size
            files = None if batch.packer is None else batch.packer.files
            samples = part._image_reader().read_run(run, batch.key, batch.position, batch.buffer, files)
    except StorageError:
        raise
    except Exception:
        return False
    if samples is None:
        return False
    for row, sample in zip(run, samples, strict=True):
        batch.samples[row] = sample
    return True
