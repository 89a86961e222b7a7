"""Orders that serve every sample equally often."""

import numpy as np

from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import Permutation
from lit_prefetch.samplers.order import EpochSpec, Flat, Order, Sampler, chain


class Sequential(Sampler):
    """Every sample once, in order, sharded by rank."""

    known_code = True

    def _plan_order(self, spec: EpochSpec) -> Order:
        return Flat(spec, len(spec.dataset), np.arange)


class Shuffle(Sampler):
    """Every sample once, in a new order each epoch, sharded by rank."""

    known_code = True

    def _plan_order(self, spec: EpochSpec) -> Order:
        size = len(spec.dataset)
        return Flat(spec, size, Permutation(spec.key(spec.epoch), size))


class Replicated(Sampler):
    """Every rank gets every sample, in the same batches.

    Args:
        shuffle: Whether each epoch has a new order.
    """

    known_code = True

    def __init__(self, *, shuffle: bool = True) -> None:
        self.shuffle = shuffle

    def _plan_order(self, spec: EpochSpec) -> Order:
        return (Shuffle() if self.shuffle else Sequential())._plan_order(spec)

    def _is_divided_among_ranks(self, world_size: int) -> bool:
        return False


class MultiFold(Sampler):
    """One epoch is ``num_folds`` passes, each shuffled on its own. No pass returns in another epoch.

    Args:
        num_folds: The passes in an epoch.
    """

    known_code = True

    def __init__(self, num_folds: int) -> None:
        self.num_folds = check_int("num_folds", num_folds)

    def _plan_order(self, spec: EpochSpec) -> Order:
        size = len(spec.dataset)
        first = spec.epoch * self.num_folds
        take = chain(size, lambda fold: Permutation(spec.key(first + fold), size))
        return Flat(spec, size * self.num_folds, take)
