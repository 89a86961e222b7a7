"""Give one thread a torch generator of its own, or tell it of its draws, without a change to the code that draws.

Torch's default generator is shared by all threads, so draws from a loading thread would interleave
with the model's, differently in every run.

A mode costs every torch call a microsecond or more. Kernels on a dispatch key would cost only the draws, but torch
keeps ``TESTING_ONLY_GenericMode`` for its own tests, and has no public key for this.
"""

import functools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.nn import functional, init
from torch.overrides import TorchFunctionMode

from lit_prefetch._adapters import torch_internals
from lit_prefetch._adapters.patching import Patch, SharedPatches
from lit_prefetch._rng.sample import current
from lit_prefetch._utils.keys import key_at

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# `torch.initial_seed()` must fit an int64. The CPU generator uses only the low 32 bits, so no draw changes.
_INT64 = (1 << 63) - 1


def _named(owner: object, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


def _randint_like(generator: torch.Generator, input: torch.Tensor, *bounds: int, **options: Any) -> Any:
    bounds += tuple(options.pop(name) for name in ("low", "high") if name in options)
    return torch.empty_like(input, **options).random_(*bounds, generator=generator)


def _dropout(
    generator: torch.Generator, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if not training or not 0 < p < 1:
        return functional.dropout(input, p, training, inplace)
    keep = torch.empty_like(input).bernoulli_(1 - p, generator=generator).div_(1 - p)
    return input.mul_(keep) if inplace else input * keep


# These take no generator in some or all supported versions of torch. Each stand-in draws the same numbers.
_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.rand_like: lambda g, input, **options: torch.empty_like(input, **options).uniform_(generator=g),
    torch.randn_like: lambda g, input, **options: torch.empty_like(input, **options).normal_(generator=g),
    torch.randint_like: _randint_like,
    functional.dropout: _dropout,
}
_RANDOM = frozenset(
    _named(torch, "rand randn randint randperm normal bernoulli binomial multinomial poisson")
    + torch_internals.DISTRIBUTION_SAMPLERS
    + _named(torch.Tensor, "random_ uniform_ normal_ bernoulli bernoulli_ multinomial")
    + _named(torch.Tensor, "exponential_ geometric_ cauchy_ log_normal_")
    + _named(init, "uniform_ normal_ kaiming_uniform_")
    + list(_STAND_INS)
)

# These draw too, and take no generator.
_RANDOM_LAYERS = frozenset(
    _named(functional, "dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu rrelu_ gumbel_softmax")
    + _named(functional, "fractional_max_pool2d fractional_max_pool3d")
    + _named(torch, "dropout dropout_ native_dropout alpha_dropout feature_dropout feature_alpha_dropout rrelu")
)
# These make their result on the default device, unless they are given another.
_FACTORIES = frozenset(_named(torch, "rand randn randint randperm"))


class _ThreadMode(TorchFunctionMode):
    """Inside ``with``, it also answers this thread's calls of ``torch.manual_seed`` and its like."""

    _outer: "_ThreadMode | None" = None

    def generator(self, device: torch.device) -> torch.Generator:
        raise NotImplementedError

    def seed_devices(self, seed: int, seed_real_ones: Callable[[int], None]) -> None:
        raise NotImplementedError

    def __enter__(self) -> "Self":
        self._outer = this_thread.mode
        this_thread.mode = self
        _routing.acquire()
        TorchFunctionMode.__enter__(self)
        return self

    def __exit__(self, *error: Any) -> None:
        TorchFunctionMode.__exit__(self, *error)
        _routing.release()
        this_thread.mode = self._outer


class BeforeDraws(_ThreadMode):
    """Inside ``with``, ``callback`` runs before this thread uses one of torch's global generators."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def generator(self, device: torch.device) -> torch.Generator:
        self._callback()
        return torch.default_generator

    def seed_devices(self, seed: int, seed_real_ones: Callable[[int], None]) -> None:
        self._callback()
        seed_real_ones(seed)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RANDOM or func in _RANDOM_LAYERS:
            generator = kwargs.get("generator") if kwargs else None
            if generator is None or generator is torch.default_generator:
                self._callback()
        return func(*args, **kwargs) if kwargs else func(*args)


def _device_of_draw(func: object, args: tuple[Any, ...], options: dict[str, Any]) -> torch.device:
    if options.get("device") is not None:
        device = torch.device(options["device"])
        # There is one generator for each real device, whatever its name.
        is_current = device.type == "cuda" and device.index is None
        return torch.device("cuda", torch.cuda.current_device()) if is_current else device
    if func in _FACTORIES and options.get("out") is None:
        return torch.empty(0).device  # `torch.get_default_device` takes longer than most draws.
    return next((value.device for value in (*args, *options.values()) if isinstance(value, torch.Tensor)), _CPU)


class PrivateRandom(_ThreadMode):
    """Inside ``with``, this thread's torch draws come from generators seeded by ``seed``."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._seed = seed & _INT64
        self._generators: dict[torch.device, torch.Generator] = {}
        self._seeded: set[torch.device] = set()

    def reseed(self, seed: int) -> None:
        self._seed = seed & _INT64
        self._seeded.clear()

    def seed_devices(self, seed: int, seed_real_ones: Callable[[int], None]) -> None:
        self.generator(_CPU)
        self._seed = seed & _INT64
        self._seeded = {_CPU}

    def generator(self, device: torch.device) -> torch.Generator:
        if device not in self._seeded:
            if device not in self._generators:
                self._generators[device] = torch.Generator(device)
            self._generators[device].manual_seed(self._seed)
            self._seeded.add(device)
        return self._generators[device]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _RANDOM or (kwargs and kwargs.get("generator") is not None):
            return func(*args, **kwargs) if kwargs else func(*args)
        options = dict(kwargs or ())
        options.pop("generator", None)
        device = _device_of_draw(func, args, options)
        if device.type == "meta":
            return func(*args, **options)
        if func in _STAND_INS:
            return _STAND_INS[func](self.generator(device), *args, **options)
        return func(*args, **options, generator=self.generator(device))


class SampleRandom(PrivateRandom):
    """Gives each sample of ``enter_sample`` its own draws. Seeding waits for the first, as most samples make none."""

    _sample: tuple[int, int] | None = None

    def generator(self, device: torch.device) -> torch.Generator:
        if current.sample is not self._sample and current.sample is not None:
            self._sample = current.sample
            self.reseed(key_at(*current.sample))
        return super().generator(device)


class _Thread(threading.local):
    mode: _ThreadMode | None = None


class _Router:
    """Stands in for the generator behind ``torch.manual_seed`` and ``torch.set_rng_state``.

    Datasets reseed to give an image and its mask the same crop. On a loading thread that has to reach
    the private generator, and must leave the model's alone. Other threads get torch's own.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(this_thread.mode.generator(_CPU) if this_thread.mode else torch.default_generator, name)


_CPU = torch.device("cpu")
_SEEDERS = [
    (torch.cuda, "manual_seed"),
    (torch.cuda, "manual_seed_all"),
    (torch.mps, "manual_seed"),
    (torch.xpu, "manual_seed_all"),
]
this_thread = _Thread()


@functools.lru_cache(maxsize=8)
def _guarded(seed_devices: Callable[[int], None]) -> Callable[[int], None]:
    """``torch.manual_seed`` seeds the accelerators too, and their generators are the model's."""

    @functools.wraps(seed_devices)
    def guarded(seed: int) -> None:
        if this_thread.mode is None:
            seed_devices(seed)
        else:
            this_thread.mode.seed_devices(seed, seed_devices)

    return guarded


def _routing_patches() -> list[Patch]:
    guards = [Patch(owner, name, _guarded(getattr(owner, name))) for owner, name in _SEEDERS]
    return [*guards, *torch_internals.seeding_patches(_Router())]


_routing = SharedPatches(_routing_patches)


def call_outside_mode(function: Callable[..., T], *args: object) -> T:
    """For a function that is known not to draw. A mode costs each of its torch calls some microseconds."""
    mode = this_thread.mode
    if mode is None or not torch_internals.is_innermost_mode(mode):
        return function(*args)
    TorchFunctionMode.__exit__(mode, None, None, None)
    try:
        return function(*args)
    finally:
        TorchFunctionMode.__enter__(mode)


def _seed_numpy_and_random(seed: int) -> None:
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def seed_process(seed: int) -> None:
    """Seed torch, numpy and ``random`` in a process that does nothing but load."""
    if isinstance(this_thread.mode, PrivateRandom):  # Forked from a thread that was inside a private generator.
        this_thread.mode.reseed(seed)
    torch.default_generator.manual_seed(seed & _INT64)
    _seed_numpy_and_random(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, numpy and ``random`` for a short block, and put them back as they were."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    _seed_numpy_and_random(seed)
    try:
        with PrivateRandom(seed):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
