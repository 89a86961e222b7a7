"""``cached``: any function's results in the memory of ``cache=``."""

import enum
import functools
import inspect
import io
import os
import pickle
import struct
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters.libraries import object_named
from lit_prefetch._utils.file_versions import STAMP, stamp_of, wait_until_settled
from lit_prefetch.images._cache.cache import ImageCache, content_key, derived_key
from lit_prefetch.images._cache.shared_table import LARGE_ALIGNMENT
from lit_prefetch.images._context import UsingCache, current

P = ParamSpec("P")
R = TypeVar("R")

# The `repr` of each names its type, and is the same in every process.
_PLAIN = (type(None), bool, int, float, complex, range, type(...), torch.dtype, torch.Size)
# One write takes no more than about a thousand buffers.
_MAX_PARTS = 500


class _Caller(threading.local):
    # The loader's cache, while a function's call hides it from the image decoders.
    cache: ImageCache | None = None


_caller = _Caller()
# By name, each function that has had it. A notebook may define one again.
_definitions: defaultdict[tuple[str, str], list[object]] = defaultdict(list)


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a function's results in the memory of ``cache=``, which a node's workers and ranks share.

    You declare that the result follows from the arguments, so it must draw no random numbers. The path of a local file
    also stands for that file's version. Each caller gets a copy. Without a cache, this only calls the function.

    Args:
        function: Its arguments are paths, text, numbers, arrays and containers of those. Its result is made of arrays,
            tensors, Pillow images and plain values.
    """
    if not callable(function):
        raise TypeError("cached takes a function and no options, as in @lit_prefetch.cached; give the size to cache=")
    name = getattr(function, "__qualname__", repr(function))
    code = getattr(inspect.unwrap(function), "__code__", None)
    if inspect.ismethod(function) or (code and code.co_argcount and code.co_varnames[0] in ("self", "cls")):
        raise TypeError(
            f"{name} is a method, and its object has no stable key. Move the work into a function, and pass it what "
            "it needs, such as the file's path."
        )
    place = (getattr(function, "__module__", None) or "", name)
    number = None if "<" in name else _number_of_definition(place, function)
    # It stands for a function that its name does not identify, such as a closure. Only forked processes share it.
    token = os.urandom(16)

    @functools.cache
    def function_key() -> bytes:
        found = object_named(*place)
        if found is not wrapper and found is not function:
            return token
        return derived_key(b"cached", place[0].replace("__mp_main__", "__main__"), name, number)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        cache = current.cache or _caller.cache
        if cache is None:
            return function(*args, **kwargs)
        arguments = _Arguments(name, args, kwargs)
        key = derived_key(function_key(), arguments.facts)
        start = _find(cache, key)
        cache.table.count(hits=start > 0, misses=start == 0)
        if start:
            return cast(R, _load(cache, start))
        arguments.wait_for_files()
        result = _call_hiding(cache, functools.partial(function, *args, **kwargs))
        if not arguments.have_files_changed() and not _find(cache, key):
            cache.put(key, *_dump(name, result))
        start = _find(cache, key)
        # A copy in the first epoch too, so that all epochs get the same.
        return cast(R, _load(cache, start)) if start else result

    return wrapper


def _number_of_definition(place: tuple[str, str], function: object) -> int:
    earlier = _definitions[place]
    if function not in earlier:
        earlier.append(function)
    return earlier.index(function)


def _call_hiding(cache: ImageCache, call: Callable[[], R]) -> R:
    """The images that it decodes are not kept, as its result takes their place."""
    outer = _caller.cache
    _caller.cache = cache
    try:
        with UsingCache(None, current.stats):
            return call()
    finally:
        _caller.cache = outer


# Keys


class _Arguments:
    def __init__(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._name = name
        self._stamps: dict[str | bytes, bytes] = {}
        # Plain values, whose `repr` is equal only for equal arguments.
        self.facts = (self._facts_of(args), self._facts_of(kwargs))

    def _facts_of(self, value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN:
            return value
        kind_name = kind.__qualname__
        if isinstance(value, enum.Enum):
            return kind_name, value.name, self._facts_of(value.value)
        if kind in (str, np.str_) or isinstance(value, os.PathLike):
            path = os.fspath(value)
            if os.path.isfile(path):
                self._stamps[path] = stamp_of(os.fsdecode(path))
            return kind_name, path, self._stamps.get(path)
        if kind in (bytes, bytearray):
            return kind_name, content_key(value)
        if kind is list or isinstance(value, tuple):
            return kind_name, *map(self._facts_of, value)
        if kind is dict:
            return kind_name, *map(self._facts_of, value.items())
        if kind in (set, frozenset):
            return kind_name, sorted(repr(self._facts_of(item)) for item in value)
        if kind is slice:
            return kind_name, self._facts_of((value.start, value.stop, value.step))
        if isinstance(value, np.dtype) or (kind is type and issubclass(value, np.generic)):
            return kind_name, repr(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return kind_name, repr(value.dtype), value.shape, content_key(value.tobytes())
        if _is_plain_tensor(value):
            return kind_name, value.dtype, value.shape, content_key(_bytes_of(value).data)
        raise TypeError(
            f"{self._name} is cached, but an argument of class {kind_name} has no stable key. Pass a path, text, "
            "numbers, arrays or containers of those, and open or build anything else inside the function."
        )

    def wait_for_files(self) -> None:
        for stamp in self._stamps.values():
            wait_until_settled(STAMP.unpack(stamp)[2])

    def have_files_changed(self) -> bool:
        return any(stamp_of(os.fsdecode(path)) != stamp for path, stamp in self._stamps.items())


# Results


def _is_plain_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    return value.is_cpu and not (value.requires_grad or value.is_quantized or value.is_nested)


def _bytes_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _axes_in_memory(strides: tuple[int, ...]) -> list[int]:
    """A copy keeps this order, as the rounding of a later sum depends on it."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], axes: list[int]) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, data).transpose(np.argsort(axes))


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, axes: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.asarray(data)).view(dtype).view(shape).permute(np.argsort(axes).tolist())


def _image(kind: type[Image.Image], state: list[Any], palette: tuple[list[int], str]) -> Image.Image:
    image = kind.__new__(kind)
    image.__setstate__(state)
    image.putpalette(*palette)
    return image


def _buffer(data: np.ndarray[Any, Any]) -> pickle.PickleBuffer:
    """A read-only buffer would be read-only in every copy too."""
    return pickle.PickleBuffer((data if data.flags.writeable else data.copy()).data)


class _Pickler(pickle.Pickler):
    """It leaves the bytes of arrays and tensors out of the pickle, so that a hit copies them once."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.size:  # numpy's own pickle changes its byte order.
            return np.empty, (value.shape, value.dtype)
        if type(value) is np.ndarray and value.nbytes and not value.dtype.hasobject:
            axes = _axes_in_memory(value.strides)
            array = value.transpose(axes)
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            return _array, (_buffer(data), value.dtype, array.shape, axes)
        if _is_plain_tensor(value) and value.numel():
            axes = _axes_in_memory(value.stride())
            tensor = value.permute(axes)
            return _tensor, (_buffer(_bytes_of(tensor)), value.dtype, tensor.shape, axes)
        if isinstance(value, Image.Image) and value.mode == "P":
            state = value.__getstate__()
            if value.palette is not None and value.palette.mode == "RGBA":  # Pillow's pickle drops its alpha.
                return _image, (type(value), state, (value.getpalette("RGBA"), "RGBA"))
        return NotImplemented


def _dump(name: str, result: object) -> list[Any]:
    """Return the parts of a value: the number of pieces, their sizes, and then the pickle and each buffer, aligned."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(file, 5, buffer_callback=buffers.append).dump(result)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{name} is cached, but its result cannot be stored: {error}. "
            "Return arrays, tensors, Pillow images or plain values."
        ) from error
    pieces = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    header = struct.pack(f"{1 + len(pieces)}q", len(pieces), *(piece.nbytes for piece in pieces))
    parts: list[Any] = [part for piece in (header, *pieces) for part in (piece, bytes(-len(piece) % LARGE_ALIGNMENT))]
    return [b"".join(parts)] if len(parts) > _MAX_PARTS else parts


def _find(cache: ImageCache, key: bytes) -> int:
    """Return where the value starts in the table, or 0."""
    return cache.table.locate([key])[1][0]


def _load(cache: ImageCache, start: int) -> object:
    table = cache.table
    (count,) = struct.unpack("q", table.copy(start, 8).data)
    size = 8 * (1 + count)
    pieces = []
    for next_size in struct.unpack(f"{count}q", table.copy(start + 8, 8 * count).data):
        start += size + -size % LARGE_ALIGNMENT
        size = next_size
        pieces.append(table.copy(start, size))
    return pickle.loads(pieces[0].data, buffers=pieces[1:])
