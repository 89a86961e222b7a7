"""Put the wrappers in place, and make them act on the thread that is fetching a batch."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from PIL import Image
from torch.utils.data import get_worker_info

from lit_prefetch._adapters import pillow_internals, torchvision_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._rng.torch_modes import call_outside_mode, this_thread
from lit_prefetch.images._cache import pillow_loads
from lit_prefetch.images._context import Fetch, current, entered
from lit_prefetch.images._fusing import pillow_methods, tensor_functions
from lit_prefetch.images._fusing.deferred import PixelsOnDemand, end_fetch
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
def _pillow_wrapper(original: _Function, attempt: _Function) -> _Function:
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
def _torchvision_wrapper(original: _Function, attempt: _Function) -> _Function:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fetch = current.fetch
        result = None if fetch is None else _attempt(attempt, fetch, args, kwargs)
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
    methods = {attempt.__name__: attempt for attempt in pillow_methods.METHODS}
    originals = {name: getattr(Image.Image, name) for name in methods}
    skipped = [
        (owner, name, pillow_loads.unwrapped(getattr(owner, name, None)))
        for owner, name in pillow_internals.SKIPPED_FUNCTIONS
    ]
    if not all(map(pillow_internals.is_pillows_own, [*originals.values(), *(entry[2] for entry in skipped)])):
        return []
    wrappers = {name: _pillow_wrapper(originals[name], attempt) for name, attempt in methods.items()}
    _expected.extend((Image.Image, name, wrapper) for name, wrapper in wrappers.items())
    _expected.extend(skipped)
    on_demand = Patch(Image.Image, pillow_internals.CORE, PixelsOnDemand())
    return [on_demand, *(Patch(Image.Image, name, wrapper) for name, wrapper in wrappers.items())]


def _torchvision_patches() -> Iterator[Patch]:
    for (version, name), attempt in tensor_functions.FUNCTIONS.items():
        for place in torchvision_internals.places(version, name):
            yield Patch(place.owner, place.key, _torchvision_wrapper(place.function, attempt))


def _pillow_is_intact() -> bool:
    for owner, name, expected in _expected:
        function = getattr(owner, name, None)
        if function is not expected and pillow_loads.unwrapped(function) is not expected:
            return False
    return bool(_expected)


patches = SharedPatches(
    lambda: [*_pillow_patches(), *_torchvision_patches(), *tensor_functions.albumentations_patches()]
)


@contextmanager
def fetching(origins: FloatOrigins | None = None) -> Iterator[Fetch]:
    """Inside, the wrappers act on this thread."""
    with patches.applied():
        fetch = Fetch(_pillow_is_intact(), origins)
        if not fetch.pillow_is_intact:
            fetch.stats.declined[REPLACED] += 1
        try:
            with entered(fetch):
                yield fetch
        finally:
            end_fetch(fetch)


@functools.cache
def _keep_for_good() -> None:
    patches.acquire()


def in_a_fetch() -> AbstractContextManager[object]:
    """The thread's fetch, or else a new one. For code that fuses under any loader, or under none."""
    if current.fetch is not None:
        return nullcontext()
    if get_worker_info() is not None:  # A worker process does nothing but load.
        _keep_for_good()
    return fetching()
