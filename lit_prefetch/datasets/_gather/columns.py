"""Stand-ins for a dataset's arrays, and for torch and numpy. They record what is done to a row, to do it to a batch."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np
import torch

# It takes a tensor and the numbers of rows, and returns those rows.
GatherRows = Callable[[Any, Sequence[int]], Any]

# These draw no random number, and change no argument.
_FUNCTIONS = "tensor as_tensor from_numpy array asarray Tensor FloatTensor LongTensor".split()
_METHODS = frozenset("float long int half double to astype clone copy item reshape view squeeze unsqueeze".split())
_DTYPES = "float float16 float32 float64 long int32 int64 uint8".split()
_SMALL_INTEGERS = ("uint8", "int8", "int16", "int32")
# The types in which `+`, `-`, `*` and `/` round each number alike, whatever the array's shape.
_EXACT_ARITHMETIC = (*_SMALL_INTEGERS, "int64", "bool", "float32", "float64")
# By result: the types from which torch converts a whole batch just as it does one row, or one number.
_EXACT_SOURCES = {
    None: (*_EXACT_ARITHMETIC, "float16"),
    torch.float32: (*_SMALL_INTEGERS, "bool", "float32", "float64"),
    torch.int64: (*_SMALL_INTEGERS, "int64"),
}
# Arithmetic on a larger row takes longer than its calls, so it is better left to workers.
_MAX_ROW_SIZE = 16_384
# How many numbers are computed at once. A larger intermediate result would get new pages from the system each time.
_PIECE_SIZE = 1 << 19


@dataclass(frozen=True)
class _Constant:
    """An operand that is the same for every row."""

    value: object


@dataclass(frozen=True)
class Applied:
    """A column that is computed. Each operand is one of the dataset's arrays, a ``_Constant`` or another of these."""

    function: Callable[..., Any]
    operands: tuple[object, ...]
    # The `_size` of the stand-in for its row.
    row_size: float

    def batch(self, rows: Sequence[int], gather: GatherRows) -> torch.Tensor:
        is_large = self.row_size > _MAX_ROW_SIZE  # Such a row is only converted, so pieces would just add a copy.
        step = len(rows) if is_large else int(_PIECE_SIZE / max(1, self.row_size))
        starts = range(0, len(rows), step)
        pieces = [_to_tensor(None, _evaluate(self, rows[start : start + step], gather)) for start in starts]
        values = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        # Torch calls a tensor contiguous whatever the stride of a dimension of size 1.
        has_strides_of_a_stack = values.is_contiguous() and 1 not in values.shape
        return values if has_strides_of_a_stack else values.reshape(-1).view(values.shape)


def _evaluate(column: object, rows: Sequence[int], gather: GatherRows) -> Any:
    if type(column) is Applied:
        return column.function(*[_evaluate(operand, rows, gather) for operand in column.operands])
    if type(column) is _Constant:
        return column.value
    return column[np.asarray(rows)] if type(column) is np.ndarray else gather(column, rows)


def _to_tensor(dtype: torch.dtype | None, values: Any) -> torch.Tensor:
    tensor: torch.Tensor = values if type(values) is torch.Tensor else torch.from_numpy(np.asarray(values))
    return tensor if dtype is None else tensor.to(dtype)


class Unknown:
    """Stands for any value. Code that branches on it, or loops over it, ends the trace."""

    def _compute(self, *_: object, **__: object) -> "Unknown":
        return Unknown()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError

    def _operate(self, function: Callable[..., Any], other: object, *, reflected: bool = False) -> "Unknown":
        return _arithmetic(function, (other, self) if reflected else (self, other))

    def __getattr__(self, name: str) -> Any:
        return self._compute if name in _METHODS else self._refuse()

    __add__ = partialmethod(_operate, operator.add)
    __sub__ = partialmethod(_operate, operator.sub)
    __mul__ = partialmethod(_operate, operator.mul)
    __truediv__ = partialmethod(_operate, operator.truediv)
    __radd__ = partialmethod(_operate, operator.add, reflected=True)
    __rsub__ = partialmethod(_operate, operator.sub, reflected=True)
    __rmul__ = partialmethod(_operate, operator.mul, reflected=True)
    __getitem__ = __floordiv__ = __mod__ = _compute
    # An operation in place would change the dataset's array.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse
    __bool__ = __iter__ = __eq__ = __ne__ = __hash__ = __format__ = __str__ = __repr__ = _refuse


INDEX = Unknown()


class _Known(Unknown):
    """Stands for a value that a batch can compute too, as its ``column`` says."""

    def __init__(self, column: Any, example: Any, size: float) -> None:
        self._column = column
        # One number, with the value's library, type and number of dimensions.
        self._example = example
        # How many numbers the largest array or row behind it has. It is infinite if one is not on the CPU.
        self._size = size


class _Row(_Known):
    def float(self) -> Unknown:
        return self._cast(torch.float32)

    def long(self) -> Unknown:
        return self._cast(torch.int64)

    def _cast(self, dtype: torch.dtype) -> Unknown:
        return _as_tensor(self, dtype=dtype) if type(self._example) is torch.Tensor else Unknown()


class _Integer(_Known):
    """``int(row)``. Default collation makes ``int64`` of it."""


class _Array(_Known):
    def __getitem__(self, index: object) -> Unknown:  # type: ignore[override]
        if index is not INDEX:
            return Unknown()
        array = self._column.value
        return _Row(array, self._example[0], self._size / max(1, len(array)))


def array_stand_in(value: Any) -> Unknown | None:
    """Return ``None`` unless the value is a tensor, or holds numpy's plain numbers."""
    if type(value) is torch.Tensor:
        example = torch.ones((1,) * value.ndim, dtype=value.dtype, device="cpu", requires_grad=value.requires_grad)
        return _Array(_Constant(value), example, value.numel() if value.is_cpu else math.inf)
    is_numpy_scalar = type(value) in np.sctypeDict.values()
    if (type(value) is np.ndarray or is_numpy_scalar) and value.dtype.kind in "biuf":
        return _Array(_Constant(value), np.ones((1,) * value.ndim, value.dtype), value.size)
    return None


def _is_among(example: Any, types: tuple[str, ...]) -> bool:
    return str(example.dtype).removeprefix("torch.") in types and not getattr(example, "requires_grad", False)


def _broadcasts_as_a_row(operands: list[_Known]) -> bool:
    """Whether the batch's dimension would line up with no dimension of an operand that lacks it."""
    dimensions = max(operand._example.ndim for operand in operands)
    return all(operand._example.ndim == dimensions for operand in operands if type(operand) is _Row)


def _arithmetic(function: Callable[..., Any], pair: tuple[Any, Any]) -> Unknown:
    arrays = [value for value in pair if type(value) not in (bool, int, float)]
    kinds = set(map(type, arrays))
    if _Row not in kinds or not kinds <= {_Row, _Array}:
        return Unknown()
    size = max(array._size for array in arrays)
    tensors = [array for array in arrays if type(array._example) is torch.Tensor]
    mixes_libraries = 0 < len(tensors) < len(arrays)
    if size > _MAX_ROW_SIZE or mixes_libraries or not _broadcasts_as_a_row(arrays):
        return Unknown()

    operands = [value if isinstance(value, _Known) else _Known(_Constant(value), value, 1) for value in pair]
    as_batches = [operand._example[None] if type(operand) is _Row else operand._example for operand in operands]
    with np.errstate(all="ignore"):
        of_a_row = function(*[operand._example for operand in operands])
        of_a_batch = function(*as_batches)
    # The libraries promote a single number by other rules than an array.
    if of_a_batch.dtype != of_a_row.dtype or not _is_among(of_a_row, _EXACT_ARITHMETIC):
        return Unknown()
    return _Row(Applied(function, tuple(operand._column for operand in operands), size), of_a_row, size)


def _as_tensor(row: object, *others: object, dtype: Any = None, **options: object) -> Unknown:
    if type(row) is not _Row or others or options or not _is_among(row._example, _EXACT_SOURCES.get(dtype, ())):
        return Unknown()
    convert = partial(_to_tensor, dtype)
    return _Row(Applied(convert, (row._column,), row._size), convert(row._example), row._size)


def _from_numpy(row: object) -> Unknown:
    return _as_tensor(row) if type(row) is _Row and type(row._example) is np.ndarray else Unknown()


def _int(row: object, *others: object) -> Unknown:
    tensor = _as_tensor(row, *others, dtype=torch.int64)
    if type(tensor) is not _Row or tensor._example.ndim:
        return Unknown()
    return _Integer(tensor._column, tensor._example, tensor._size)


NUMPY = dict.fromkeys([*_FUNCTIONS, *_DTYPES], INDEX._compute)
TORCH = NUMPY | {"tensor": _as_tensor, "as_tensor": _as_tensor, "from_numpy": _from_numpy}
TORCH |= {name: getattr(torch, name) for name in ("float", "float32", "long", "int64")}
BUILTINS = {"int": _int, "float": INDEX._compute}


def columns_of(sample: object) -> object:
    """Return the column whose row is the sample, or a tuple or a dict of those, or else ``None``."""
    if type(sample) is _Row or type(sample) is _Integer:
        return sample._column
    if type(sample) not in (tuple, list, dict) or not sample:
        return None
    rows: Any = sample.values() if isinstance(sample, dict) else sample
    if not all(type(row) in (_Row, _Integer) for row in rows):
        return None
    columns = tuple(row._column for row in rows)
    return dict(zip(sample, columns, strict=True)) if isinstance(sample, dict) else columns
