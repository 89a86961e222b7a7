"""Take a batch's rows from Arrow data that lies in many chunks.

Arrow's own ``take`` first joins all chunks of a table, and costs far more for each chunk than numpy does.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters import pyarrow
from lit_prefetch._adapters.pyarrow import RecordBatch
from lit_prefetch._utils.batch_reader import CannotGather
from lit_prefetch._utils.keys import Indices
from lit_prefetch._utils.shares import Parts, Share, batch_order


class _Chunk:
    def __init__(self, rows: RecordBatch) -> None:
        self.rows = rows
        # Views of the columns that have been asked for.
        self._numbers: dict[str, NDArray[Any] | None] = {}

    def numbers(self, name: str) -> NDArray[Any]:
        if name not in self._numbers:
            self._numbers[name] = pyarrow.to_numbers(self.rows.column(name))
        numbers = self._numbers[name]
        if numbers is None:
            raise CannotGather
        return numbers


class Selection:
    """The rows of one batch. Each share has the chunk at the same place in ``chunks``."""

    def __init__(self, chunks: list[_Chunk], shares: list[Share]) -> None:
        self.chunks = chunks
        self.shares = shares

    @classmethod
    def joined(cls, shares: Sequence[Share], selections: Sequence["Selection"]) -> "Selection":
        """Join the selections that were made for the shares of a batch."""
        chunks = []
        inner_shares = []
        for share, selection in zip(shares, selections, strict=True):
            chunks += selection.chunks
            inner_shares += [inner._replace(rows=share.rows[inner.rows]) for inner in selection.shares]
        return cls(chunks, inner_shares)

    @cached_property
    def _order(self) -> Indices:
        return batch_order(self.shares)

    def numbers(self, name: str) -> NDArray[Any]:
        pieces = [chunk.numbers(name).take(share.indices, 0) for chunk, share in self._pairs()]
        return np.concatenate(pieces, casting="no").take(self._order, 0)

    def texts(self, name: str) -> list[Any]:
        values = []
        for chunk, share in self._pairs():
            column = chunk.rows.column(name)
            values += [column[index].as_py() for index in share.indices.tolist()]
        if len(set(map(type, values))) > 1 or not isinstance(values[0], str | bytes):
            raise CannotGather
        return [values[row] for row in self._order.tolist()]

    def _pairs(self) -> Iterator[tuple[_Chunk, Share]]:
        return zip(self.chunks, self.shares, strict=True)


class ArrowRows:
    def __init__(self, table: pyarrow.Table) -> None:
        self.table = table
        self._chunks = [_Chunk(rows) for rows in table.to_batches()]
        self._parts = Parts([len(chunk.rows) for chunk in self._chunks])

    def select(self, indices: Indices) -> Selection:
        shares = self._parts.shares(indices)
        return Selection([self._chunks[share.part] for share in shares], shares)
