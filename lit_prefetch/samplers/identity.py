"""``Identity``: batches of P identities with K samples each."""

import numpy as np
from numpy.typing import ArrayLike

from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import check_int, warn
from lit_prefetch._utils.keys import Indices, keys_at, shuffled
from lit_prefetch.samplers.columns import class_numbers, labels_of
from lit_prefetch.samplers.order import EpochSpec, GlobalBatch, Order, Sampler, Stepped


class Identity(Sampler):
    """Each rank's batch holds ``batch_size / samples_per_identity`` identities, and no two ranks share one.

    An epoch goes round the identities until every sample is served. An identity with too few samples
    repeats them, and a round's last step is filled with other identities, or dropped with ``drop_last``.

    Unlabelled samples are left out, with a warning. Each rank needs a batch's worth of identities.

    Args:
        samples_per_identity: How many samples of each identity a batch holds.
        labels: Each sample's identity. The default is the dataset's ``targets`` or ``labels``.
    """

    known_code = True

    def __init__(self, samples_per_identity: int = 4, *, labels: ArrayLike | None = None) -> None:
        self.samples_per_identity = check_int("samples_per_identity", samples_per_identity)
        self.labels = None if labels is None else np.asarray(labels)

    def _order_inputs(self, dataset: object) -> list[object]:
        return [*super()._order_inputs(dataset), labels_of(dataset) if self.labels is None else None]

    def _plan_order(self, spec: EpochSpec) -> Order:
        each = self.samples_per_identity
        if spec.batch_size % each:
            raise ValueError(f"batch_size {spec.batch_size} is not a multiple of samples_per_identity {each}")
        identity: Indices = class_numbers(spec.dataset, self.labels, self)
        unlabelled = np.count_nonzero(identity == UNLABELLED)
        if unlabelled:
            warn(f"Identity leaves out the {unlabelled} unlabelled samples, whose label is -1")
        rounds = _Rounds(spec, identity, each)
        return Stepped(rounds.steps, rounds.batch_at)


class _Rounds:
    """One epoch. An identity's samples are cut into groups of ``each``, and round r serves its group r."""

    def __init__(self, spec: EpochSpec, identity: Indices, each: int) -> None:
        self._spec = spec
        self._each = each
        self._counts = np.bincount(identity[identity != UNLABELLED])
        self._per_step = spec.global_batch // each
        if self._per_step > len(self._counts):
            raise ValueError(
                f"a step of {spec.global_batch} samples needs {self._per_step} identities, but there are only "
                f"{len(self._counts)}; lower batch_size or raise samples_per_identity"
            )
        # The samples sorted by identity and shuffled within each, and where each identity starts among them.
        order = np.lexsort((keys_at(spec.key(spec.epoch), np.arange(len(identity))), identity))
        self._samples = order[identity[order] != UNLABELLED]
        self._firsts = np.cumsum(self._counts) - self._counts

        groups = (self._counts + each - 1) // each
        self._largest_first = np.argsort(-groups, kind="stable")
        # For each round: how many identities still have a group, which are the first so many of `_largest_first`.
        with_at_least = np.cumsum(np.bincount(groups)[::-1])[::-1]
        self._in_round = with_at_least[1:]
        rounded_up = self._in_round if spec.drop_last else self._in_round + self._per_step - 1
        self._round_ends = np.cumsum(rounded_up // self._per_step)
        self.steps = int(self._round_ends[-1])
        # Late rounds hold only the large identities, so the steps of all rounds are mixed.
        self._places = shuffled(spec.key(spec.epoch, "steps"), self.steps)
        # By round. Together they hold one entry for each group of samples.
        self._orders: dict[int, Indices] = {}

    def batch_at(self, step: int) -> GlobalBatch:
        place = int(self._places[step])
        number = int(np.searchsorted(self._round_ends, place, "right"))
        round_start = int(self._round_ends[number - 1]) if number else 0
        identities = self._identities(number, place - round_start)[:, None]
        # An identity with too few samples goes round them again.
        offsets = (number * self._each + np.arange(self._each)) % self._counts[identities]
        batch = self._samples[self._firsts[identities] + offsets].ravel()
        start = step * self._spec.global_batch
        return GlobalBatch(lambda low, high: batch[low - start : high - start], start, start + len(batch))

    def _identities(self, number: int, step_in_round: int) -> Indices:
        in_round = self._in_round[number]
        if number not in self._orders:
            self._orders[number] = self._shuffled(number, self._largest_first[:in_round], len(self._counts))
        order = self._orders[number]
        first = step_in_round * self._per_step
        chosen = order[first : first + self._per_step]
        missing = self._per_step - len(chosen)
        if not missing:
            return chosen
        # Fill the round's last step with identities that are not in the round, and then with its first ones.
        fillers = self._shuffled(number, self._largest_first[in_round:], missing)
        return np.concatenate([chosen, fillers, order])[: self._per_step]

    def _shuffled(self, number: int, identities: Indices, most: int) -> Indices:
        """Return the first ``most`` of the identities, in the random order of this round."""
        keys = keys_at(self._spec.key(self._spec.epoch, "round", number), identities)
        kept = np.argpartition(keys, most)[:most] if most < len(keys) else np.arange(len(keys))
        return np.asarray(identities[kept[np.argsort(keys[kept])]])
