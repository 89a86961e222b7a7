"""Orders that serve every sample equally often."""

import numpy as np

from lit_prefetch._core.errors import whole
from lit_prefetch._core.keys import Permutation
from lit_prefetch.samplers.order import Flat, Job, Order, Sampler, chain


class Sequential(Sampler):
    """Every sample once, in order, sharded by rank."""

    def _order(self, job: Job) -> Order:
        return Flat(job, len(job.dataset), np.arange)


class Shuffle(Sampler):
    """Every sample once, in a new order each epoch, sharded by rank."""

    def _order(self, job: Job) -> Order:
        size = len(job.dataset)
        return Flat(job, size, Permutation(self._key(job, job.epoch), size))


class Replicated(Sampler):
    """Every rank gets every sample, in the same batches."""

    def __init__(self, *, shuffle: bool = True) -> None:
        self.shuffle = shuffle

    def _order(self, job: Job) -> Order:
        return (Shuffle() if self.shuffle else Sequential())._order(job)

    def _shards(self, world_size: int) -> bool:
        return False


class MultiFold(Sampler):
    """One epoch is ``num_folds`` passes, each shuffled on its own. No pass returns in another epoch."""

    def __init__(self, num_folds: int) -> None:
        self.num_folds = whole("num_folds", num_folds)

    def _order(self, job: Job) -> Order:
        size, first = len(job.dataset), job.epoch * self.num_folds
        take = chain(size, lambda fold: Permutation(self._key(job, first + fold), size))
        return Flat(job, size * self.num_folds, take)
