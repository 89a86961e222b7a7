"""pyarrow, which is imported when a table is first read.

Its own conversions to and from numpy import pandas, which takes longer than reading most tables. These use buffers.
"""

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
DataType: TypeAlias = Any
RecordBatch: TypeAlias = Any
Table: TypeAlias = Any


def arrow(module: str = "") -> Any:
    """Return pyarrow, or one of its modules such as ``"compute"``."""
    return import_module(f"pyarrow.{module}" if module else "pyarrow")


def pool() -> Any:
    """pyarrow's default memory pool keeps tens of megabytes for each thread that has used it."""
    return arrow().system_memory_pool()


def compute(function: str, *arguments: object, **options: object) -> Array:
    return getattr(arrow("compute"), function)(*arguments, **options, memory_pool=pool())


def take(array: Array, indices: NDArray[Any]) -> Array:
    pa = arrow()
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return compute("take", array, pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))


def _is_list(kind: DataType) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _storage_of(kind: DataType) -> DataType:
    return getattr(kind, "storage_type", kind)


def number_type(kind: DataType) -> np.dtype[Any] | None:
    """Return the type of the numbers in a column of numbers, or of lists of them. For any other return ``None``."""
    types = arrow().types
    # An extension type on lists is a tensor. One on numbers has objects for values, such as periods of time.
    while _is_list(_storage_of(kind)):
        kind = _storage_of(kind).value_type
    if types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if types.is_integer(kind) else None


def is_text(kind: DataType) -> bool:
    """Whether a column of this type holds ``str`` or ``bytes``."""
    pa = arrow()
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_plain(kind: DataType) -> bool:
    """Whether a column of this type holds text, numbers or lists of numbers."""
    return is_text(kind) or number_type(kind) is not None


def struct_fields(kind: DataType) -> list[Any]:
    return list(kind) if arrow().types.is_struct(kind) else []


def to_numbers(array: Array) -> NDArray[Any] | None:
    """Return a column that has a ``number_type``, with a dimension for each level of lists. It may be read-only.

    Return ``None`` if it has a null, or lists that differ in length or are empty.
    """
    shape = [len(array)]
    while True:
        array = getattr(array, "storage", array)
        if arrow().types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if array.null_count:
            return None
        if not _is_list(array.type):
            break
        lengths = _buffer_of(compute("list_value_length", array))
        if lengths.min() != lengths.max() or not lengths[0]:
            return None
        shape.append(lengths.item(0))
        array = array.flatten()
    return _buffer_of(array).reshape(shape)


def _buffer_of(numbers: Array) -> NDArray[Any]:
    dtype = number_type(numbers.type)
    assert dtype is not None
    if dtype.kind == "b":
        return to_mask(numbers)
    return np.frombuffer(numbers.buffers()[1], dtype, len(numbers), dtype.itemsize * numbers.offset)


def to_mask(booleans: Array) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(booleans.buffers()[1], np.uint8), bitorder="little")
    return bits[booleans.offset : booleans.offset + len(booleans)].view(bool)


def _nan_for_null(array: Any) -> Any:
    """An array without nulls among its floats is returned itself."""
    types = arrow().types
    if types.is_floating(array.type):
        if not array.null_count:
            return array
        return arrow().array(array.to_numpy(zero_copy_only=False), array.type)
    is_fixed = types.is_fixed_size_list(array.type)
    if not (is_fixed or types.is_list(array.type) or types.is_large_list(array.type)) or array.offset:
        return array
    values = array.values
    filled = _nan_for_null(values)
    if filled is values:
        return array
    own_buffers = array.buffers()[: array.type.num_buffers]
    return arrow().Array.from_buffers(array.type, len(array), own_buffers, children=[filled])


def with_nan_for_null(table: Table) -> Table:
    """pandas writes a NaN as a null, also inside a list."""
    columns = [
        arrow().chunked_array([_nan_for_null(chunk) for chunk in column.chunks], column.type)
        for column in table.columns
    ]
    return arrow().Table.from_arrays(columns, schema=table.schema)
