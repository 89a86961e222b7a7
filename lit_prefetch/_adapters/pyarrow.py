"""pyarrow, which is imported when a table is first read.

Its own conversions to and from numpy import pandas, which takes longer than reading most tables. These use buffers.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any


def arrow(module: str = "") -> Any:
    """Return pyarrow, or one of its modules such as ``"compute"``."""
    return import_module(f"pyarrow.{module}" if module else "pyarrow")


def pool() -> Any:
    """pyarrow's default memory pool keeps tens of megabytes for each thread that has used it."""
    return arrow().system_memory_pool()


def compute(function: str, *arguments: object, **options: object) -> Array:
    return getattr(arrow("compute"), function)(*arguments, **options, memory_pool=pool())


def texts_in(data: bytes, edges: NDArray[np.int64]) -> Array:
    """Return the UTF-8 texts between these offsets, without a copy."""
    pa = arrow()
    return pa.Array.from_buffers(pa.large_string(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(data)])


def texts_from(texts: Sequence[str]) -> Array:
    encoded = [text.encode() for text in texts]
    return texts_in(b"".join(encoded), np.cumsum([0, *map(len, encoded)], dtype=np.int64))


def are_texts(array: object) -> bool:
    """Whether this is an array of strings with no null."""
    pa = arrow()
    return isinstance(array, pa.Array) and array.type in (pa.string(), pa.large_string()) and not array.null_count


def joined(texts: Array) -> tuple[memoryview, NDArray[np.int64]]:
    """Return the bytes of all the texts, and the offset at which each ends."""
    if texts.type != arrow().large_string():
        texts = texts.cast(arrow().large_string())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return memoryview(data or b"")[edges[0] : edges[-1]], edges[1:] - edges[0]


def take(array: Array, indices: NDArray[Any]) -> Array:
    pa = arrow()
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return compute("take", array, pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))


def to_mask(booleans: Array) -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(booleans.buffers()[1], np.uint8), bitorder="little")
    return bits[booleans.offset : booleans.offset + len(booleans)].view(bool)


def distinct(array: Array) -> tuple[list[Any], NDArray[np.int32]]:
    """Return the different values, a null among them, and each item's number in that list."""
    encoded = compute("dictionary_encode", array, null_encoding="encode")
    indices = encoded.indices
    return encoded.dictionary.to_pylist(), np.frombuffer(indices.buffers()[1], np.int32, len(array), 4 * indices.offset)
