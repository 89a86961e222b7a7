"""Shard a stream among ranks, and find out whether it needs that."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from lit_prefetch._prefetch.deferred import resolve
from lit_prefetch._prefetch.source import Item
from lit_prefetch._utils.errors import warn
from lit_prefetch._utils.keys import digest
from lit_prefetch._utils.ranks import Gather


class Content(NamedTuple):
    """What two batches are compared by."""

    digest: str
    # Whether all its samples are equal. Two such batches are no evidence of duplicates.
    is_constant: bool


def _values(value: object) -> Iterator[object]:
    """Yield the leaves of a batch, with tensors as arrays."""
    if isinstance(value, Mapping):
        yield from _values(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _values(item)
    elif is_dataclass(value):
        yield from _values([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, torch.Tensor) and not (value.is_nested or value.is_quantized or value.is_meta):
        dense = value.detach().cpu().to_dense()
        yield (dense.double() if dense.is_floating_point() else dense).numpy()
    else:
        yield value


def content(batch: object) -> Content | None:
    """Return ``None`` if any part of the batch cannot be compared."""
    arrays = []
    scalars = []
    for value in _values(resolve(batch)):
        if isinstance(value, np.ndarray) and value.dtype != object:
            arrays.append(np.atleast_1d(value))
        elif value is None or isinstance(value, str | bytes | int | float | np.generic):
            scalars.append(value)
        else:
            return None
    is_constant = bool(arrays) and all(len(array) > 1 and (array == array[:1]).all() for array in arrays)
    return Content(digest(repr(scalars).encode(), *(array.tobytes() for array in arrays)), is_constant)


def are_alike(contents: Sequence[Content | None]) -> bool:
    """Whether the batches are sure to hold the same samples."""
    first = contents[0]
    return first is not None and not first.is_constant and len(set(contents)) == 1


def looks_unsharded(items: Iterator[Item], gather: Gather, name: str, rank: int) -> tuple[bool, Iterator[Item]]:
    """A collective. Return whether all ranks' streams begin alike, and the items with none missing."""
    first = list(itertools.islice(items, 1))
    contents = gather(content(first[0].data) if first and first[0].error is None else None)
    is_unsharded = are_alike(contents)
    if is_unsharded:
        warn(
            f"{name} gives every rank the same samples, which would be duplicates, so each rank now keeps one "
            f"batch in {len(contents)}. Shard by rank in the dataset to read less, or set shard_stream."
        )
    elif rank == 0:
        warn(
            f"Assuming that {name} shards itself by rank. If it does not, every rank serves every sample: pass "
            "shard_stream=True. To confirm that it does, pass shard_stream=False."
        )
    return is_unsharded, itertools.chain(first, items)


def every_nth(items: Iterator[Item], rank: int, world_size: int, pad: bool) -> Iterator[Item]:
    """Yield this rank's batches, and every error. With ``pad``, a rank that gets no batch repeats the last one."""
    count = 0
    last = None
    for item in items:
        if item.error is not None or count % world_size == rank:
            yield item
        if item.error is None:
            count += 1
            last = item
    if pad and last is not None and count <= rank:
        yield replace(last, samples=1, padding=1)
