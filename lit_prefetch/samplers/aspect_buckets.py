"""``AspectBuckets``: one resolution a batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import Indices, keys_at, shuffled
from lit_prefetch.samplers.columns import column, one_each
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order, Sampler, Stepped, table


def _sizes_of(dataset: object, given: ArrayLike | None) -> NDArray[Any] | None:
    if given is not None:
        return np.asarray(given)
    return column(dataset, lambda part: getattr(part, "image_sizes", None))


class AspectBuckets(Sampler):
    """Puts each image in the bucket nearest to its aspect ratio, and takes each step from one bucket.

    The built-in transforms produce the bucket's size. Others read it from ``images.target_size()``.

    Args:
        buckets: The (height, width) of each bucket.
        sizes: Each image's (height, width). The default is the dataset's ``image_sizes``.
    """

    known_code = True

    def __init__(self, buckets: Sequence[Sequence[int]], *, sizes: ArrayLike | None = None) -> None:
        if not len(buckets) or any(np.shape(bucket) != (2,) for bucket in buckets):
            raise ValueError(f"buckets must be a list of (height, width) pairs, not {buckets!r}")
        self.buckets = [(check_int("a bucket's height", h), check_int("a bucket's width", w)) for h, w in buckets]
        self.sizes = None if sizes is None else np.asarray(sizes)

    def _order_inputs(self, dataset: object) -> list[object]:
        return [self.buckets, _sizes_of(dataset, self.sizes)]

    def _assign(self, dataset: Indexed) -> Indices:
        sizes = _sizes_of(dataset, self.sizes)
        if sizes is None or sizes.shape[1:] != (2,) or (sizes <= 0).any():
            raise ValueError(
                "AspectBuckets needs a positive (height, width) for each image: pass sizes=, "
                f"or give {type(dataset).__name__} an `image_sizes` attribute"
            )
        one_each("sizes", sizes, dataset)
        ratios = np.log([height / width for height, width in self.buckets])
        ranked = np.argsort(ratios, kind="stable")
        between = (ratios[ranked][1:] + ratios[ranked][:-1]) / 2
        return np.asarray(ranked[np.searchsorted(between, np.log(sizes[:, 0] / sizes[:, 1]))], np.int64)

    def _plan_order(self, spec: EpochSpec) -> Order:
        bucket_of: Indices = self._assign(spec.dataset)
        take = table(np.lexsort((keys_at(spec.key(spec.epoch), np.arange(len(bucket_of))), bucket_of)))
        batch = spec.global_batch
        first = 0
        steps = []
        for bucket, count in enumerate(np.bincount(bucket_of).tolist()):
            edges = list(range(first, first + count + 1, batch))
            rest = count % batch
            if rest and not spec.drop_last:
                if count > batch and rest * 2 < batch:
                    # Even out the last two steps, in a way that does not depend on the number of ranks.
                    edges[-1] -= (batch - rest) // 2
                edges.append(first + count)
            steps += [(low, high, bucket) for low, high in itertools.pairwise(edges)]
            first += count
        places = shuffled(spec.key(spec.epoch, "steps"), len(steps))

        def batch_at(step: int) -> GlobalBatch:
            low, high, bucket = steps[places[step]]
            return GlobalBatch(take, low, high, size=self.buckets[bucket])

        return Stepped(len(steps), batch_at)
