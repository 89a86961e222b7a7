"""A user's own records, transform and sampler, built from public names alone."""

import threading

import numpy as np
import pytest
import torch

from lit_prefetch import Loader, PrefetchDataModule, sample_rng
from lit_prefetch.datasets import ImageFolder, ImageRecords, Records
from lit_prefetch.images import CenterCrop, ImageTransform, RandomResizedCrop, View
from lit_prefetch.samplers import Sampler
from tests.helpers import Recorder, encode, picture, plain, trainer


class Store(Records):
    thread_safe = True

    def __init__(self):
        self.files, self.threads = [encode(picture(seed=n)) for n in range(12)], set()

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        self.threads.add(threading.current_thread().name)
        return self.files[index], index


class TwoPatches(ImageTransform):
    thread_safe = True

    def views(self, size):
        corners = sample_rng().integers(0, np.subtract(size, 20), (2, 2)).tolist()
        return [View(top, left, 20, 20, (8, 8), (8, 8)) for top, left in corners]


class EvensFirst(Sampler):
    def indices(self, dataset, seed, epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(dataset))
        return order[np.argsort(order % 2, kind="stable")]


class Model(Recorder):
    def training_step(self, batch):
        (first, second), labels = batch
        return self.loss(torch.stack([labels, first.sum((1, 2, 3)), second.sum((1, 2, 3))], 1).float(), "train")


def fit(batch_size=4, checkpoint=None, **options):
    store, model, runner = Store(), Model(), trainer(**options)
    data = PrefetchDataModule(ImageRecords(store, TwoPatches()), batch_size=batch_size, sampler=EvensFirst(), seed=3)
    runner.fit(model, data, ckpt_path=checkpoint)
    return [row for batch in model.seen["train"] for row in batch], store.threads, runner


@pytest.mark.parametrize("batch_size", [4, 2])
def test_they_run_on_threads_and_resume_exactly(batch_size):
    rows, threads, _ = fit()
    assert threads and all(name.startswith("lit_prefetch worker") for name in threads)
    assert [row[0] % 2 for row in rows] == ([0] * 6 + [1] * 6) * 2
    assert all(row[1] != row[2] for row in rows)
    fit(max_steps=2)[2].save_checkpoint("stopped.ckpt")
    assert fit(batch_size, "stopped.ckpt")[0] == rows[8:]


def test_a_plain_list_of_bytes_or_paths_gives_the_folders_batches(folder):
    data = ImageFolder(folder, RandomResizedCrop(8))
    paths = [(data.sample_path(n), int(data.targets[n])) for n in range(len(data))]
    contents = [((folder / path).read_bytes(), label) for path, label in paths]
    for records in (paths, contents):
        loader = Loader(ImageRecords(records, data.transform), 4, True, seed=0)
        assert plain(list(loader)) == plain(list(Loader(data, 4, True, seed=0)))
        assert loader.worker_type == "thread"


def test_a_declaration_counts_only_for_the_class_that_defines_the_running_method(folder):
    class Renamed(CenterCrop):
        def __init__(self):
            super().__init__(8)

    class OwnCall(Renamed):
        def __call__(self, image):
            return image.size

    class OwnViews(Renamed):
        def views(self, size):
            return super().views(size) * 2

    class Declared(OwnViews):
        thread_safe = True

    datasets = [ImageFolder(folder, kind()) for kind in (Renamed, OwnCall, OwnViews, Declared)]
    assert [Loader(data).worker_type for data in datasets] == ["thread", "process", "process", "thread"]
    assert datasets[1][0][0] == (80, 50)
    assert len(datasets[2][0][0]) == 2


@pytest.mark.parametrize("records", ["folder", [b"bytes alone"], [(3, 0)]])
def test_what_is_no_record_is_named(records):
    with pytest.raises(TypeError, match="bytes or path"):
        ImageRecords(records)[0]
