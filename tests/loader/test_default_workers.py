"""Workers that the user did not ask for."""

import functools
import gc
import os
import resource
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lit_prefetch import Loader, PrefetchDataModule
from tests.helpers import Recorder, trainer
from tests.loader.test_loader import Computed

pytestmark = pytest.mark.usefixtures("forked")


@contextmanager
def room_for_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_labels_that_are_kept_hold_no_file():
    with room_for_files(64):
        loader = Loader(
            Computed(lambda n: {"x": torch.zeros(2), "y": n}, 400), num_workers="auto", worker_type="process"
        )
        labels = [batch["y"] for batch in loader]
    assert torch.cat(labels).tolist() == list(range(400))


def test_small_tensors_arrive_as_they_were():
    def make(index):
        whole = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
        return whole, whole.T[1:], torch.tensor(True), torch.empty(0, 2), torch.tensor([1j])

    whole, view, *others = next(iter(Loader(Computed(make), None, num_workers=1)))
    for got, expected in zip([whole, view, *others], make(0), strict=True):
        torch.testing.assert_close(got, expected, check_stride=True)
    assert view.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def test_large_tensors_that_are_kept_give_an_error_that_names_the_option():
    with pytest.raises((RuntimeError, OSError), match="num_workers=0"), room_for_files(64):
        list(Loader(Computed(lambda n: torch.zeros(10_000), 1000), num_workers="auto", worker_type="process"))


def needs_the_main_process(index):
    assert get_worker_info() is None, "Cannot re-initialize CUDA in forked subprocess"


@pytest.mark.parametrize("make", [needs_the_main_process, lambda _: threading.Lock(), lambda _: os._exit(3)])
def test_any_error_names_the_option_only_if_the_user_did_not_set_it(make):
    with pytest.raises(Exception, match="num_workers is 'auto'; num_workers=0 loads it in this process"):
        list(Loader(Computed(make), None, num_workers="auto"))
    with pytest.raises(Exception, match=r"CUDA|pickle|exited") as raised:
        list(Loader(Computed(make), None, num_workers=1))
    assert "num_workers=0" not in str(raised.value)


class EditsItsRows:
    def __init__(self, every):
        self.data, self.every = torch.full((2000, 3), 255.0), every

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        row = self.data[index].numpy()
        if index % self.every == self.every - 1:
            row /= 255
        return row


class EditsACachedRow(EditsItsRows):
    def __init__(self):
        super().__init__(1)
        self.row = functools.lru_cache(None)(lambda index: np.full(3, 255, np.float32))

    def __getitem__(self, index):
        row = self.row(index)
        row /= 255
        return row


def epochs_of(dataset, **options):
    model = Recorder()
    trainer(max_epochs=3).fit(model, PrefetchDataModule(dataset, batch_size=options.pop("batch_size", 200), **options))
    return np.concatenate(model.seen["train"]).reshape(3, -1, 3)


@pytest.mark.parametrize("make", [lambda: EditsItsRows(1), lambda: EditsItsRows(1000), EditsACachedRow])
def test_a_dataset_that_edits_its_rows_gives_the_same_in_each_epoch(make):
    assert epochs_of(make()).min(axis=(1, 2)).tolist() == [1, 1, 1]


class OwnStream(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (self.rng.random(3, np.float32) for _ in range(16))


class ShufflesThenShards(OwnStream):
    def __iter__(self):
        worker = get_worker_info()
        return (np.full(3, n, np.float32) for n in self.rng.permutation(16)[worker.id :: worker.num_workers])


def test_a_stream_with_a_generator_of_its_own_gives_new_samples_in_each_epoch():
    epochs = epochs_of(OwnStream(), batch_size=4)
    assert len(np.unique(epochs.reshape(48, 3), axis=0)) == 48
    assert np.array_equal(epochs[0], list(OwnStream()))


def test_such_a_stream_resumes_in_a_later_epoch():
    def fit(checkpoint=None, **options):
        data = PrefetchDataModule(OwnStream(), batch_size=4, seed=0)
        (run := trainer(max_epochs=3, **options)).fit(model := Recorder(), data, ckpt_path=checkpoint)
        run.save_checkpoint("last.ckpt")
        return model.seen["train"]

    unbroken = fit()
    assert fit(max_steps=6) + fit("last.ckpt") == unbroken


def test_workers_that_shuffle_before_they_shard_still_agree():
    orders = epochs_of(ShufflesThenShards(), batch_size=4)[:, :, 0].tolist()
    assert [sorted(order) for order in orders] == [list(range(16))] * 3
    assert len(set(map(tuple, orders))) == 3


META = torch.zeros(100, 3, device="meta")


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Computed(lambda index: META[index]), {}),
        (list(META), {}),
        ([(row, 0) for row in META], {"collate_fn": lambda samples: torch.stack([row for row, _ in samples])}),
    ],
)
def test_a_dataset_on_a_device_gets_no_process(dataset, options):
    loader = Loader(dataset, 2, num_workers="auto", **options)
    assert loader.num_workers == 0
    assert next(iter(loader)).is_meta


@pytest.mark.parametrize(("dataset", "workers"), [(torch.ones(8), 0), ([1, 2], 0), (Computed(lambda index: index), 2)])
def test_only_data_that_runs_no_users_code_is_loaded_without_workers(dataset, workers):
    with Loader(dataset, 2, num_workers="auto") as loader:
        assert len(list(loader)) == len(loader)
        assert loader.num_workers == workers


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        states = [gc.isenabled() for _ in Loader(Computed(lambda index: index, 1024), 256)]
    finally:
        gc.enable()
    assert states == [is_enabled] * 4
