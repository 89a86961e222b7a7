"""``Weighted``: draw samples by weight."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import check_int
from lit_prefetch._utils.keys import uniform
from lit_prefetch.samplers.columns import class_numbers, labels_of, one_each
from lit_prefetch.samplers.order import EpochSpec, Flat, Order, Sampler, table


def checked_weights(weights: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(weights, np.float64)
    if values.ndim != 1 or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise ValueError("weights must be a flat list of finite numbers, none negative and not all zero")
    return values


def pick(cumulative: NDArray[Any], draws: NDArray[Any]) -> NDArray[np.int64]:
    """The entries that uniform ``draws`` fall on. One of weight zero is never picked."""
    return np.asarray(np.searchsorted(cumulative, draws * cumulative[-1], "right"), np.int64)


class Weighted(Sampler):
    """Draws samples by ``weights``, or without them so that every class is equally likely.

    Unlabelled samples, whose label is -1, are no class. They keep their share of the dataset.

    Args:
        weights: One for each sample.
        labels: The classes to balance. The default is the dataset's ``targets`` or ``labels``.
        num_samples: The length of an epoch over all ranks. The default is the dataset's.
        replacement: Whether a sample may be drawn again in an epoch.
    """

    known_code = True

    def __init__(
        self,
        weights: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        num_samples: int | None = None,
        replacement: bool = True,
    ) -> None:
        if weights is not None and labels is not None:
            raise ValueError("Weighted takes weights or labels, not both")
        self.weights = None if weights is None else checked_weights(weights)
        self.labels = None if labels is None else np.asarray(labels)
        self.num_samples = None if num_samples is None else check_int("num_samples", num_samples)
        self.replacement = replacement

    def _weights(self, dataset: Indexed) -> NDArray[Any]:
        if self.weights is not None:
            return one_each("weights", checked_weights(self.weights), dataset)
        classes = class_numbers(dataset, self.labels, self)
        labelled = classes[classes != UNLABELLED]
        counts = np.bincount(labelled)
        # An unlabelled sample has the mean weight of the others, so it is drawn as often as in a plain shuffle.
        weights = np.full(len(classes), len(counts) / len(labelled) if len(labelled) else 1.0)
        weights[classes != UNLABELLED] = 1.0 / counts[labelled]
        return weights

    def _order_inputs(self, dataset: object) -> list[object]:
        return [
            *super()._order_inputs(dataset),
            labels_of(dataset) if self.weights is None and self.labels is None else None,
        ]

    def _plan_order(self, spec: EpochSpec) -> Order:
        key = spec.key(spec.epoch)
        if self.replacement:
            cumulative = np.cumsum(self._weights(spec.dataset))
            size = self.num_samples or len(spec.dataset)
            return Flat(spec, size, lambda start, stop: pick(cumulative, uniform(key, start, stop)))
        weights = self._weights(spec.dataset)
        possible = np.flatnonzero(weights)
        size = self.num_samples or len(possible)
        if size > len(possible):
            raise ValueError(f"cannot draw {size} of {len(possible)} samples without replacement")
        # The order in which exponential clocks with these rates ring is a draw without replacement.
        rings = -np.log1p(-uniform(key, 0, len(possible))) / weights[possible]
        return Flat(spec, size, table(possible[np.argsort(rings, kind="stable")]))
