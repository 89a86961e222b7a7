"""Choose a dataset's ``BatchReader``. To read a new kind of dataset in whole batches, add its reader here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from lit_prefetch._core.batch_reader import BatchReader
from lit_prefetch._core.dataset_parts import all_parts_have, has_getitems, hooks
from lit_prefetch._core.traits import BUILT_IN, THREAD_SAFE, has_trait
from lit_prefetch._workers.entry import DatasetEntry
from lit_prefetch._workers.readers import CONTAINERS, ContainerReader, OneByOne
from lit_prefetch.datasets._batch_reader import BuiltInReader, has_built_in_part
from lit_prefetch.datasets._gather.reader import GatherReader, can_gather
from lit_prefetch.datasets._sending_files import SendingFiles, can_send_files


def choose_reader(dataset: object, default_collation: bool, device: torch.device | None) -> BatchReader:
    if default_collation and can_gather(dataset):
        return GatherReader(dataset, device)
    if type(dataset) in CONTAINERS:
        return ContainerReader(dataset, default_collation)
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
        reader = choose_reader(dataset, batched and collate is None, device)
        gathers = isinstance(reader, GatherReader)
        sends_files = batched and collate is None and can_send_files(dataset)
        entries[name] = DatasetEntry(
            dataset=dataset,
            collate_fn=collate,
            reader=reader,
            is_built_in=gathers or (collate is None and all_parts_have(dataset, BUILT_IN)),
            is_thread_safe=gathers or (has_trait(collate, THREAD_SAFE) and all_parts_have(dataset, THREAD_SAFE)),
            uses_getitems=batched and has_getitems(dataset),
            prefetches=not isinstance(reader, OneByOne | GatherReader),
            sending_files=partial(SendingFiles, dataset) if sends_files else None,
        )
    return entries
