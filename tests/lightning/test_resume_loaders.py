"""Loaders with a state of their own, and streams, under `resume=True`."""

import copy
import io
import random
import tarfile

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from lit_prefetch import Loader, Prefetcher
from tests.helpers import Drawing, Numbers, Stream, flat, plain, seed_all
from tests.lightning.preemption import ShuffledStream
from tests.lightning.test_exact_resume import (
    CountsEpochs,
    OwnGenerator,
    SaveAfterSteps,
    ShufflesInPlace,
    assert_goes_on,
    fit,
    small_val,
    weighted,
)
from tests.lightning.test_resume import SaveEverywhere

FRESH = {"num_workers": 2}
KEPT = {"num_workers": 2, "persistent_workers": True}


class CountingStream(IterableDataset):
    """It has a state, and goes on from it once."""

    position = 0

    def __iter__(self):
        info = get_worker_info()
        share = range(12) if info is None else range(info.id, 12, info.num_workers)
        while self.position < len(share):
            self.position += 1
            yield Numbers(12)[share[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class DrawsInIter(ShufflesInPlace):
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


def own_generator():
    return torch.Generator().manual_seed(random.randrange(1000))


# The scenarios of torchdata's own tests of its state.
STATEFUL = {
    "in order": lambda **options: StatefulDataLoader(Numbers(12), 4, **options),
    "shuffle": lambda **options: StatefulDataLoader(Numbers(12), 4, True, **options),
    "generator": lambda **options: StatefulDataLoader(Numbers(12), 4, True, generator=own_generator(), **options),
    "torch's sampler": lambda **options: StatefulDataLoader(
        Numbers(12), 4, sampler=RandomSampler(range(12)), **options
    ),
    "torch's sampler with a generator": lambda **options: StatefulDataLoader(
        Numbers(12), 4, sampler=RandomSampler(range(12), generator=own_generator()), **options
    ),
    "torch's batch sampler": lambda **options: StatefulDataLoader(
        Numbers(12), batch_sampler=BatchSampler(RandomSampler(range(12)), 4, False), **options
    ),
    "no batching": lambda **options: StatefulDataLoader(
        torch.arange(36.0).view(3, 4, 3), None, sampler=RandomSampler(range(3)), **options
    ),
    "weighted": lambda **options: StatefulDataLoader(Numbers(12), 4, sampler=weighted(), **options),
    "draws in iter": lambda **options: StatefulDataLoader(Numbers(12), 4, sampler=DrawsInIter(), **options),
    "counter": lambda **options: StatefulDataLoader(Numbers(12), 4, sampler=CountsEpochs(), **options),
    "in place": lambda **options: StatefulDataLoader(Numbers(12), 4, sampler=ShufflesInPlace(), **options),
    "distributed": lambda **options: StatefulDataLoader(
        Numbers(12), 4, sampler=StatefulDistributedSampler(range(12), 1, 0), **options
    ),
    "stream with a state": lambda **options: StatefulDataLoader(CountingStream(), 2, **options),
    "stream without one": lambda **options: StatefulDataLoader(Stream(12), 4, **options),
}
DRAWING = {
    "draws": lambda: StatefulDataLoader(Drawing(12), 4, sampler=RandomSampler(range(12))),
    "generator in the dataset": lambda: StatefulDataLoader(OwnGenerator(), 4, True),
}


@pytest.mark.parametrize("name", [*STATEFUL, *DRAWING])
def test_a_stateful_loader_from_every_point(name):
    loader, saver = {**STATEFUL, **DRAWING}[name], SaveEverywhere()
    options = {"val": small_val(), "max_epochs": 3}
    unbroken = fit(loader, callbacks=[saver], **options)
    assert_goes_on(unbroken, fit(loader, ours=False, **options), 0, "it differs from stock")
    for path, trained in saver.saved[: 2 * len(saver.saved) // 3]:
        assert_goes_on(fit(loader, path, **options), unbroken, trained, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("shuffle", FRESH),
        ("torch's sampler", KEPT),
        ("torch's sampler", {**FRESH, "snapshot_every_n_steps": 2}),
        ("torch's sampler with a generator", FRESH),
        ("torch's batch sampler", KEPT),
        ("stream with a state", KEPT),
    ],
)
def test_a_stateful_loader_with_workers(name, workers):
    def loader():
        return STATEFUL[name](**workers)

    saver = SaveAfterSteps(1, 3, 5)
    unbroken = fit(loader, callbacks=[saver], max_epochs=3)
    for path, trained in saver.saved:
        assert_goes_on(fit(loader, path, max_epochs=3), unbroken, trained, path)


def web_loader(**options):
    import webdataset

    def row(sample):
        return torch.tensor([float(sample["cls"]), 0.0, 0.0])

    stages = [webdataset.split_by_worker, webdataset.tarfile_to_samples(), webdataset.detshuffle(8, 8)]
    shards = webdataset.SimpleShardList(["0.tar", "1.tar"])
    return DataLoader(
        webdataset.DataPipeline(shards, webdataset.detshuffle(), *stages, webdataset.map(row)), 4, **options
    )


@pytest.mark.parametrize("workers", [{}, pytest.param(KEPT, marks=pytest.mark.slow)])
def test_a_web_dataset_that_counts_its_epochs(workers, forked):
    pytest.importorskip("webdataset")
    for shard in range(2):
        with tarfile.open(f"{shard}.tar", "w") as tar:
            for number in range(12 * shard, 12 * shard + 12):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = 2
                tar.addfile(member, io.BytesIO(b"%02d" % number))

    def loader():
        return web_loader(**workers)

    saver = SaveAfterSteps(6, 8, 14)
    unbroken = fit(loader, callbacks=[saver], max_epochs=3)
    assert unbroken.seen["train"][:6] != unbroken.seen["train"][6:12]
    for path, trained in saver.saved:
        assert_goes_on(fit(loader, path, max_epochs=3), unbroken, trained, path)


def our_stream():
    return Loader(ShuffledStream(), 4, num_workers=0, seed=1)


IN_PLAIN_LOOPS = {
    "Loader": lambda: Loader(Stream(20), 4, num_workers=0),
    "Prefetcher over a Loader": lambda: Prefetcher(Loader(Stream(20), 4, num_workers=0), "cpu"),
    "Prefetcher over a Loader that draws": lambda: Prefetcher(our_stream(), "cpu", resume=True),
    "Prefetcher over a DataLoader": lambda: Prefetcher(DataLoader(ShuffledStream(), 4), "cpu", resume=True),
}


def states_and_batches(loader, epochs=3):
    """Return each state, with the number of batches before it, and all batches."""
    states, batches = [], []
    for _ in range(epochs):
        for batch in loader:
            batches.append(plain(batch))
            states.append((copy.deepcopy(loader.state_dict()), len(batches)))
        states.append((copy.deepcopy(loader.state_dict()), len(batches)))
    return states, batches


@pytest.mark.parametrize("name", IN_PLAIN_LOOPS)
def test_after_a_streams_last_batch_comes_the_next_epoch(name):
    seed_all(0)
    states, batches = states_and_batches(IN_PLAIN_LOOPS[name]())
    for state, served in states[:12]:
        seed_all(1)
        loader = IN_PLAIN_LOOPS[name]()
        loader.load_state_dict(state)
        assert plain(list(loader)) == batches[served : served + 5 - served % 5], served


@pytest.mark.parametrize("name", ["shuffle", "torch's sampler", "counter"])
def test_a_prefetcher_over_a_stateful_loader(name):
    seed_all(0)
    states, batches = states_and_batches(Prefetcher(STATEFUL[name](), "cpu", resume=True))
    for state, served in states[:8]:
        seed_all(1)
        loader = Prefetcher(STATEFUL[name](), "cpu", resume=True)
        loader.load_state_dict(state)
        rest = [batch for _ in range(3) for batch in loader]
        assert flat(rest)[: 4 * (9 - served)] == flat(batches[served:]), served
