"""Read and set the states of random generators, as plain values that compare with ``==`` and fit in a checkpoint."""

import ctypes
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lit_prefetch._adapters import lightning_internals
from lit_prefetch._utils.object_graph import reachable

# By the name of the generator. The names and the values are a stored format: see `docs/formats.md`.
States = dict[str, object]
TORCH = "torch"
NUMPY = "numpy"
RANDOM = "random"
# numpy and `random` keep their global generators behind bound methods.
_NUMPYS: Any = getattr(np.random.random_sample, "__self__", None)
_PYTHONS: Any = getattr(random.getstate, "__self__", None)


class _Access(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]
    # Takes a seed of 32 bits.
    seed: Callable[[int], object]


def _torch_access(get: Callable[[], torch.Tensor], set_state: Callable[[torch.Tensor], object], seed: Any) -> _Access:
    return _Access(get, lambda state: set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)), seed)


def as_states(raw: Mapping[str, Any]) -> States:
    """Turn the result of ``capture_raw`` into plain values."""
    return {name: state.numpy().tobytes() if type(state) is torch.Tensor else state for name, state in raw.items()}


def _without_arrays(state: object) -> object:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _legacy_numpy_access(owner: Any) -> _Access:
    def seed(value: int) -> None:
        bits = getattr(np.random, owner.get_state(legacy=False)["bit_generator"])
        if bits is np.random.MT19937:
            owner.seed(value)
        else:  # `seed` refuses any other kind.
            owner.set_state(np.random.RandomState(bits(value)).get_state(legacy=False))

    return _Access(lambda: _without_arrays(owner.get_state(legacy=False)), owner.set_state, seed)


@lru_cache(maxsize=8)
def _fields_of(value: object) -> "ctypes.Array[ctypes.c_char]":
    """Return a view of the fields of an object that is written in C. The cache keeps the object alive."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


def _memory_of_numpys_generator() -> object:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # Another kind may keep its state outside the object.
    return (_fields_of(_NUMPYS).raw, _fields_of(bits).raw) if type(bits) is np.random.MT19937 else object()


def _memory_of_pythons_generator() -> object:
    return _fields_of(_PYTHONS).raw, _PYTHONS.gauss_next


def _cached(access: _Access, memory: Callable[[], object]) -> _Access:
    """Read the state again only if the generator's memory has changed.

    Most steps draw from neither numpy nor ``random``, and reading their states takes a fifth of a small step.
    """
    latest: tuple[object, object] = (None, None)

    def get() -> object:
        nonlocal latest
        now = memory()
        then, state = latest
        if now != then:
            state = access.get()
            if memory() == now:  # No other thread has drawn meanwhile.
                latest = (now, state)
        return state

    return access._replace(get=get)


def _numpy_access(bits: np.random.BitGenerator) -> _Access:
    set_state = partial(setattr, bits, "state")
    return _Access(lambda: _without_arrays(bits.state), set_state, lambda seed: set_state(type(bits)(seed).state))


def _access_to(value: object) -> _Access | None:
    """Return ``None`` for any object that is no random generator."""
    if isinstance(value, torch.Generator):
        return _torch_access(value.get_state, value.set_state, value.manual_seed)
    if type(value) is np.random.Generator:
        return _numpy_access(value.bit_generator)
    if type(value) is np.random.RandomState:
        return _legacy_numpy_access(value)
    if type(value) is random.Random:
        return _Access(value.getstate, value.setstate, value.seed)
    return None


def is_generator(value: object) -> bool:
    return _access_to(value) is not None


def _device_access(device: torch.device) -> _Access | None:
    if device.type == "mps":
        return _torch_access(torch.mps.get_rng_state, torch.mps.set_rng_state, torch.mps.manual_seed)
    # There are none until the device is first used.
    generators = getattr(getattr(torch, device.type, None), "default_generators", ())
    return _access_to(generators[device.index or 0]) if generators else None


def _is_global(value: object) -> bool:
    return any(value is generator for generator in (torch.default_generator, _NUMPYS, _PYTHONS))


def _is_out_of_reach(value: object) -> bool:
    """A loader's worker process must not touch a GPU."""
    return isinstance(value, torch.Generator) and value.device.type != "cpu" and get_worker_info() is not None


_NUMPY_AND_RANDOM = {
    NUMPY: _cached(_legacy_numpy_access(np.random), _memory_of_numpys_generator),
    RANDOM: _cached(_Access(random.getstate, random.setstate, random.seed), _memory_of_pythons_generator),
}


class Generators:
    """Some generators, each with a name."""

    def __init__(self, named: Mapping[str, _Access]) -> None:
        self._named = dict(named)

    @classmethod
    def of_numpy_and_random(cls) -> "Generators":
        """Their global generators."""
        return cls(_NUMPY_AND_RANDOM)

    @classmethod
    def of_process(cls, device: torch.device | None = None) -> "Generators":
        """The global generators of torch, numpy and ``random``, and that of ``device``."""
        cpu = torch.default_generator
        named = {TORCH: _torch_access(cpu.get_state, cpu.set_state, cpu.manual_seed)}
        if device is not None and (access := _device_access(device)) is not None:
            named[device.type] = access
        return cls(named) | cls.of_numpy_and_random()

    @classmethod
    def among(cls, values: Iterable[object]) -> "Generators":
        """The values that are generators, other than the global ones. They are numbered within their classes."""
        named = {}
        counts: Counter[str] = Counter()
        for value in values:
            access = _access_to(value)
            if access is not None and not _is_global(value) and not _is_out_of_reach(value):
                kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
                named[f"{kind} {counts[kind]}"] = access
                counts[kind] += 1
        return cls(named)

    @classmethod
    def held_by(cls, *owners: object) -> "Generators":
        """The generators that the owners have of their own, such as ``self.rng``."""
        return cls.among(reachable(owners, lightning_internals.is_trainer))

    def __or__(self, other: "Generators") -> "Generators":
        return Generators(self._named | other._named)

    @property
    def names(self) -> set[str]:
        return set(self._named)

    def capture(self) -> States:
        return as_states(self.capture_raw())

    def capture_raw(self) -> dict[str, object]:
        """For states that will seldom be used. Torch's stay tensors, as converting them takes longer than reading."""
        return {name: access.get() for name, access in self._named.items()}

    def restore(self, states: States) -> None:
        """Set those generators that ``states`` names."""
        for name, access in self._named.items():
            if name in states:
                access.set(states[name])

    def without(self, names: set[str]) -> "Generators":
        return Generators({name: access for name, access in self._named.items() if name not in names})

    def seed_functions(self) -> dict[str, Callable[[int], object]]:
        return {name: access.seed for name, access in self._named.items()}

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the draws that are made inside."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)


def changed(before: States, after: States) -> set[str]:
    """Return the names of the generators that were drawn from, or seeded, between two captures."""
    return {name for name, state in after.items() if state != before[name]}
