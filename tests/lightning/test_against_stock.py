"""Random datasets, samplers, batches, changes and workers: `Loader`, the DataModule and the callback against stock.

`LIT_PREFETCH_TEST_ROUNDS=1000` runs more. The differences that are allowed for are those that `docs/randomness.md`
lists: our shuffles and draws are other numbers, and a stream's short batches are joined.
"""

import collections
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils import data

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.samplers import Sequential
from tests.helpers import Recorder, nothing_left, trainer
from tests.selection import seeds

Pair = collections.namedtuple("Pair", "x y")
SAMPLES = [
    float,
    lambda n: torch.full((2,), n),
    lambda n: (np.full(2, n), f"text {n}"),
    lambda n: {"a": Pair(n, [n, 0.5]), "b": np.float32(n)},
]


class Rows(data.Dataset):
    def __init__(self, size, make):
        self._values, self.make = np.arange(size), make

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return self.make(int(self._values[index]))


class ManyAtOnce(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Flowing(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = data.get_worker_info()
        return (
            self.rows[n]
            for n in (range(len(self.rows)) if info is None else range(info.id, len(self.rows), info.num_workers))
        )


class OwnGenerator(data.Sampler):
    def __init__(self, size):
        self.size, self.rng = size, random.Random(0)

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from self.rng.sample(range(self.size), self.size)


def script(seed):
    """A dataset, DataLoader's arguments, and what is done between two epochs."""
    rng = random.Random(seed)
    rows = rng.choice([Rows, ManyAtOnce])(size := rng.randint(7, 15), rng.choice(SAMPLES))
    wrappers = [rows, data.Subset(rows, np.arange(size)[::-1]), data.ConcatDataset([rows, data.Subset(rows, [0, 2])])]
    dataset = rng.choice([*wrappers, data.StackDataset(a=rows, b=rows), Flowing(rows)])
    options = {"batch_size": rng.choice([1, 2, 3, None]), "num_workers": rng.choice([0, 0, 1, 2])}
    if options["batch_size"]:
        options |= {"drop_last": rng.random() < 0.3, "collate_fn": rng.choice([None, None, list, repr])}
    sampler = None
    if isinstance(dataset, Flowing):
        options.pop("drop_last", None)
        options["batch_size"] = 1 if options["num_workers"] > 1 and options["batch_size"] else options["batch_size"]
    else:
        own, listed = OwnGenerator(size), [rng.randrange(size) for _ in range(6)]
        sampler = rng.choice([None, own, listed, data.DistributedSampler(dataset, 1, 0)])
        if sampler is not None and options["batch_size"] and rng.random() < 0.3:
            options["batch_sampler"] = data.BatchSampler(sampler, options.pop("batch_size"), options.pop("drop_last"))
        elif sampler is not None:
            options["sampler"] = sampler
    changes = [int, lambda: rows._values.__iadd__(100), lambda: setattr(rows, "make", SAMPLES[seed % 4])]
    return (
        dataset,
        options,
        rng.choice([*changes, *[sampler.reverse] * 2] if isinstance(sampler, list) else changes),
        sampler,
    )


def plain_loop(kind, seed, **more):
    dataset, options, change, sampler = script(seed)
    loader, seen = kind(dataset, **options, **more), []
    for epoch in range(3):
        if isinstance(sampler, data.DistributedSampler):
            sampler.set_epoch(2 * epoch)
        seen += [repr(batch) for batch in loader]
        change()
    return seen


class Model(Recorder):
    def training_step(self, batch):
        self.seen["train"].append(repr(batch))


def fit(seed, how):
    seed_everything(seed)
    dataset, options, change, _ = script(seed)
    if how == "DataModule":
        order = {} if isinstance(dataset, Flowing) or "batch_sampler" in options else {"sampler": Sequential()}
        source = PrefetchDataModule(dataset, **order | options)
    else:
        source = data.DataLoader(dataset, **options)
    callbacks = [LambdaCallback(on_train_epoch_end=lambda *_: change()), *[PrefetchCallback()] * (how == "callback")]
    trainer(callbacks=callbacks, max_epochs=3).fit(model := Model(), source)
    return model.seen["train"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(20))
@pytest.mark.usefixtures("forked")
def test_the_batches_are_stocks(seed):
    with nothing_left():
        assert plain_loop(Loader, seed) == plain_loop(data.DataLoader, seed)
        if not isinstance(script(seed)[0], Flowing):
            assert plain_loop(Loader, seed, worker_type="thread") == plain_loop(data.DataLoader, seed)
        assert fit(seed, "callback") == fit(seed, "stock") == fit(seed, "DataModule")
