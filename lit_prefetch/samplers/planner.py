"""``Planner``: the one way in which loaders call a sampler."""

import zlib
from collections.abc import Sized
from dataclasses import replace

import numpy as np

from lit_prefetch._core.overrides import method_of
from lit_prefetch.samplers.order import EpochSpec, Order, Sampler

# A longer sequence among a sampler's inputs is compared by identity.
_LONGEST_COMPARED = 64


class Planner:
    """Calls a sampler's methods, and skips any member of a subclass that only shares the name of one."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def is_lazy(self) -> bool:
        return method_of(self._sampler, Sampler.is_lazy)()

    def is_pure(self) -> bool:
        return method_of(self._sampler, Sampler.is_pure)()

    def prepare(self, spec: EpochSpec) -> None:
        method_of(self._sampler, Sampler.prepare)(spec)

    def count_steps(self, spec: EpochSpec) -> int | None:
        return method_of(self._sampler, Sampler.count_steps)(spec)

    def inputs(self, dataset: object) -> list[object]:
        return method_of(self._sampler, Sampler.inputs)(dataset)

    def plan(self, spec: EpochSpec) -> Order:
        return method_of(self._sampler, Sampler.plan)(spec)

    def sharding_spec(self, spec: EpochSpec) -> EpochSpec:
        """Return the spec to plan with. It is that of a single rank if the ranks do not divide the order."""
        self.prepare(spec)
        is_sharded = method_of(self._sampler, Sampler.is_sharded)(spec.world_size)
        return spec if is_sharded else replace(spec, rank=0, world_size=1)

    def plan_epoch(self, spec: EpochSpec) -> tuple[Order, EpochSpec]:
        """Return the order of an epoch, and the spec by which ranks take their shares of it."""
        spec = self.sharding_spec(spec)
        return self.plan(spec), spec

    def cache_key(self, dataset: object) -> list[object]:
        """Return a value that changes with the sampler's inputs, even if an array is filled in place."""
        return [_key_of(value) for value in self.inputs(dataset)]


def _key_of(value: object) -> object:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Sized) and len(value) > _LONGEST_COMPARED:
        return id(value)
    return repr(value)
