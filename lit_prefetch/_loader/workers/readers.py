"""Choose how a dataset's samples are read. To read a new kind in whole batches, add its reader here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import Subset

from lit_prefetch._utils.batch_reader import BatchReader, PartialBatch, ReadCost
from lit_prefetch._utils.dataset_parts import CONTAINERS, all_parts_have, has_getitems, hooks, items_at, open_parts
from lit_prefetch._utils.traits import BUILT_IN, THREAD_SAFE, has_trait
from lit_prefetch.datasets._batch_reader import BuiltInReader, has_built_in_part
from lit_prefetch.datasets._gather.gatherer import Gatherer, can_gather
from lit_prefetch.datasets._gather.tracing import Tracer, trace
from lit_prefetch.images._datasets import SendingFiles, can_send_files


@dataclass(frozen=True)
class DatasetEntry:
    dataset: Any
    # The user's or the dataset's own. `None` stands for default collation.
    collate_fn: Callable[[Any], Any] | None
    # It is tried first, and the reader gets the batches that it leaves.
    gather: Gatherer | None
    reader: BatchReader
    # Whether the dataset and its collation run no code of a user's.
    is_built_in: bool
    is_thread_safe: bool
    # Whether the dataset loads each batch in its own `__getitems__`.
    uses_getitems: bool
    # Whether the reader's `prefetch` does anything.
    prefetches: bool
    # If its images can travel as files: it takes a batch's packer, and returns what to index in the dataset's place.
    sending_files: Callable[[Any], Any] | None = None

    def cost(self) -> ReadCost:
        return self.reader.cost() if self.gather is None else ReadCost.GATHER


class OneByOne:
    """Leaves every row to ``dataset[index]``."""

    def cost(self) -> ReadCost:
        return ReadCost.PYTHON

    def prefetch(self, indices: Sequence[Any]) -> None:
        pass

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        return rows


class IndexingReader(OneByOne):
    """For one of ``CONTAINERS``, or a dataset that is known not to draw. It saves the seeding of each sample."""

    def __init__(self, dataset: object, default_collation: bool) -> None:
        self._dataset = dataset
        self._default_collation = default_collation
        self._trace = Tracer()

    def cost(self) -> ReadCost:
        return ReadCost.GATHER if self._default_collation and type(self._dataset) in CONTAINERS else ReadCost.PYTHON

    def read(self, batch: PartialBatch, rows: range) -> Sequence[int]:
        dataset = self._dataset
        indices: Sequence[Any] = batch.indices[rows.start : rows.stop]
        try:
            while type(dataset) is Subset:
                indices = items_at(dataset.indices, indices)
                dataset = dataset.dataset
            if type(dataset) not in CONTAINERS and self._trace(dataset) is None:
                return rows
            batch.samples[rows.start : rows.stop] = items_at(dataset, indices)
        except Exception:
            return rows
        return ()


def choose_reader(dataset: object, default_collation: bool) -> BatchReader:
    if all(type(part) in CONTAINERS or trace(part) is not None for part in open_parts(dataset)):
        return IndexingReader(dataset, default_collation)
    if has_built_in_part(dataset):
        return BuiltInReader(dataset, default_collation)
    return OneByOne()


def entries_of(
    datasets: Mapping[str | None, object],
    collate_fn: Callable[[Any], Any] | None,
    batched: bool,
    device: torch.device | None,
) -> dict[str | None, DatasetEntry]:
    """Work out, for each dataset, what its workers need to know."""
    entries = {}
    for name, dataset in datasets.items():
        collate = collate_fn or next(iter(hooks(dataset, "collate_fn")), None)
        default_collation = batched and collate is None
        gathers = default_collation and can_gather(dataset)
        reader = OneByOne() if gathers else choose_reader(dataset, default_collation)
        is_plain = gathers and can_gather(dataset, with_users_classes=False)
        sends_files = default_collation and can_send_files(dataset)
        entries[name] = DatasetEntry(
            dataset=dataset,
            collate_fn=collate,
            gather=Gatherer(dataset, device) if gathers else None,
            reader=reader,
            is_built_in=is_plain or (collate is None and all_parts_have(dataset, BUILT_IN)),
            is_thread_safe=is_plain or (has_trait(collate, THREAD_SAFE) and all_parts_have(dataset, THREAD_SAFE)),
            uses_getitems=batched and has_getitems(dataset),
            prefetches=not isinstance(reader, OneByOne),
            sending_files=partial(SendingFiles, dataset) if sends_files else None,
        )
    return entries
