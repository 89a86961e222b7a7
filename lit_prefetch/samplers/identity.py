"""``Identity``: batches of P identities with K samples each."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from lit_prefetch._core.errors import check_int
from lit_prefetch._core.keys import Indices, keys_at, shuffled
from lit_prefetch.samplers.columns import class_numbers, labels_of
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order, Sampler, Stepped


class Identity(Sampler):
    """Each rank's batch holds ``batch_size / samples_per_identity`` identities, and no two ranks share one.

    An epoch goes round the identities until every sample is served. An identity with too few samples
    repeats them, and a round's last step is filled with other identities, or dropped with ``drop_last``.

    Args:
        samples_per_identity: How many samples of each identity a batch holds.
        labels: Each sample's identity. The default is the dataset's ``targets`` or ``labels``.
    """

    known_code = True

    def __init__(self, samples_per_identity: int = 4, *, labels: ArrayLike | None = None) -> None:
        self.samples_per_identity = check_int("samples_per_identity", samples_per_identity)
        self.labels = None if labels is None else np.asarray(labels)

    def inputs(self, dataset: object) -> list[object]:
        return [*super().inputs(dataset), labels_of(dataset) if self.labels is None else None]

    def plan(self, spec: EpochSpec) -> Order:
        each = self.samples_per_identity
        if spec.batch_size % each:
            raise ValueError(f"batch_size {spec.batch_size} is not a multiple of samples_per_identity {each}")
        identity: Indices = class_numbers(spec.dataset, self.labels, self)
        counts = np.bincount(identity)
        per_step = spec.global_batch // each
        if per_step > len(counts):
            raise ValueError(
                f"a step of {spec.global_batch} samples needs {per_step} identities, but there are only "
                f"{len(counts)}; lower batch_size or raise samples_per_identity"
            )
        members = np.lexsort((keys_at(spec.key(spec.epoch), np.arange(len(identity))), identity))
        firsts = np.cumsum(counts) - counts
        groups = -(-counts // each)
        in_round = np.cumsum(np.bincount(groups)[::-1])[::-1][1:]
        ends = np.cumsum(in_round // per_step if spec.drop_last else -(-in_round // per_step))
        steps = int(ends[-1])
        # Late rounds hold only the large identities, so the steps of all rounds are mixed.
        places = shuffled(spec.key(spec.epoch, "steps"), steps)

        largest_first = np.argsort(-groups, kind="stable")

        def shuffle(turn: int, identities: Indices, most: int) -> Indices:
            keys = keys_at(spec.key(spec.epoch, "round", turn), identities)
            kept = np.argpartition(keys, most)[:most] if most < len(keys) else np.arange(len(keys))
            return np.asarray(identities[kept[np.argsort(keys[kept])]])

        @cache  # All rounds together hold one entry for each group of samples.
        def line_up(turn: int) -> Indices:
            return shuffle(turn, largest_first[: in_round[turn]], len(counts))

        def fillers(turn: int, count: int) -> Indices:
            return shuffle(turn, largest_first[in_round[turn] :], count)

        def batch_at(step: int) -> GlobalBatch:
            turn = int(np.searchsorted(ends, places[step], "right"))
            first = (int(places[step]) - (int(ends[turn - 1]) if turn else 0)) * per_step
            chosen = line_up(turn)[first : first + per_step]
            if (missing := per_step - len(chosen)) > 0:
                chosen = np.concatenate([chosen, fillers(turn, missing), line_up(turn)])[:per_step]
            chosen = chosen[:, None]
            batch = members[firsts[chosen] + (turn * each + np.arange(each)) % counts[chosen]].ravel()
            start = step * spec.global_batch
            return GlobalBatch(lambda low, high: batch[low - start : high - start], start, start + len(batch))

        return Stepped(steps, batch_at)
