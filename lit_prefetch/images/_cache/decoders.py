"""Answer the decoders of OpenCV and torchvision from the cache. Each answer is a copy."""

import ctypes
import functools
import os
import stat
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from lit_prefetch._adapters import libraries, torchvision_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._adapters.pillow_internals import is_pillows_own
from lit_prefetch._utils import files
from lit_prefetch.images._cache import encoders
from lit_prefetch.images._cache.cache import ImageCache, content_key, derived_key
from lit_prefetch.images._context import current

_Function = Callable[..., Any]
# A larger file is a stack of pages or a map, which a decoder may read only a part of.
_LARGEST_FILE = 256 << 20


def _get(cache: ImageCache, key: bytes) -> object:
    found = cache.get_described(key)
    if found is None:
        return None
    (dtype, shape, strides), data = found
    if strides is None:
        return np.frombuffer(data, dtype).reshape(shape).copy()
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    ctypes.memmove(tensor.data_ptr(), np.frombuffer(data, np.uint8).ctypes.data, len(data))
    return tensor


def _put(cache: ImageCache, key: bytes, image: object) -> None:
    if isinstance(image, np.ndarray) and image.size and image.flags.c_contiguous:
        cache.put_described(key, (image.dtype.str, image.shape, None), image.data)
    elif isinstance(image, torch.Tensor) and image.numel() and image.is_cpu:
        in_memory_order = image.permute(sorted(range(image.ndim), key=image.stride, reverse=True))
        if in_memory_order.is_contiguous():
            description = (str(image.dtype).removeprefix("torch."), tuple(image.shape), image.stride())
            cache.put_described(key, description, (ctypes.c_char * image.nbytes).from_address(image.data_ptr()))


def remembered(cache: ImageCache, key: bytes, decode: Callable[[], Any], is_unchanged: Callable[[], bool]) -> Any:
    """Return a copy of the array or tensor under ``key``, or else decode it and store a copy."""
    image = _get(cache, key)
    if image is not None:
        cache.table.count(hits=1)
        return image
    cache.table.count(misses=1)
    image = decode()
    if cache.table.has_room(getattr(image, "nbytes", 0)) and is_unchanged():
        _put(cache, key, image)
    return image


# Each of these has the parameters of a decoder, and returns the key of its result. With `None` it is not cached.


def _imread_key(filename: object, flags: object = libraries.IMREAD_COLOR) -> bytes | None:
    if not isinstance(filename, str | os.PathLike) or type(flags) is not int:
        return None
    status = os.stat(filename)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE or encoders.was_just_encoded(status.st_size):
        return None
    # Some versions refuse a `Path`, which must not depend on what is cached.
    return derived_key(content_key(files.read(os.fspath(filename))), "imread", flags, type(filename))


def _imdecode_key(buf: object, flags: object) -> bytes | None:
    if type(buf) is not np.ndarray or buf.dtype != np.uint8 or not buf.flags.c_contiguous or type(flags) is not int:
        return None
    if encoders.was_just_encoded(buf.size):
        return None
    return derived_key(content_key(buf.data), "imdecode", flags, buf.shape)


def _torchvision_key(name: str, data: object, *options: object) -> bytes | None:
    if type(data) is not torch.Tensor or not data.is_cpu or data.dtype != torch.uint8 or data.stride() != (1,):
        return None
    if not all(type(option) in (int, bool) for option in options) or encoders.was_just_encoded(data.numel()):
        return None
    content = (ctypes.c_char * data.numel()).from_address(data.data_ptr())
    return derived_key(content_key(memoryview(content)), name, options)


_OPENCV_KEYS: dict[str, _Function] = {"imread": _imread_key, "imdecode": _imdecode_key}


class _Wrapper:
    """Stands for a decoder. Its other attributes are the decoder's, as torch's operators have many."""

    def __init__(self, original: _Function, key_of: _Function) -> None:
        self.__wrapped__ = original
        self._key_of = key_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)

    def _key(self, args: tuple[object, ...], kwargs: dict[str, object]) -> bytes | None:
        try:
            key: bytes | None = self._key_of(*args, **kwargs)
        except (OSError, TypeError, ValueError):  # Other arguments, or no such file. The decoder has its own answer.
            return None
        return key

    def __call__(self, *args: object, **kwargs: object) -> Any:
        cache = current.cache
        decode = functools.partial(self.__wrapped__, *args, **kwargs)
        key = None if cache is None else self._key(args, kwargs)
        if cache is None or key is None:
            return decode()
        # The decoder reads the file by itself, and so may have seen other bytes than the key did.
        return remembered(cache, key, decode, lambda: self._key(args, kwargs) == key)


class _EncoderWrapper(_Wrapper):
    """Stands for an encoder, and notes the size of its file. OpenCV returns a flag beside that."""

    def __init__(self, original: _Function) -> None:
        self.__wrapped__ = original

    def __call__(self, *args: object, **kwargs: object) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if current.cache is not None:
            encoders.record(len(result[1] if isinstance(result, tuple) else result))
        return result


class _AsOperator:
    """``torch.jit.script`` compiles a call to the operator itself, if ``isinstance`` takes this for one."""

    __wrapped__: _Function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)


class _OperatorWrapper(_AsOperator, _Wrapper):
    pass


class _EncodingOperatorWrapper(_AsOperator, _EncoderWrapper):
    pass


def _patches() -> list[Patch]:
    found = []
    for name, key_of in _OPENCV_KEYS.items():
        function = libraries.opencv_function(name)
        if function is not None:
            wrapper = _Wrapper(function, key_of)
            found += [Patch(module, name, wrapper) for module in libraries.modules_with(name, function)]
    imencode = libraries.opencv_function("imencode")
    if imencode is not None:
        modules = libraries.modules_with("imencode", imencode)
        found += [Patch(module, "imencode", _EncoderWrapper(imencode)) for module in modules]
    for place in torchvision_internals.operator_places(torchvision_internals.ENCODERS):
        found.append(Patch(place.owner, place.key, _EncodingOperatorWrapper(place.function)))
    if is_pillows_own(Image.Image.save):
        found.append(Patch(Image.Image, "save", encoders.save_wrapper(Image.Image.save)))
    for place in torchvision_internals.operator_places(torchvision_internals.DECODERS):
        key_of = functools.partial(_torchvision_key, str(place.key))
        found.append(Patch(place.owner, place.key, _OperatorWrapper(place.function, key_of)))
    return found


# These are in place only during a fetch, so they also cover a library that the dataset imports late.
patches = SharedPatches(_patches)
