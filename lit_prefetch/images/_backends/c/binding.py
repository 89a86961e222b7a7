"""Load the kernel's libraries, and pass arrays to them through ctypes."""

import ctypes
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

VERSION = 5


def load(name: str, folder: Path = Path(__file__).parent) -> ctypes.CDLL:
    """Raise ``OSError`` if the library was not built, or does not load."""
    path = next(folder.glob(f"{name}*.so"), None)
    if path is None:
        raise OSError("it was not built")
    functions = ctypes.CDLL(str(path))
    if functions.lp_version() != VERSION:
        raise OSError("it was built from another version")
    return functions


def address(values: NDArray[Any]) -> int:
    """Of a writable, contiguous array. This takes half the time of ``values.ctypes.data``."""
    return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]


def numbers(values: "array[int]") -> ctypes.c_void_p:
    return ctypes.c_void_p(values.buffer_info()[0])


def pointers(values: Sequence[Any]) -> Any:
    packed: Any = (ctypes.c_char_p * len(values))()
    packed[:] = values  # This takes half the time of passing them to the constructor.
    return packed


def zeros(count: int) -> "array[int]":
    return array("q", bytes(8 * count))
