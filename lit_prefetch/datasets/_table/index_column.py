"""One field of every record of an ``IndexFile``."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch.datasets._labels.cells import Cells
from lit_prefetch.datasets._table.delimited import DelimitedFile
from lit_prefetch.datasets._table.options import TableOptions
from lit_prefetch.datasets._table.record_file import RecordFile


def _column(file: RecordFile, options: TableOptions, field: int) -> NDArray[Any]:
    file.check_unchanged()
    if file.offsets.dialect is None:
        return np.array([json.loads(line)[field] for _, line in file.text.lines()])
    cells = Cells()
    for rows in DelimitedFile(file.text, options).rows([field]):
        cells.add(rows.columns[0])
    # Records that were added at the end since are not the dataset's.
    return cells.for_rows(np.array([cell.strip() for cell in cells.distinct]))[: len(file)]


def index_column(files: Sequence[RecordFile], options: TableOptions, field: int) -> NDArray[Any]:
    return np.concatenate([_column(file, options, field) for file in files if len(file)])
