import itertools
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DistributedSampler, RandomSampler, Subset

from lit_prefetch import Loader
from lit_prefetch import samplers as s
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, RandomResizedCrop, target_size
from tests.helpers import Numbers, flat, ids
from tests.samplers.cases import InFiles, sources


def on_ranks(data, batch, sampler, world=2, **options):
    return [Loader(data, batch, sampler=sampler, rank=r, world_size=world, seed=0, **options) for r in range(world)]


def test_replicated_gives_every_rank_everything():
    assert [sorted(flat(loader)) for loader in on_ranks(Numbers(7), 2, s.Replicated())] == [list(range(7))] * 2


def test_no_fold_repeats():
    loader = Loader(Numbers(20), 20, sampler=s.MultiFold(3), seed=0)
    folds = [tuple(ids(batch)) for _ in range(4) for batch in loader]
    assert len(set(folds)) == 12 and all(sorted(fold) == list(range(20)) for fold in folds)


def test_multi_level_keeps_to_a_few_files():
    data = Numbers(100)
    data.records_per_file = [10] * 10
    batches = list(Loader(data, 20, sampler=s.MultiLevel(files_at_once=2), seed=0))
    assert all(len({index // 10 for index in ids(batch)}) == 2 for batch in batches)
    assert ids(batches[0]) != sorted(ids(batches[0])) and sorted(flat(batches)) == list(range(100))


def test_multi_level_steps_and_endless_serve_each_record_equally():
    stepped = Loader(InFiles(30), 4, sampler=s.MultiLevel(steps_per_epoch=5), seed=0)
    assert len(stepped) == 5 and set(Counter(i for _ in range(3) for i in flat(stepped)).values()) == {2}
    endless = Loader(InFiles(30), 4, sampler=s.MultiLevel(endless=True), seed=0)
    assert set(Counter(flat(itertools.islice(endless, 75))).values()) == {10}
    with pytest.raises(TypeError):
        len(endless)


def test_a_mixture_holds_its_ratio_and_runs_through_each_source():
    loader = Loader(sources(), 2, sampler=s.Mixture({"small": 99, "large": 1}, steps_per_epoch=1000), seed=0)
    batches = [ids(batch) for _ in range(4) for batch in loader]
    assert all((a < 100) == (b < 100) for a, b in batches)
    large, small = ([i for batch in batches for i in batch if (i >= 100) == big] for big in (True, False))
    assert 50 <= len(large) <= 110 and sorted(large[:50]) == list(range(100, 150))
    passes = [tuple(small[at : at + 5]) for at in range(0, 100, 5)]
    assert all(sorted(one) == list(range(5)) for one in passes) and len(set(passes)) > 10


@pytest.mark.parametrize("keep_order", [True, False])
def test_keep_order(keep_order):
    sampler = s.Mixture({"small": 1, "large": 1}, keep_order=keep_order, steps_per_epoch=24)
    first, second = (flat(loader) for loader in on_ranks(sources(), 1, sampler))
    assert ([i < 100 for i in first] == [i < 100 for i in second]) == keep_order
    assert not {i for i in first if i >= 100} & set(second)


def test_weights_and_class_balance():
    counts = Counter(flat(Loader(Numbers(3), 500, sampler=s.Weighted([1, 0, 3], num_samples=4000), seed=0)))
    assert 1 not in counts and counts[2] / 4000 == pytest.approx(0.75, abs=0.03)
    skewed = Subset(Numbers(100), [0, *range(1, 100, 5)])
    assert flat(Loader(skewed, 500, sampler=s.Weighted(num_samples=2000), seed=0)).count(0) == pytest.approx(
        1000, abs=90
    )


@pytest.mark.parametrize("drop_last", [False, True])
def test_identity_batches(drop_last):
    labels = np.repeat(np.arange(9), [1, 2, 4, 5, 8, 8, 13, 4, 3])
    ranks = on_ranks(Numbers(len(labels)), 8, s.Identity(4, labels=labels), drop_last=drop_last)
    steps = [(ids(a), ids(b)) for a, b in zip(*ranks, strict=True)]
    for a, b in steps:
        assert list(Counter(labels[a]).values()) == [4, 4] and list(Counter(labels[a + b]).values()) == [4] * 4
    assert drop_last or {i for a, b in steps for i in a + b} == set(range(len(labels)))


@pytest.mark.parametrize("transform", [RandomResizedCrop(8), CenterCrop(8), lambda _: np.zeros((3, *target_size()))])
@pytest.mark.usefixtures("forked")
def test_the_bucket_reaches_the_transform(folder, transform):
    data = ImageFolder(folder, transform)
    with Loader(data, 3, sampler=s.AspectBuckets([(16, 16), (16, 24)]), num_workers=2) as loader:
        for images, _ in loader:
            wide = {bool(w / h > 1.5**0.5) for h, w in data.image_sizes[loader.batch_indices]}
            assert wide == {images.shape[2:] == (16, 24)}
    assert target_size() is None


class TwoByFour:
    """A batch sampler of 2 identities with 4 samples, which draws from `random`."""

    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __len__(self):
        return 4

    def __iter__(self):
        people = random.sample(range(8), 8)
        return ([4 * person + n for person in people[at : at + 2] for n in range(4)] for at in range(0, 8, 2))


def test_a_users_batches_stay_whole_and_are_sharded_once():
    ranks = [Loader(Numbers(32), batch_sampler=TwoByFour(), rank=r, world_size=2, seed=0) for r in (0, 1)]
    for _ in range(2):
        batches = [ids(batch) for loader in ranks for batch in loader]
        assert all(list(Counter(i // 4 for i in batch).values()) == [4, 4] for batch in batches)
        assert sorted(itertools.chain(*batches)) == list(range(32))
    assert ranks[0]._source.settings.sampler._sampler.epochs == [0, 1]


@pytest.mark.parametrize("factory", [RandomSampler, DistributedSampler, partial(DistributedSampler, shuffle=False)])
def test_a_users_sampler_is_sharded_exactly_once(factory):
    first, second = (flat(loader) for loader in on_ranks(Numbers(12), 2, factory))
    assert sorted(first + second) == list(range(12))


def test_a_users_sampler_resumes_on_another_world_size_or_says_that_it_cannot():
    ranks = on_ranks(Numbers(32), 4, TwoByFour())
    first = [next(iter(loader)) for loader in ranks]
    alone = Loader(Numbers(32), 8, sampler=TwoByFour())
    alone.load_state_dict(ranks[0].state_dict())
    assert sorted(flat([*first, *alone])) == list(range(32))
    state = on_ranks(Numbers(32), 4, DistributedSampler)[0].state_dict()
    with pytest.warns(UserWarning, match="on 2 ranks"):
        on_ranks(Numbers(32), 2, DistributedSampler, world=4)[0].load_state_dict(state)


def test_a_users_endless_sampler():
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(5))

    assert flat(itertools.islice(on_ranks(Numbers(5), 2, Endless())[1], 3)) == [2, 3, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.MultiFold(0), "num_folds"),
        (lambda: s.Mixture({"a": -1}), "negative"),
        (lambda: s.Mixture({"a": 1}, samplers={"b": s.Shuffle()}), "no weight"),
        (lambda: len(Loader(sources(), sampler=s.Mixture({"small": 1}))), "large"),
        (lambda: len(Loader(Numbers(3), sampler=s.Weighted([1, 2]))), "2 entries"),
        (lambda: len(Loader([1], sampler=s.Weighted())), "labels="),
        (lambda: len(Loader(Numbers(9), 6, sampler=s.Identity(4))), "multiple"),
        (lambda: len(Loader(Numbers(9), 12, sampler=s.Identity(2))), "only 5"),
        (lambda: len(Loader([1], sampler=s.AspectBuckets([(2, 2)]))), "sizes="),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
