"""The private parts of Hugging Face's ``datasets``."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from lit_prefetch._adapters import features
from lit_prefetch._adapters.libraries import is_instance
from lit_prefetch._adapters.pyarrow import DataType, Table

_LOADED_STATE = "_starting_state_dict"
# Many projects have a module of their own that is named `datasets`, and imports torch's `Dataset`.
_MODULE = "datasets.arrow_dataset"
_READING_METHODS = ("__getitem__", "__getitems__", "_getitem")
_CONVERSIONS = {"dtype", "device"}


def is_stream(value: object) -> bool:
    """Whether this is an ``IterableDataset``. Its ``set_epoch`` takes care of the generators that it holds."""
    return is_instance(value, "datasets.iterable_dataset", "IterableDataset")


def forget_loaded_state(values: Iterable[object]) -> None:
    """A stream starts every pass from the state that was loaded into it, and not only the next."""
    for value in values:
        if is_stream(value) and _LOADED_STATE in vars(value):
            vars(value)[_LOADED_STATE] = None


class ArrowDataset:
    """A map-style ``datasets.Dataset``: the Arrow table that holds its rows, and how it formats them."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._format = dataset.format

    @staticmethod
    def is_one(value: object) -> bool:
        """Whether this is such a dataset, or a subclass that reads its samples in the same way."""
        if not is_instance(value, _MODULE, "Dataset"):
            return False
        missing = features.missing_from(value, ["_indices"])
        if not features.is_on("gathering whole batches from Hugging Face", "this version of datasets", missing):
            return False
        base = import_module(_MODULE).Dataset
        return all(getattr(type(value), name, None) is getattr(base, name, None) for name in _READING_METHODS)

    def has_plain_format(self) -> bool:
        """Whether the format only converts types, and so runs no user's code."""
        return self._format["type"] in (None, "torch", "numpy") and set(self._format["format_kwargs"]) <= _CONVERSIONS

    def column_types(self) -> dict[str, DataType]:
        """Return the columns that a sample has."""
        schema = self.table.schema
        names = schema.names if self._format["output_all_columns"] else self._format["columns"]
        return {field.name: field.type for field in schema if field.name in names}

    @property
    def table(self) -> Table:
        return self._dataset.data.table

    @property
    def row_numbers(self) -> Table | None:
        """After ``shuffle``, ``select`` or ``filter``, its one column holds the number of each sample's row."""
        return None if self._dataset._indices is None else self._dataset._indices.table
