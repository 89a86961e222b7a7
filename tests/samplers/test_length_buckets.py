import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import ConcatDataset, Subset

from lit_prefetch import DataError, Loader, PrefetchDataModule, pad_collate
from lit_prefetch._utils.keys import digest
from lit_prefetch.samplers import LengthBuckets, Mixture
from tests.helpers import Texts, TextsRecorder, plain, trainer


def lognormal(count):
    return np.random.default_rng(0).lognormal(4, 0.7, count).clip(1, 512).astype(int)


def loader_of(lengths, max_tokens=2048, **options):
    return Loader(range(len(lengths)), sampler=LengthBuckets(lengths, max_tokens=max_tokens), seed=0, **options)


def padding_of(batches, lengths):
    return 1 - sum(lengths[batch].sum() for batch in batches) / sum(len(b) * lengths[b].max() for b in batches)


def repeated_share(before, after):
    return len(set(map(frozenset, before)) & set(map(frozenset, after))) / len(after)


def fit(lengths, save_at=None, **options):
    def save(run, *_):
        if (run.current_epoch, run.fit_loop.batch_idx) == save_at:
            run.save_checkpoint("middle.ckpt")

    model = TextsRecorder()
    sampler = LengthBuckets(lengths, max_tokens=2048)
    data = PrefetchDataModule(Texts(lengths), Texts([3, 2]), sampler=sampler, collate_fn=pad_collate, seed=0)
    run = trainer(max_epochs=3, num_sanity_val_steps=0, callbacks=[LambdaCallback(on_train_batch_end=save)])
    run.fit(model, data, **options)
    return model


def test_a_fit_gets_padded_batches_within_the_budget_and_new_ones_in_each_epoch():
    lengths = lognormal(4000)
    model = fit(lengths)
    assert len(model.seen["val"]) == 3
    for batch in model.seen["train"]:
        longest = max(lengths[row[0] - 1] for row in batch)
        assert batch == [[row[0]] * lengths[row[0] - 1] + [0] * (longest - lengths[row[0] - 1]) for row in batch]
    batches = [[row[0] - 1 for row in batch] for batch in model.seen["train"]]
    steps = len(batches) // 3
    epochs = [batches[first : first + steps] for first in range(0, len(batches), steps)]
    for epoch in epochs:
        sizes = [len(batch) * lengths[batch].max() for batch in epoch]
        assert sorted(itertools.chain(*epoch)) == list(range(4000))
        assert max(sizes) <= 2048
        assert np.mean(sizes) > 1024
        assert padding_of(epoch, lengths) < 0.1
    for before, after in itertools.pairwise(epochs):
        assert repeated_share(before, after) < 0.5


def test_a_fit_resumes_at_the_next_batch():
    whole = fit(lognormal(600), save_at=(1, 6)).seen["train"]
    assert fit(lognormal(600), ckpt_path="middle.ckpt").seen["train"] == whole[len(whole) // 3 + 7 :]


def test_lengths_that_all_differ_get_new_batches_too():
    loader = loader_of(np.arange(1000, 6000), 100_000)
    assert repeated_share(plain(list(loader)), plain(list(loader))) < 0.1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=300), st.integers(60, 900), st.integers(1, 5))
def test_ranks_take_as_many_steps_and_serve_every_sample_once_within_the_limits(lengths, max_tokens, world_size):
    lengths = np.array(lengths)
    served = []
    steps = set()
    for rank in range(world_size):
        loader = loader_of(lengths, max_tokens, rank=rank, world_size=world_size)
        batches = [(batch.tolist(), loader.batch_padding) for batch in loader]
        steps |= {len(batches), len(loader)}
        served += [batch for batch, padding in batches if not padding]
    assert len(steps) == 1
    assert sorted(itertools.chain(*served)) == list(range(len(lengths)))
    assert max(len(batch) * lengths[batch].max() for batch in served) <= max_tokens
    assert padding_of(served, lengths) < 0.1


@pytest.mark.parametrize("world_size", [2, 3, 8, 16])
def test_the_last_step_is_divided_so_that_no_rank_repeats_a_batch(world_size):
    loaders = [loader_of(lognormal(600), rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sorted(torch.cat([batch for loader in loaders for batch in loader]).tolist()) == list(range(600))


def test_it_resumes_on_another_number_of_ranks():
    before = [loader_of(lognormal(600), rank=rank, world_size=2) for rank in range(2)]
    served = [batch for loader in before for batch in itertools.islice(loader, 5)]
    for rank in range(3):
        loader = loader_of(lognormal(600), rank=rank, world_size=3)
        loader.load_state_dict(before[0].state_dict())
        served += list(loader)
    assert sorted(torch.cat(served).tolist()) == list(range(600))


def test_the_order_that_checkpoints_rely_on_stays():
    batches = plain(list(loader_of(np.arange(3000) * 7919 % 301)))
    assert digest(repr(batches).encode()) == "4c6d387514dc1388"


def test_empty_samples_and_an_empty_dataset():
    assert sorted(map(len, loader_of([0] * 10 + [4], 4))) == [1, 3, 3, 4]
    assert list(loader_of([])) == []


def test_the_datasets_own_lengths_also_inside_containers_and_a_mixture():
    dataset = Subset(ConcatDataset([Texts([9, 2]), Texts([2, 5])]), [1, 2, 3])
    sampler = LengthBuckets(None, max_tokens=5)
    assert sorted(batch.shape for batch in Loader(dataset, sampler=sampler)) == [(1, 5), (2, 2)]
    mixture = Mixture({"a": 1}, samplers={"a": sampler}, steps_per_epoch=2)
    assert sorted(batch.shape for batch in Loader({"a": dataset}, sampler=mixture)) == [(1, 5), (2, 2)]


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([3, 11, 12], DataError, r"sample 1 has 11 tokens, more than max_tokens=10.*2 in all.*to 12"),
        ([3, -1, 2], ValueError, "negative.*sample 1"),
        ([1.5, 2, 3], ValueError, "one whole number for each sample"),
        ([[1, 2], [3], [4]], ValueError, "one whole number for each sample"),
        ([1, 2], ValueError, "lengths has 2 entries, but the dataset has 3"),
        (None, ValueError, "pass lengths, or give range a `lengths` attribute"),
    ],
)
def test_wrong_lengths_are_named(lengths, error, message):
    with pytest.raises(error, match=message):
        list(Loader(range(3), sampler=LengthBuckets(lengths, max_tokens=10)))


def test_no_batch_size_loses_no_sample():
    assert [len(batch) for batch in loader_of([1] * 5, batch_size=None)] == [5]
    with pytest.raises(ValueError, match="batch_size=None gives single samples, but the sampler makes batches"):
        list(Loader(range(5), None, sampler=lambda: LengthBuckets([1] * 5, max_tokens=9)))
