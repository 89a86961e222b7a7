"""``LengthBuckets``: batches of similar lengths, within a budget of tokens."""

import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lit_prefetch._rng.sample import Indexed
from lit_prefetch._utils.errors import DataError, check_int
from lit_prefetch._utils.keys import Indices, shuffled
from lit_prefetch._utils.shares import edges_of
from lit_prefetch.samplers.columns import column, one_each
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order, Sampler, WholeBatches, count_batches, table

# These constants decide the order, so checkpoints depend on them.
# A bucket's tokens fill more than this share of its padded size.
_LEAST_FILL = 0.9
# A bucket is large enough once its samples can be mixed among this many batches.
_BATCHES_IN_BUCKET = 8
# In a large dataset it may also hold this share of all samples, which keeps the buckets few.
_SHARE_IN_BUCKET = 0.001


class _Bucket(NamedTuple):
    samples: int
    batches: int


def _checked(lengths: ArrayLike) -> Indices:
    try:
        array = np.asarray(lengths)
    except ValueError:  # Ragged lists, such as the tokens themselves.
        array = None
    if array is None or array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be one whole number for each sample, not {reprlib.repr(lengths)}")
    if len(array) and array.min() < 0:
        raise ValueError(f"lengths must not be negative, but that of sample {array.argmin()} is {array.min()}")
    return array.astype(np.int64, copy=False)


def _check_budget(lengths: Indices, max_tokens: int) -> None:
    too_long = np.flatnonzero(lengths > max_tokens)
    if len(too_long):
        raise DataError(
            f"sample {too_long[0]} has {lengths[too_long[0]]} tokens, more than max_tokens={max_tokens}. Truncate or "
            f"remove such samples ({len(too_long):,} in all), or raise max_tokens to {lengths.max()}"
        )


def _stable_order(values: NDArray[Any]) -> Indices:
    """numpy sorts numbers of up to 16 bits in linear time."""
    smallest_type = np.min_scalar_type(int(values.max(initial=0)))
    return np.argsort(values.astype(smallest_type), kind="stable")


def _buckets(descending_lengths: Indices, max_tokens: int) -> Iterator[_Bucket]:
    """Cut the lengths into buckets. However a bucket is mixed, its batches keep to the budget and the padding."""
    start = 0
    while start < len(descending_lengths):
        longest = int(descending_lengths[start])
        batch_size = max_tokens // max(1, longest)
        most = max(_BATCHES_IN_BUCKET * batch_size, int(_SHARE_IN_BUCKET * len(descending_lengths)))
        tokens = np.cumsum(descending_lengths[start : start + most])
        padded = longest * np.arange(1, len(tokens) + 1)
        samples = int(np.count_nonzero(tokens > _LEAST_FILL * padded)) if longest else len(tokens)
        is_last = start + samples == len(descending_lengths)
        # Leave what does not fill a batch to the next bucket, unless that leaves one batch, which cannot be mixed.
        if samples >= 2 * batch_size and not is_last:
            samples -= samples % batch_size
        yield _Bucket(samples, count_batches(samples, batch_size, drop_last=False))
        start += samples


def _batch_sizes(bucket: _Bucket) -> Indices:
    each, extra = divmod(bucket.samples, bucket.batches)
    return np.repeat([each + 1, each], [extra, bucket.batches - extra])


def _cuts_for_every_rank(cuts: list[int], world_size: int) -> tuple[int, ...]:
    """Halve the largest batch until there is one for each rank, or each has one sample."""
    while len(cuts) <= world_size:
        sizes = np.diff(cuts)
        largest = int(sizes.argmax())
        if sizes[largest] < 2:
            break
        cuts.insert(largest + 1, cuts[largest] + int(sizes[largest]) // 2)
    return tuple(cuts)


class LengthBuckets(Sampler):
    """Makes batches of samples of similar length, so that samples x longest is at most ``max_tokens``.

    Under 10% of an epoch is padding. Each epoch has new batches, and the same number of them. The loader's
    ``batch_size`` is not used.

    Rare lengths get small batches, as little padding comes before a full budget. A longer sample is an error.

    Args:
        lengths: Each sample's number of tokens. ``None`` takes the dataset's ``lengths``.
        max_tokens: The budget of one rank's batch, padding included.
    """

    known_code = True

    def __init__(self, lengths: ArrayLike | None, *, max_tokens: int) -> None:
        self.lengths = None if lengths is None else _checked(lengths)
        self.max_tokens = check_int("max_tokens", max_tokens)
        if self.lengths is not None:
            _check_budget(self.lengths, self.max_tokens)

    def _order_inputs(self, dataset: object) -> list[object]:
        return [self.max_tokens, _lengths_of(dataset, self.lengths)]

    def _plan_order(self, spec: EpochSpec) -> Order:
        lengths = _lengths_to_plan(spec.dataset, self.lengths, self.max_tokens)
        indices, sizes = _batches(lengths, self.max_tokens, spec.key(spec.epoch))
        edges = edges_of(sizes)
        order = shuffled(spec.key(spec.epoch, "batches"), len(sizes))
        if len(order) and not spec.drop_last:
            # The last step may have fewer batches than ranks. It gets the largest batch, to divide among them.
            largest = int(sizes[order].argmax())
            order[[largest, -1]] = order[[-1, largest]]
        positions = edges_of(sizes[order])

        def step_of(first: int, stop: int) -> GlobalBatch:
            batches = [indices[edges[number] : edges[number + 1]] for number in order[first:stop]]
            cuts = (positions[first : stop + 1] - positions[first]).tolist()
            return GlobalBatch(
                table(np.concatenate(batches)),
                0,
                cuts[-1],
                cuts=_cuts_for_every_rank(cuts, spec.world_size),
                offset=int(positions[first]),
            )

        return WholeBatches(spec, len(sizes), step_of)


def _lengths_of(dataset: object, given: Indices | None) -> NDArray[Any] | None:
    return column(dataset, lambda part: getattr(part, "lengths", None)) if given is None else given


def _lengths_to_plan(dataset: Indexed, given: Indices | None, max_tokens: int) -> Indices:
    found = _lengths_of(dataset, given)
    if found is None:
        raise ValueError(
            "LengthBuckets needs the length of each sample: pass lengths, "
            f"or give {type(dataset).__name__} a `lengths` attribute"
        )
    lengths = one_each("lengths", _checked(found), dataset)
    _check_budget(lengths, max_tokens)
    return lengths


def _batches(lengths: Indices, max_tokens: int, key: int) -> tuple[Indices, Indices]:
    """Return the indices of all batches, end to end, and the size of each batch."""
    if not len(lengths):
        return lengths, lengths
    mixed = shuffled(key, len(lengths))
    mixed_lengths = lengths[mixed]
    longest_first = _stable_order(lengths.max() - mixed_lengths)
    buckets = list(_buckets(mixed_lengths[longest_first], max_tokens))
    bucket_of = np.empty(len(lengths), np.int32)
    bucket_of[longest_first] = np.repeat(np.arange(len(buckets)), [bucket.samples for bucket in buckets])
    return mixed[_stable_order(bucket_of)], np.concatenate([_batch_sizes(bucket) for bucket in buckets])
