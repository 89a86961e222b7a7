"""Compare datasets: with the one in a checkpoint, with an earlier state, and with the other splits."""

import os
from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from lit_prefetch._utils.dataset_parts import group_by_part, index_bytes, is_stream, parts
from lit_prefetch._utils.keys import digest
from lit_prefetch.datasets._base import BuiltIn
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.records import ShardRecords


def fingerprint(dataset: object) -> str:
    """Return the text by which a checkpoint knows a dataset: its length, and a hash of any built-in part's samples."""
    name = type(dataset).__name__
    if is_stream(dataset) or not isinstance(dataset, Sized):
        return name
    hashed = [part._hash_of_samples().encode() for part in parts(dataset) if isinstance(part, BuiltIn)]
    hashed += [index_bytes(part.indices) for part in parts(dataset) if isinstance(part, Subset)]
    if not hashed:
        return f"{name} of {len(dataset)}"
    return f"{name} of {len(dataset)} ({digest(*hashed)})"


def image_files(dataset: object, indices: Sequence[Any]) -> list[str]:
    """Return the files of their own that these samples of a built-in dataset have. A shard guards itself."""
    paths = []
    for part, inner_indices in group_by_part(dataset, range(len(indices)), indices):
        records = part._image_reader().records if isinstance(part, ImageRecords) else None
        if records is None or (isinstance(records, ShardRecords) and not records.may_name_files):
            continue
        for index in inner_indices.values():
            with suppress(Exception):  # Loading the sample names its error.
                source, _ = records[index]
                if not isinstance(source, bytes):
                    paths.append(os.fspath(source))
    return paths
