"""`cache=` on the callback, the DataModule and `Prefetcher`: stock's batches, and one decode of each file."""

import pickle
import re
import time

import cv2
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch._report import cache_use
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop
from tests.helpers import Numbers, Recorder, picture, trainer
from tests.images.test_fuse import facts
from tests.lightning.test_fusing import KEPT, WORKERS, Model, Own, Streamed, classic, fit, fixed, folder_of, simclr
from tests.selection import extra

pytestmark = pytest.mark.usefixtures("forked")
ALL_HIT = "Cache hits: 50% of 24 lookups, and 100% of 12 lookups after the first epoch."


class OpenCv(Own):
    def __getitem__(self, index):
        return torch.from_numpy(cv2.imread(str(self.paths[index]))[:40, :40]).permute(2, 0, 1).float(), 0


SCRIPTS = {
    "fresh workers": (folder_of, WORKERS),
    "persistent workers": (folder_of, KEPT),
    "no workers": (lambda root: folder_of(root, fixed()), {}),
    "fresh workers of a fork server": (folder_of, {"num_workers": 1, "multiprocessing_context": "forkserver"}),
    "spawned workers": extra(folder_of, {"num_workers": 1, "multiprocessing_context": "spawn"}),
    "two views": (simclr, KEPT),
    "stream": (Streamed, {**WORKERS, "shuffle": False}),
    "OpenCV": (lambda root: OpenCv(root, None), WORKERS),
    "built-in dataset": (lambda root: ImageFolder(root, classic(v1)), WORKERS),
}


def hits_and_misses(owner):
    return tuple(owner._prefetch_cache.table.lookups())


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "options"), SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_gets_stocks_batches(folder, dataset, options):
    def loader():
        return DataLoader(dataset(folder), 4, **{"shuffle": True, **options})

    callback = PrefetchCallback(cache="auto")
    assert fit(loader(), [callback]) == fit(loader(), [])
    hits, misses = hits_and_misses(callback)
    assert hits >= 12
    # The first file with two views is looked up before the second view is known.
    assert misses == 12 or dataset is simclr


def test_the_cache_works_without_fusing(folder):
    callback = PrefetchCallback(cache="10MB", fuse=False)
    assert fit(DataLoader(folder_of(folder, fixed()), 4), [callback]) == fit(
        DataLoader(folder_of(folder, fixed()), 4), []
    )
    assert hits_and_misses(callback) == (12, 12)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [folder_of, lambda root: ImageFolder(root, RandomResizedCrop(8))])
def test_the_datamodule(folder, dataset, workers):
    modules = [
        PrefetchDataModule(dataset(folder), batch_size=4, num_workers=workers, seed=0, cache=cache)
        for cache in ("10MB", None)
    ]
    seen = []
    for module in modules:
        model = Model()
        model.loss = lambda batch, stage, model=model: Model.loss(model, [batch[0].float()], stage)
        torch.manual_seed(0)
        trainer().fit(model, module)
        seen.append(model.seen)
    assert seen[0] == seen[1]
    assert hits_and_misses(modules[0]) == (12, 12)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_prefetcher(folder, workers):
    loader = DataLoader(folder_of(folder, fixed()), 4, num_workers=workers)
    prefetcher = Prefetcher(loader, "cpu", cache="10MB")
    assert facts([list(prefetcher), list(prefetcher)]) == facts([list(loader)] * 2)
    assert hits_and_misses(prefetcher) == (12, 12)


def test_a_dataset_larger_than_the_budget_gains_in_proportion(tmp_path):
    (tmp_path / "photos/all").mkdir(parents=True)
    for number in range(20):
        picture(100, 100, number).save(tmp_path / f"photos/all/{number}.jpg")
    loader = DataLoader(folder_of(tmp_path / "photos"), 4, shuffle=True)
    prefetcher = Prefetcher(loader, "cpu", cache=8 * 30_500)
    for _ in range(4):
        list(prefetcher)
    assert hits_and_misses(prefetcher) == (3 * 8, 20 + 3 * 12)


def test_a_pickled_callback_starts_with_an_empty_cache(folder):
    callback = PrefetchCallback(cache="10MB")
    fit(DataLoader(folder_of(folder), 4), [callback])
    copy = pickle.loads(pickle.dumps(callback))._prefetch_cache
    assert (copy.used, copy.budget) == (0, 10_000_000)


@pytest.mark.parametrize("size", ["lots", -1, True, "8 gigs", 1e400])
@pytest.mark.parametrize("make", [PrefetchCallback, PrefetchDataModule, lambda **cache: Prefetcher([], "cpu", **cache)])
def test_a_wrong_size(make, size):
    with pytest.raises(ValueError, match="cache must be 'auto', a number of bytes or a size such as '8GB'"):
        make(cache=size)


def test_the_report_gives_each_runs_hits_and_the_memory(folder, capsys):
    callback = PrefetchCallback(cache="10MB")
    fit(DataLoader(folder_of(folder), 4, **WORKERS), [callback])
    assert f"{ALL_HIT} Memory used: 195kB of 10.0MB." in capsys.readouterr().out
    fit(DataLoader(folder_of(folder), 4), [callback], max_epochs=1)
    assert "Cache hits: 100% of 12 lookups. Memory" in capsys.readouterr().out


def test_the_report_covers_a_datasets_own_cache(folder, capsys):
    fit(DataLoader(ImageFolder(folder, classic(v1), "10MB"), 4, **WORKERS), [PrefetchCallback()])
    assert ALL_HIT in capsys.readouterr().out


def test_the_report_says_when_the_cache_was_of_no_use(capsys):
    trainer(callbacks=[PrefetchCallback(cache="1MB")]).fit(Recorder(), DataLoader(Numbers(2)))
    assert "The cache was not used" in capsys.readouterr().out


@pytest.fixture
def large(tmp_path):
    """Eight photos of 4.5 MB each, once decoded."""
    (tmp_path / "large/all").mkdir(parents=True)
    for number in range(8):
        picture(1000, 1500, number).save(tmp_path / f"large/all/{number}.jpg")
    return tmp_path / "large"


def suggested(capsys, loader, **options):
    trainer(**{"callbacks": [PrefetchCallback()], **options}).fit(Model(), loader)
    return re.findall(r"pass cache='(.*)'", capsys.readouterr().out)


def slowly(image):
    time.sleep(0.3)
    return image


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "size"),
    [
        (folder_of, "40MB"),
        (lambda root: ImageFolder(root, classic(v1)), "40MB"),
        (lambda root: folder_of(root, fixed()), "1MB"),
    ],
)
def test_the_report_suggests_a_size_that_holds_the_images(large, capsys, dataset, size):
    assert suggested(capsys, DataLoader(dataset(large), 2, **KEPT)) == [size]


@pytest.mark.slow
def test_no_cache_is_suggested_where_it_would_not_help(large, capsys, monkeypatch):
    slow_transform = datasets.ImageFolder(large, v1.Compose([classic(v1), slowly]))
    assert not suggested(capsys, DataLoader(slow_transform, 2, **KEPT), max_epochs=1)
    slow_step = LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.5))
    assert not suggested(
        capsys, DataLoader(folder_of(large), 1), callbacks=[PrefetchCallback(), slow_step], max_epochs=1
    )
    monkeypatch.setattr(cache_use, "available_memory", lambda: 30_000_000)
    assert not suggested(capsys, DataLoader(folder_of(large), 2, **KEPT))
