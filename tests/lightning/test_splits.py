import tarfile
import warnings
from collections import UserDict

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from torch.utils.data import BatchSampler, DataLoader, StackDataset, Subset

from lit_prefetch import Loader, PrefetchCallback, PrefetchDataModule
from tests.helpers import Numbers, Recorder, flat, plain, trainer


class Keeps(Recorder):
    def training_step(self, batch):
        self.seen["train"].append(plain(batch))

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


def served(train, **options):
    trainer(max_epochs=1).fit(model := Keeps(), data := PrefetchDataModule(train, **{"num_workers": 0, **options}))
    return model.seen["train"], data.stats["train"].samples


@pytest.mark.parametrize("kind", ["dict", "BatchEncoding", "h5py", "lists"])
def test_columns_are_never_shuffled_apart(kind):
    columns = {"x": torch.arange(6), "y": torch.arange(6)}
    if kind == "h5py":
        table = pytest.importorskip("h5py").File("table.h5", "w")
        table.update({name: values.numpy() for name, values in columns.items()})
    else:
        table = {"dict": columns, "BatchEncoding": UserDict(columns), "lists": plain(columns)}[kind]
    with pytest.raises(ValueError, match=r"columns of one table or separate sources.*StackDataset.*Loader"):
        served(table)
    (batch,), _ = served(StackDataset(**table))
    assert batch["x"] == batch["y"] != list(range(6))


class Graph:
    """As PyG's `Data`, which has an index, a length and an iterator, and can be called."""

    def __init__(self, graphs=1):
        self.num_graphs, self.x = graphs, torch.zeros(5 * graphs, 2)

    def keys(self):
        return ["x"]

    __call__ = __iter__ = lambda self: iter([("x", self.x)])
    __getitem__, __len__ = lambda self, key: getattr(self, key), lambda self: 1


def test_graphs_and_table_rows_are_samples():
    assert served([Graph() for _ in range(6)], batch_size=4, collate_fn=len) == ([4, 2], 6)
    rows = [row for _, row in pytest.importorskip("pandas").DataFrame({"a": range(6), "b": 0}).iterrows()]
    assert served(rows, batch_size=4, collate_fn=len) == ([4, 2], 6)


@pytest.mark.parametrize("collate", [lambda b: Graph(len(b)), lambda b: tuple(zip(*b, strict=True))])
def test_the_statistics_count_graphs_and_unstacked_images(collate):
    loader = DataLoader([(torch.zeros(3, 9, 9), {"boxes": torch.zeros(7, 4)})] * 6, 4, collate_fn=collate)
    trainer(callbacks=[callback := PrefetchCallback()], max_epochs=1).fit(Keeps(), loader)
    assert callback.stats["train"].samples == 6


def test_a_list_of_objects_that_could_be_either_says_what_was_assumed():
    class Duck:
        __len__, __getitem__ = lambda self: 2, lambda self, index: index

    with pytest.warns(UserWarning, match="each is taken for a source.*Subset"):
        assert len(served([Duck(), Duck()])[0][0]) == 2


def write_shard(name="shard.tar", count=6):
    import webdataset

    with webdataset.TarWriter(name) as shard:
        for number in range(count):
            shard.write({"__key__": f"{number}", "cls": number})
    assert tarfile.is_tarfile(name)
    return webdataset.WebDataset(name, shardshuffle=False).decode().to_tuple("cls")


def test_a_webloader_is_ready_as_it_is():
    webdataset = pytest.importorskip("webdataset")
    assert served(webdataset.WebLoader(write_shard(), batch_size=4), num_workers=2)[0] == [[[0, 1, 2, 3]], [[4, 5]]]


def test_ready_made_batches_pass_through():
    assert sorted(served([torch.ones(2), torch.ones(3)], batch_size=None)[0]) == [[1, 1], [1, 1, 1]]


class Tuples:
    def __len__(self):
        return 3

    def __iter__(self):
        return (tuple(range(4 * n, 4 * n + 4)) for n in range(3))


def test_batches_as_tuples_and_index_tensors():
    class Declared(Tuples, BatchSampler):
        pass

    expected = plain(list(DataLoader(range(12), batch_sampler=Tuples())))
    assert served(range(12), batch_sampler=Tuples())[0] == expected
    assert served(range(12), sampler=Declared([], 4, False))[0] == expected
    with pytest.warns(UserWarning, match="batch_sampler="):
        len(Loader(range(12), sampler=Tuples()))
    for data in (torch.arange(12), Subset(torch.arange(12), torch.arange(12))):
        assert plain(list(Loader(data, None, sampler=list(torch.arange(12).view(3, 4))))) == expected


def test_a_list_through_hydra():
    numbers = {"_target_": "tests.helpers.Numbers", "size": 2}
    data = instantiate({"_target_": "lit_prefetch.PrefetchDataModule", "val": [numbers, numbers], "num_workers": 0})
    trainer().validate(model := Recorder(), data, verbose=False)
    assert flat(model.seen["val"]) == [0, 1, 0, 1]


class NoLength:
    def __getitem__(self, key):
        return torch.zeros(3)


@pytest.mark.parametrize(
    ("train", "sampler"),
    [
        (Subset(Numbers(4), np.arange(4).argsort()[::-1]), None),
        (Subset(NoLength(), list("abcd")), None),
        (NoLength(), range(4)),
    ],
)
def test_any_dataset_trains_checkpoints_and_resumes(train, sampler):
    def data():
        return PrefetchDataModule(train, batch_size=2, sampler=sampler, num_workers=0)

    (runner := trainer(max_steps=1)).fit(Recorder(), data())
    runner.save_checkpoint("one.ckpt")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Since the checkpoint")
        trainer().fit(model := Recorder(), data(), ckpt_path="one.ckpt")
    assert len(model.seen["train"]) == 3
