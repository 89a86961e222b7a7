import collections
import multiprocessing
import os
import pickle
import random
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate, get_worker_info
from torchvision.transforms import v2

from lit_prefetch import DataError, Loader
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from tests.helpers import Numbers, Stream, flat, ids, nothing_left, plain

WORKERS = [{}, {"num_workers": 3, "worker_type": "thread"}, {"num_workers": 2, "worker_type": "process"}]
each_kind = pytest.mark.parametrize("workers", WORKERS, ids=["inline", "thread", "process"])
Pair = collections.namedtuple("Pair", "x y")


class Computed:
    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def epochs(loader, count=2):
    with loader:
        return [plain(list(loader)) for _ in range(count)]


@each_kind
def test_order_length_and_the_short_last_batch(workers):
    with nothing_left(), Loader(Numbers(10), 4, **workers) as loader:
        assert (len(loader), [ids(batch) for batch in loader]) == (3, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]])
        assert (loader.batch_indices, loader.batch_padding) == ([8, 9], 0)
    assert flat(Loader(Numbers(10), 4, drop_last=True, **workers)) == list(range(8))
    assert list(Loader([], 4, shuffle=True, **workers)) == []


@pytest.mark.usefixtures("forked")
def test_workers_never_change_a_batch_or_touch_torchs_generator():
    augment = v2.Compose([v2.RandomResizedCrop(4), v2.ColorJitter(0.5, 0.5), v2.RandomErasing(), v2.GaussianNoise()])

    def sample(index):
        time.sleep(index % 3 / 1000)
        return Numbers(20, noisy=True)[index], augment(torch.linspace(0, 1, 192).view(3, 8, 8))

    state = torch.get_rng_state()
    settings = [*WORKERS, {"num_workers": 4, "worker_type": "thread"}, {"num_workers": 1}]
    runs = [epochs(Loader(Computed(sample, 20), 6, True, seed=3, **workers)) for workers in settings]
    assert all(run == runs[0] for run in runs) and torch.equal(torch.get_rng_state(), state)
    draws = [row[column] for epoch in runs[0] for batch in epoch for row in batch[0] for column in (1, 2)]
    assert len(set(draws)) == 80


@pytest.mark.usefixtures("forked")
def test_processes_seed_numpy_and_random_for_each_sample():
    data = Computed(lambda _: (np.random.rand(), random.random()))
    one, three = (epochs(Loader(data, 2, num_workers=count, seed=0)) for count in (1, 3))
    assert one == three and len(np.unique(one)) == 32


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.usefixtures("forked")
def test_workers_run_at_the_same_time_and_persist(kind):
    barrier = multiprocessing.Barrier(2, timeout=20)
    data = Computed(lambda _: (barrier.wait(), f"{os.getpid()} {threading.get_ident()}")[1], 4)
    first, second = epochs(Loader(data, num_workers=2, worker_type=kind, persistent_workers=True))
    assert len({name for batch in first + second for name in batch}) == 2


def test_each_pass_takes_the_next_epoch_unless_one_was_chosen():
    def loader():
        return Loader(Numbers(12), 4, shuffle=True, seed=1)

    counted, chosen = epochs(loader(), 4), loader()
    iter(chosen)
    assert plain(list(chosen)) == counted[0] != counted[1]
    chosen.set_epoch(2)
    assert epochs(chosen) == counted[2:]


@each_kind
def test_two_iterators_are_independent(workers):
    with nothing_left(), Loader(Numbers(8), 2, **workers) as loader:
        assert [(ids(a), ids(b)) for a, b in zip(loader, loader, strict=True)] == [
            ([n, n + 1],) * 2 for n in (0, 2, 4, 6)
        ]
        next(iter(loader))
        assert flat(loader) == list(range(8))


@each_kind
@pytest.mark.usefixtures("forked")
def test_a_datasets_own_hooks(workers):
    class Hooked(Numbers):
        epoch = started = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def worker_init_fn(self, number):
            (get_worker_info().dataset if get_worker_info() else self).started = True

        def __getitems__(self, indices):
            return [(self.epoch, self.started, len(indices))]

        def collate_fn(self, samples):
            return samples[0]

    started = True if workers else None
    assert epochs(Loader(Hooked(3), 2, **workers)) == [[[epoch, started, 2], [epoch, started, 1]] for epoch in (0, 1)]


def test_kept_process_workers_follow_a_changed_attribute():
    with nothing_left(), Loader(Numbers(2), 2, num_workers=1, persistent_workers=True) as loader:
        assert flat(loader) == [0, 1]
        loader.dataset.first = 5
        assert flat(loader) == [5, 6]


def test_auto_takes_threads_for_built_in_code_only(folder):
    built_in = ImageFolder(folder, CenterCrop(8))
    wrapped = ConcatDataset([Subset(built_in, [0]), built_in])
    kinds = [Loader(data).worker_type for data in (built_in, wrapped, ImageFolder(folder, np.array), Numbers(1))]
    assert kinds == ["thread", "thread", "process", "process"]


def test_threads_use_one_torch_thread_and_leave_the_default():
    torch.set_num_threads(2)
    data, later = Computed(lambda _: torch.get_num_threads(), 2), []
    assert plain(list(Loader(data, 2, num_workers=2, worker_type="thread"))) == [[1, 1]]
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [2] and torch.get_num_threads() == 2


@each_kind
def test_a_bad_sample_comes_after_earlier_batches_with_index_and_traceback(workers):
    with Loader(Numbers(9, bad=[5]), 2, **workers) as loader:
        batches = iter(loader)
        assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
        with pytest.raises(ValueError, match=r"broken on purpose \(sample 5.*max_bad_samples") as caught:
            next(batches)
    assert "in __getitem__" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("error", [KeyError("k"), FileNotFoundError(2, "gone"), StopIteration(), OSError(1, 2, 3)])
def test_any_error_names_its_sample(error):
    def sample(index):
        raise error

    # The error outlives this test, and its traceback holds the loader.
    with Loader(Computed(sample)) as loader, pytest.raises((type(error), DataError), match="sample 0") as caught:
        list(loader)
    assert not isinstance(caught.value, StopIteration)


def test_bad_samples_are_replaced_alike_logged_once_and_counted(caplog):
    loaders = [Loader(Numbers(12, True, [3, 7]), 4, True, seed=0, max_bad_samples=2, **w) for w in WORKERS]
    runs = [epochs(loader) for loader in loaders]
    assert runs[0] == runs[1] == runs[2]
    assert len(flat(runs[0][0])) == 12 and set(flat(runs[0][0])) == set(range(12)) - {3, 7}
    assert loaders[0].replaced_samples >= 4 and caplog.text.count("sample 7") == 3
    with pytest.raises(DataError, match="max_bad_samples=1"):
        list(Loader(Numbers(12, bad=[3, 7]), 4, max_bad_samples=1))


@pytest.mark.usefixtures("forked")
def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="pickle"):
        list(Loader([1], collate_fn=lambda _: threading.Lock(), num_workers=1))


def test_a_thread_timeout():
    release = threading.Event()
    with Loader(Computed(lambda _: release.wait()), num_workers=1, worker_type="thread", timeout=0.05) as loader:
        with pytest.raises(TimeoutError, match="Loader"):
            next(iter(loader))
        release.set()


@pytest.mark.parametrize(
    "sample",
    [1, 2.5, "text", b"raw", np.float32(1), np.ones((2, 2)), Pair(1, [torch.ones(2), 3]), {"a": (1, {"b": "c"})}],
)
def test_collation_is_torchs(sample):
    (ours,), theirs = Loader([sample] * 2, 2), default_collate([sample] * 2)
    assert type(ours) is type(theirs) and repr(ours) == repr(theirs)
    assert repr(list(Loader([sample], None))) == repr(list(DataLoader([sample], None)))


def test_unequal_shapes_name_the_field_and_the_samples():
    data = [{"ok": 1, "pair": Pair(0, torch.ones(size))} for size in (2, 2, 2, 3)]
    with pytest.raises(RuntimeError, match=r"\['pair'\]\.y has shape \(2,\) in sample 2 but shape \(3,\) in sample 3"):
        list(Loader(data, 2))


def test_tensors_on_a_device_are_stacked_on_the_chosen_one():
    (batch,) = Loader([torch.ones(2), torch.ones(2, device="meta")], 2, device="meta")
    assert batch.is_meta and batch.shape == (2, 2)


def test_a_tensor_dataset_is_gathered_like_any_other():
    data = TensorDataset(torch.rand(9, 2), torch.arange(9))
    assert epochs(Loader(data, 4, True, seed=0, num_workers="auto")) == epochs(Loader(list(data), 4, True, seed=0))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    loader = Loader(Numbers(6, True), 2, True, num_workers=1, multiprocessing_context=method, seed=0)
    assert epochs(loader) == epochs(Loader(Numbers(6, True), 2, True, seed=0))


@each_kind
def test_a_used_loader_pickles_and_a_dropped_one_leaves_nothing(workers):
    with nothing_left():
        loader = Loader(Numbers(6), 2, True, **workers)
        list(loader)
        clone = pickle.loads(pickle.dumps(loader))
        assert flat(clone) == flat(loader)
        del loader, clone


class ShardedByWorker(Stream):
    def __len__(self):
        return self.size

    def __iter__(self):
        info = get_worker_info()
        return iter(list(super().__iter__())[info.id :: info.num_workers])


@each_kind
def test_an_unsharded_stream_is_served_once_and_in_order(workers):
    first, second = epochs(Loader(Stream(11), 4, **workers))
    assert first == second and [ids(batch) for batch in first] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_a_stream_that_shards_by_worker_has_a_true_length():
    with Loader(ShardedByWorker(21), 4, num_workers=3) as loader:
        batches = list(loader)
    assert sorted(flat(batches)) == list(range(21)) and len(batches) == len(loader) == 6


def test_a_stream_on_ranks_must_say_who_shards():
    with pytest.raises(ValueError, match="shard_stream"):
        list(Loader(Stream(4), rank=0, world_size=2))
    assert [flat(Loader(Stream(6), 2, rank=r, world_size=2, shard_stream=True)) for r in (0, 1)] == [
        [0, 1, 4, 5],
        [2, 3],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"num_workers": "many"}, "num_workers"),
        ({"worker_type": "fiber"}, "worker_type"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0}, "both"),
        ({"shuffle": True, "sampler": [0]}, "only one"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Loader(Numbers(2), **options)
