import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, default_collate

from lit_prefetch import Loader, PrefetchCallback, Prefetcher
from tests.helpers import Numbers, Recorder, flat, ids, nothing_left, plain, trainer
from tests.loader.test_loader import Computed, each_kind


def forgiving(batches):
    found = []
    while True:
        try:
            found += ids(next(batches))
        except StopIteration:
            return found
        except ValueError:
            continue


@each_kind
@pytest.mark.parametrize("wrap", [iter, lambda loader: iter(Prefetcher(loader, "cpu", device_transform=abs))])
def test_a_loop_goes_on_after_a_bad_batch(workers, wrap):
    with nothing_left(), Loader(Numbers(11, bad=[0, 2]), **workers) as loader:
        assert forgiving(wrap(loader)) == [1, *range(3, 11)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_goes_on_after_a_bad_batch_under_the_callback(workers):
    class Model(Recorder):
        def training_step(self, dataloader_iter):
            try:
                return self.loss(next(dataloader_iter)[0], "train")
            except ValueError:
                return None

    with nothing_left():
        trainer(callbacks=[PrefetchCallback()], max_epochs=1).fit(
            model := Model(), DataLoader(Numbers(10, bad=[2]), num_workers=workers)
        )
    assert flat(model.seen["train"]) == [0, 1, *range(3, 10)]


def test_samplers_are_the_users_and_have_their_length():
    sampler = RandomSampler(range(100), num_samples=20)
    assert Loader(range(100), 4, sampler=sampler).sampler is sampler
    assert Loader(range(100), batch_sampler=(batches := BatchSampler(sampler, 4, False))).batch_sampler is batches
    assert len(Loader(range(100), 4, sampler=range(20)).sampler) == 20
    loader = Loader(range(10), 4, True, seed=0)
    assert (len(loader.sampler), len(loader.batch_sampler), loader.batch_sampler.batch_size) == (10, 3, 4)
    assert list(loader.batch_sampler) == plain(list(loader))


@pytest.mark.parametrize("epochs", [(5, 5, 0, 0, 2), (3,)])
def test_set_epoch_by_hand(epochs):
    ours, theirs = (DistributedSampler(range(12), 1, 0) for _ in range(2))
    loader = Loader(range(12), 4, sampler=ours) if len(epochs) > 1 else None
    for epoch in epochs:
        ours.set_epoch(epoch), theirs.set_epoch(epoch)
        loader = loader or Loader(range(12), 4, sampler=ours)
        assert plain(list(loader)) == plain(list(DataLoader(range(12), 4, sampler=theirs)))
        assert ours.epoch == epoch


@pytest.mark.parametrize("own_generator", [False, True])
def test_loaders_without_a_seed_differ_and_repeat(own_generator):
    def orders():
        seed_everything(1)
        generator = torch.Generator().manual_seed(2) if own_generator else None
        return [str(list(Loader(range(20), 20, True, generator=generator))) for _ in range(3)]

    assert orders() == orders() and len(set(orders())) == 3


@pytest.mark.usefixtures("forked")
def test_dataloaders_attributes_are_there_and_take_effect():
    options = {"num_workers": 1, "timeout": 9, "prefetch_factor": 3, "worker_init_fn": int, "persistent_workers": False}
    ours, theirs = Loader(Numbers(4), 2, **options), DataLoader(Numbers(4), 2, **options)
    names = [name.lstrip("_").removeprefix("DataLoader__") for name in vars(theirs) if "Iterable" not in name]
    names = set(names) - {"dataset", "sampler", "batch_sampler", "dataset_kind", "initialized", "iterator"}
    assert {name: getattr(ours, name) for name in names} == {name: getattr(theirs, name) for name in names}
    assert len(iter(ours)) == 2 and ours.collate_fn is default_collate
    list(ours)
    ours.collate_fn, ours.worker_init_fn = len, lambda _: open("started", "w").close()
    assert list(ours) == [2, 2] and open("started").close() is None


def test_a_subclasss_own_iter_runs_under_the_callback():
    class Shifted(Loader):
        def __iter__(self):
            return (batch + 100 for batch in super().__iter__())

    trainer(callbacks=[PrefetchCallback()], max_epochs=1).fit(model := Recorder(), Shifted(Numbers(2)))
    assert flat(model.seen["train"]) == [100, 101]


def test_overfitting_with_a_torch_sampler():
    trainer(overfit_batches=1).fit(model := Recorder(), Loader(Numbers(9), 2, sampler=[4, 2, 1]))
    assert flat(model.seen["train"]) == [4, 2, 4, 2]


@each_kind
@pytest.mark.usefixtures("forked")
def test_the_initial_seed_collates(workers):
    assert len(list(Loader(Computed(lambda _: torch.initial_seed(), 40), 4, **workers))) == 10


@pytest.mark.parametrize("callbacks", [[], [PrefetchCallback()]])
def test_overfit_batches_gives_the_same_samples_in_each_epoch(callbacks):
    loader, model = Loader(Numbers(40), 2, shuffle=True), Recorder()
    trainer(overfit_batches=2, max_epochs=3, callbacks=callbacks).fit(model, loader)
    assert model.seen["train"] == model.seen["train"][:2] * 3
