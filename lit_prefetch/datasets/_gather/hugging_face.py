"""Gather from a Hugging Face dataset. Its own formatter converts every row by itself, which takes most of the time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from lit_prefetch._adapters import pyarrow
from lit_prefetch._adapters.datasets_internals import ArrowDataset
from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.batch_reader import CannotGather
from lit_prefetch._utils.keys import Indices
from lit_prefetch.datasets._gather.arrow_rows import ArrowRows


def _has_plain_columns(dataset: ArrowDataset) -> bool:
    """Images and audio are other types of column. Decoding them needs workers."""
    return dataset.has_plain_format() and all(map(pyarrow.is_plain, dataset.column_types().values()))


def can_gather(dataset: ArrowDataset) -> bool:
    """What a null becomes depends on the other rows of its batch."""
    names = dataset.column_types()
    return _has_plain_columns(dataset) and not any(dataset.table.column(name).null_count for name in names)


class HuggingFaceGather:
    def __init__(self) -> None:
        # By the id of the table, which never changes.
        self._tables: dict[int, ArrowRows] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceGather, ()

    def __call__(self, dataset: Indexed, indices: Indices, by_row: bool) -> dict[str, Any]:
        """``by_row`` says that torch would ask for one sample at a time. Some formats then give other types."""
        inside = ArrowDataset(dataset)
        if not _has_plain_columns(inside):
            raise CannotGather
        # The library formats one row, which shows what it makes of each column.
        if by_row:
            examples = dataset[indices.item(0)]
        else:
            examples = {name: column[0] for name, column in dataset[[indices.item(0)]].items()}
        if inside.row_numbers is not None:
            (name,) = inside.row_numbers.column_names
            indices = self._rows_of(inside.row_numbers).select(indices).numbers(name).astype(np.int64)
        selection = self._rows_of(inside.table).select(indices)
        batch: dict[str, Any] = {}
        for name, example in examples.items():
            if isinstance(example, str | bytes):
                batch[name] = _texts_like(example, selection.texts(name))
            else:
                batch[name] = _numbers_like(default_collate([example]), selection.numbers(name))
        return batch

    def _rows_of(self, table: pyarrow.Table) -> ArrowRows:
        if id(table) not in self._tables:
            self._tables[id(table)] = ArrowRows(table)
        return self._tables[id(table)]


def _texts_like(example: str | bytes, texts: list[Any]) -> list[object]:
    # Some formats pass texts through a numpy array, which drops null characters at their end.
    null = "\0" if isinstance(example, str) else b"\0"
    if any(text.endswith(null) for text in texts):
        raise CannotGather
    return list(map(type(example), texts))


def _numbers_like(example: object, numbers: NDArray[Any]) -> object:
    """Return the numbers with the type and the structure of a collated example."""
    if numbers.dtype == np.uint64 and numbers.max() > np.iinfo(np.int64).max:
        raise CannotGather
    if isinstance(example, torch.Tensor):
        return torch.as_tensor(np.ascontiguousarray(numbers), dtype=example.dtype, device=example.device)
    if isinstance(example, list):
        # Of Python lists, default collation makes a list with a tensor for each place.
        return [_numbers_like(item, numbers[:, place]) for place, item in enumerate(example)]
    raise CannotGather
