"""Put the wrappers in place, and make them act on the thread that is fetching a batch."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from torch.utils.data import get_worker_info

from lit_prefetch._adapters import pillow_internals, torchvision_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._rng.torch_modes import call_outside_mode, this_thread
from lit_prefetch.images._cache import pillow_loads
from lit_prefetch.images._context import Fetch, current, entered
from lit_prefetch.images._fusing import pillow_methods, tensor_functions
from lit_prefetch.images._fusing.deferred import PixelsOnDemand, end_fetch, give_pixels, may_be_deferred
from lit_prefetch.images._fusing.recording import tensors
from lit_prefetch.images._table import FloatOrigins

_Function = Callable[..., Any]
REPLACED = "other code has replaced functions of Pillow, and fusing could skip what it does"
UNSUITED = "the images are very small or not RGB, or the calls have options that the kernel lacks"

# The calls that are worth a word in the report when they are left to Pillow.
_COSTLY = (pillow_methods.resize, pillow_methods.filter, pillow_methods.transform)


def _attempt(attempt: _Function, fetch: Fetch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = attempt(fetch, *args, **kwargs)
    except Exception:  # It cannot use these arguments or this file. The library raises its own error, if any.
        result = None
    if result is None and attempt in _COSTLY:
        fetch.stats.declined[UNSUITED] += 1
    return result


@functools.cache
def pillow_wrapper(original: _Function, attempt: _Function) -> _Function:
    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        fetch = current.fetch
        if fetch is not None and fetch.pillow_is_intact:
            result = _attempt(attempt, fetch, args, kwargs)
            if result is not None:
                return result
        return original(*args, **kwargs)

    return wrapper


@functools.cache
def _load_wrapper(original: _Function) -> _Function:
    """``load`` returns an object that reads pixels. So it is put off only where its caller drops that."""

    @functools.wraps(original)
    def load(*args: Image.Image, **kwargs: object) -> Any:
        fetch = current.fetch
        if fetch is not None and fetch.pillow_is_intact and len(args) == 1 and may_be_deferred(args[0]):
            caller = sys._getframe(1)
            is_statement = caller.f_lasti in pillow_internals.load_statements(caller.f_code)
            if is_statement and _attempt(pillow_methods.load, fetch, args, kwargs):
                return None
        return original(*args, **kwargs)

    return load


def _inherited_load(image: JpegImageFile) -> object:
    """It is looked up at each call, because a cache wraps it."""
    return ImageFile.ImageFile.load(image)


@functools.cache
def _seek_wrapper(original: _Function) -> _Function:
    @functools.wraps(original)
    def seek(image: Image.Image, *args: object, **kwargs: object) -> Any:
        give_pixels(image)  # They are those of the frame that it leaves.
        return original(image, *args, **kwargs)

    return seek


@functools.cache
def _torchvision_wrapper(original: _Function, attempt: _Function | None, record: _Function) -> _Function:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fetch = current.fetch
        result = None
        if fetch is not None and fetch.gpu_steps is not None:
            result = _attempt(record, fetch, (original, *args), kwargs)
        if fetch is not None and result is None and attempt is not None:
            result = _attempt(attempt, fetch, args, kwargs)
        return original(*args, **kwargs) if result is None else result

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        # A model may call the same function, and `torch.compile` must find nothing here but the original.
        if torch.compiler.is_compiling() or (current.fetch is None and this_thread.mode is None):
            return original(*args, **kwargs)
        return call_outside_mode(call, args, kwargs)

    vars(wrapper)["__prepare_scriptable__"] = lambda: original  # What `torch.jit.script` compiles in its place.
    return wrapper


# The functions of Pillow that fusing relies on, as they were once the wrappers were in place.
_expected: list[tuple[object, str, object]] = []


def _pillow_patches() -> list[Patch]:
    _expected.clear()
    skipped = [
        (owner, name, pillow_loads.unwrapped(getattr(owner, name, None)))
        for owner, name in pillow_internals.SKIPPED_FUNCTIONS
    ]
    wrappers: list[tuple[object, str, _Function]] = [
        (Image.Image, attempt.__name__, pillow_wrapper(getattr(Image.Image, attempt.__name__), attempt))
        for attempt in pillow_methods.METHODS
    ]
    wrappers.append((Image.Image, "load", _load_wrapper(Image.Image.load)))
    wrappers.append((MpoImageFile, "seek", _seek_wrapper(MpoImageFile.seek)))
    originals = [getattr(owner, name) for owner, name, _ in wrappers] + [function for _, _, function in skipped]
    if "load" in vars(JpegImageFile) or not all(map(pillow_internals.is_pillows_own, originals)):
        return []
    wrappers.append((JpegImageFile, "load", _load_wrapper(_inherited_load)))
    _expected.extend([*wrappers, *skipped])
    return [Patch(Image.Image, pillow_internals.CORE, PixelsOnDemand()), *(Patch(*wrapper) for wrapper in wrappers)]


def torchvision_patches(functions: Iterable[tuple[str, str]]) -> Iterator[Patch]:
    for function in functions:
        attempts = (tensor_functions.FUNCTIONS.get(function), tensors.FUNCTIONS[function])
        for place in torchvision_internals.places(*function):
            yield Patch(place.owner, place.key, _torchvision_wrapper(place.function, *attempts))


def _pillow_is_intact() -> bool:
    for owner, name, expected in _expected:
        function = getattr(owner, name, None)
        if function is not expected and pillow_loads.unwrapped(function) is not expected:
            return False
    return bool(_expected)


patches = SharedPatches(
    lambda: [
        *_pillow_patches(),
        *torchvision_patches(tensor_functions.FUNCTIONS),
        *tensor_functions.albumentations_patches(),
    ]
)


@functools.cache
def _keep_for_good() -> None:
    patches.acquire()


@contextmanager
def fetching(origins: FloatOrigins | None = None, gpu_steps: frozenset[str] | None = None) -> Iterator[Fetch]:
    """Inside, the wrappers act on this thread."""
    in_worker = get_worker_info() is not None
    if in_worker:  # A worker process does nothing but load.
        _keep_for_good()
    with patches.applied():
        fetch = Fetch(_pillow_is_intact(), origins, gpu_steps)
        if in_worker:  # A stream's generators hold their last image, which nothing will read.
            fetch.deferred = None
        if not fetch.pillow_is_intact:
            fetch.stats.declined[REPLACED] += 1
        try:
            with entered(fetch):
                yield fetch
        finally:
            end_fetch(fetch)


def in_a_fetch() -> AbstractContextManager[object]:
    """The thread's fetch, or else a new one. For code that fuses under any loader, or under none."""
    return fetching() if current.fetch is None else nullcontext()
