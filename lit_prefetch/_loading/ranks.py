"""Keep ranks exact on sources that have no global order."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from lit_prefetch._core.keys import digest
from lit_prefetch._loading.source import Gather, Item


class Content(NamedTuple):
    digest: str
    # Whether it is all one value, which would be no evidence of anything.
    blank: bool


def _values(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _values(item)
    elif is_dataclass(value):
        yield from _values([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, torch.Tensor) and not (value.is_nested or value.is_quantized or value.is_meta):
        dense = value.detach().cpu().to_dense()
        yield (dense.double() if dense.is_floating_point() else dense).numpy()
    else:
        yield value


def content(batch: object) -> Content | None:
    """``None`` if any part of the batch cannot be compared."""
    values = list(_values(batch))
    arrays = [np.atleast_1d(value) for value in values if isinstance(value, np.ndarray) and value.dtype != object]
    plain = [value for value in values if value is None or isinstance(value, str | bytes | int | float | np.generic)]
    if len(arrays) + len(plain) < len(values):
        return None
    blank = bool(arrays) and all(len(array) > 1 and (array == array[:1]).all() for array in arrays)
    return Content(digest(repr(plain).encode(), *(array.tobytes() for array in arrays)), blank)


def looks_unsharded(items: Iterator[Item], gather: Gather, name: str, rank: int) -> tuple[bool, Iterator[Item]]:
    """Whether all ranks' streams provably begin alike; and the batches, with none missing."""
    first = list(itertools.islice(items, 1))
    marks = gather(content(first[0].data) if first and first[0].error is None else None)
    same = marks[0] is not None and len(set(marks)) == 1 and not marks[0].blank
    if same:
        warnings.warn(
            f"{name} gives every rank the same samples, which would be duplicates, so each rank now keeps one "
            f"batch in {len(marks)}. Shard by rank in the dataset to read less, or set shard_stream.",
            stacklevel=2,
        )
    elif not rank:
        warnings.warn(
            f"{name} cannot be shown to give every rank the same samples, so it is taken to shard itself by rank. If "
            "it does not, samples are served once on each rank: set shard_stream=True. False confirms that it does.",
            stacklevel=2,
        )
    return same, itertools.chain(first, items)


def every_nth(items: Iterator[Item], rank: int, world_size: int, pad: bool) -> Iterator[Item]:
    """With ``pad``, a rank whose turn never comes repeats the last batch as padding. An error goes to all."""
    count, last = 0, None
    for item in items:
        if item.error is not None or count % world_size == rank:
            yield item
        if item.error is None:
            count, last = count + 1, item
    if pad and last is not None and count <= rank:
        yield replace(last, samples=1, padding=1)
