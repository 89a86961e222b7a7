"""Find out whether a user's ``__getitem__`` does nothing but look up rows of its own arrays, and convert them.

The method runs once on stand-ins, with no builtins and with no globals but stand-ins for torch and numpy. So it can
have no effect, and anything that the stand-ins do not know ends the trace.
"""

import dis
import functools
import operator
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import IterableDataset

from lit_prefetch._utils.object_graph import class_member, own_attributes

# These draw no random number, and change no argument.
_FUNCTIONS = "tensor as_tensor from_numpy array asarray Tensor FloatTensor LongTensor".split()
_METHODS = frozenset("float long int half double to astype clone copy item reshape view squeeze unsqueeze".split())
_DTYPES = "float float16 float32 float64 long int32 int64 uint8".split()
_CONSTANTS = (type(None), bool, int, float, str)
# By result: the types from which torch converts a whole batch just as it does one row, or one number.
_SMALL_INTEGERS = ("uint8", "int8", "int16", "int32")
_EXACT_SOURCES = {
    None: (*_SMALL_INTEGERS, "int64", "bool", "float16", "float32", "float64"),
    torch.float32: (*_SMALL_INTEGERS, "bool", "float32", "float64"),
    torch.int64: (*_SMALL_INTEGERS, "int64"),
}


@dataclass(frozen=True)
class Converted:
    """An array whose rows become tensors. Without a ``dtype`` they keep theirs."""

    array: Any
    dtype: torch.dtype | None


class Traced(NamedTuple):
    # The array whose row is the sample, or a tuple or a dict of those. Each may be `Converted`.
    # It is `None` if the method computes with rows.
    arrays: Any


class _Computed:
    """Stands for any value. Code that branches on it, or loops over it, ends the trace."""

    def _compute(self, *_: object, **__: object) -> "_Computed":
        return _Computed()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError

    def __getattr__(self, name: str) -> Any:
        return self._compute if name in _METHODS else self._refuse()

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _compute
    __truediv__ = __floordiv__ = __mod__ = _compute
    # An operation in place would change the dataset's array.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __setattr__ = _refuse
    __bool__ = __iter__ = __eq__ = __ne__ = __hash__ = __format__ = __str__ = __repr__ = _refuse


_INDEX = _Computed()
_compute = _INDEX._compute


class _Lookup(_Computed):
    """Stands for something that was taken from ``array``, which may be ``Converted``."""

    def __init__(self, array: object) -> None:
        vars(self)["array"] = array


class _Row(_Lookup):
    def float(self) -> _Computed:
        return self._cast(torch.float32)

    def long(self) -> _Computed:
        return self._cast(torch.int64)

    def _cast(self, dtype: torch.dtype) -> _Computed:
        if type(self.array) is np.ndarray:  # Only a tensor has these methods.
            return _Computed()
        return _as_tensor(self, dtype=dtype)


class _Integer(_Lookup):
    """``int(row)``. Default collation makes ``int64`` of it."""


class _Array(_Lookup):
    def __getitem__(self, index: object) -> _Computed:  # type: ignore[override]
        return _Row(self.array) if index is _INDEX else _Computed()


def _as_tensor(row: object, *others: object, dtype: Any = None, **options: object) -> _Computed:
    if type(row) is not _Row or others or options:
        return _Computed()
    source = row.array if type(row.array) is Converted else Converted(row.array, None)
    is_cast_already = source.dtype is not None
    needs_gradients = getattr(source.array, "requires_grad", False)
    source_type = str(source.array.dtype).removeprefix("torch.")
    if is_cast_already or needs_gradients or source_type not in _EXACT_SOURCES.get(dtype, ()):
        return _Computed()
    return _Row(Converted(source.array, dtype))


def _from_numpy(row: object) -> _Computed:
    is_array = type(row) is _Row and type(row.array) is np.ndarray and row.array.ndim > 1
    return _as_tensor(row) if is_array else _Computed()


def _int(row: object, *others: object) -> _Computed:
    tensor = _as_tensor(row, *others, dtype=torch.int64)
    if type(tensor) is not _Row:
        return _Computed()
    column: Converted = tensor.array
    return _Integer(column) if column.array.ndim == 1 else _Computed()


_NUMPY = dict.fromkeys([*_FUNCTIONS, *_DTYPES], _compute)
_TORCH = _NUMPY | {"tensor": _as_tensor, "as_tensor": _as_tensor, "from_numpy": _from_numpy}
_TORCH |= {name: getattr(torch, name) for name in ("float", "float32", "long", "int64")}
_BUILTINS = {"int": _int, "float": _compute}


class _Self:
    """Stands for the dataset."""

    __slots__ = ("__dataset",)

    def __init__(self, dataset: object) -> None:
        self.__dataset = dataset

    def __getattr__(self, name: str) -> object:
        value = own_attributes(self.__dataset)[name]
        if class_member(self.__dataset, name) is not None:
            raise TypeError
        if type(value) is torch.Tensor or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
            return _Array(value)
        if type(value) not in _CONSTANTS:
            raise TypeError
        return value


@functools.lru_cache(maxsize=256)
def _can_be_traced(code: CodeType) -> bool:
    """A ``try`` would hide the end of the trace. Nested code and special names lead past the stand-ins."""
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    has_try = not operations.isdisjoint({"PUSH_EXC_INFO", "SETUP_FINALLY"})
    has_nested_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    has_special_name = any(name.startswith("__") for name in code.co_names)
    leaves_function = not operations.isdisjoint({"STORE_GLOBAL", "DELETE_GLOBAL", "YIELD_VALUE"})
    return not (has_try or has_nested_code or has_special_name or leaves_function or code.co_freevars)


def _stand_ins_for_globals(method: FunctionType) -> dict[str, Any]:
    stand_ins: dict[str, Any] = {"__builtins__": {}}
    for name in method.__code__.co_names:
        value = method.__globals__.get(name)
        if value is torch or value is np:
            stand_ins[name] = SimpleNamespace(**(_TORCH if value is torch else _NUMPY))
        elif name in _BUILTINS and name not in method.__globals__:
            stand_ins[name] = _BUILTINS[name]
    return stand_ins


def _arrays_of(sample: object) -> object:
    if type(sample) is _Row or type(sample) is _Integer:
        return sample.array
    if type(sample) not in (tuple, list, dict) or not sample:
        return None
    rows: Any = sample.values() if isinstance(sample, dict) else sample
    if not all(type(row) in (_Row, _Integer) for row in rows):
        return None
    arrays = tuple(row.array for row in rows)
    return dict(zip(sample, arrays, strict=True)) if isinstance(sample, dict) else arrays


def trace(dataset: object) -> Traced | None:
    """Return ``None`` unless loading a sample is sure to draw nothing, and to change nothing."""
    kind = type(dataset)
    method = getattr(kind, "__getitem__", None)
    if type(method) is not FunctionType or not _can_be_traced(method.__code__):
        return None
    has_hooks = kind.__getattribute__ is not object.__getattribute__ or hasattr(kind, "__getattr__")
    if has_hooks or hasattr(dataset, "__getitems__") or isinstance(dataset, IterableDataset):
        return None
    try:
        sample = FunctionType(method.__code__, _stand_ins_for_globals(method))(_Self(dataset), _INDEX)
    except Exception:
        return None
    return Traced(_arrays_of(sample))


class Tracer:
    """Traces a dataset again only once its method, or one of its attributes, is another object."""

    def __init__(self) -> None:
        # By the dataset's id.
        self._known: dict[int, tuple[list[object], Traced | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracer, ()

    def __call__(self, dataset: Any) -> Traced | None:
        now = [type(dataset).__getitem__, *vars(dataset).values()]
        then, traced = self._known.get(id(dataset), ([], None))
        if len(now) != len(then) or not all(map(operator.is_, now, then)):
            traced = trace(dataset)
            self._known[id(dataset)] = (now, traced)
        return traced
