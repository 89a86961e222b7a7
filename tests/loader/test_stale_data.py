import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import Subset, TensorDataset

from lit_prefetch import Loader, PrefetchDataModule, samplers
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from lit_prefetch.samplers import identity
from tests.helpers import Numbers, Recorder, flat, producers_are_idle, trainer, until

SETTING = [0]


class Hidden:
    def __init__(self):
        self.labels, self._offset = np.zeros(4, np.float32), 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([self.labels[index] + self._offset + SETTING[0], 0, 0])


def hugging_face():
    data = pytest.importorskip("datasets").Dataset.from_dict({"n": range(4)})
    data.set_transform(lambda rows: {"x": torch.zeros(len(rows["n"]), 3)})
    return data, lambda: data.set_transform(lambda rows: {"x": torch.ones(len(rows["n"]), 3)})


def shared_array():
    array = np.zeros((4, 3), np.float32)
    return TensorDataset(torch.from_numpy(array)), lambda: array.fill(1)


CHANGES = {
    "in place": lambda: (data := Hidden(), lambda: data.labels.fill(1)),
    "private": lambda: (data := Hidden(), lambda: setattr(data, "_offset", 1)),
    "module": lambda: (Hidden(), lambda: SETTING.__setitem__(0, 1)),
    "set_transform": hugging_face,
    "shared array": shared_array,
}


def between_epochs(change):
    return LambdaCallback(on_train_epoch_end=lambda *_: (until(producers_are_idle), change()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.usefixtures("forked")
def test_a_change_between_epochs_shows(name, workers):
    SETTING[0] = 0
    (data, change), model = CHANGES[name](), Recorder()
    trainer(callbacks=[between_epochs(change)]).fit(model, PrefetchDataModule(data, num_workers=workers))
    assert [
        np.sum(list(batch.values()) if isinstance(batch, dict) else batch) > 0 for batch in model.seen["train"]
    ] == [False, True]


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_arrays_of_built_in_datasets_that_are_filled_in_place(folder, kind):
    class Labels(Recorder):
        def training_step(self, batch):
            return self.loss(batch[1][:, None].expand(-1, 3).float(), "train")

    images, model = ImageFolder(folder, CenterCrop(8)), Labels()
    data, steps = (
        Subset(images, [0, 1]),
        iter([lambda: data.indices.__setitem__(1, 11), lambda: images.targets.fill(7), int]),
    )
    module = PrefetchDataModule(data, num_workers=1, worker_type=kind)
    trainer(callbacks=[between_epochs(lambda: next(steps)())], max_epochs=3).fit(model, module)
    assert [sorted(flat([batch])) for batch in model.seen["train"]] == [[0, 0], [0, 1], [7, 7]]


def test_weights_and_targets_that_are_replaced():
    loader = Loader(Numbers(4), 4, sampler=(sampler := samplers.Weighted([1, 0, 0, 0])), seed=0)
    assert flat(loader) == [0] * 4 and len(loader) == 1
    sampler.weights = [0, 0, 1, 0]
    assert flat(loader) == [2] * 4 and len(loader) == 1
    sampler.weights[1:3] = [1, 0]
    assert flat(loader) == [1] * 4
    data = Hidden()
    data.targets, balanced = (
        np.array([0, 0, 0, 1]),
        Loader(data, 999, sampler=samplers.Weighted(num_samples=999), seed=0),
    )
    for rare in (3, 0):
        data.targets = np.arange(4) == rare
        assert len(balanced) == len(list(balanced)) and balanced.batch_indices.count(rare) > 400


class Counting:
    draws = 0

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        self.draws += 1
        return iter(range(self.size))


def test_len_in_the_loop_does_not_put_a_change_off():
    loader = Loader(Numbers(9), 2, sampler=(sampler := Counting(4)))
    assert [len(loader) for _ in loader] == [2, 2] and len(loader) == 2
    sampler.size = 6
    assert flat(loader) == list(range(6)) and sampler.draws == 2


@pytest.mark.parametrize("kind", ["ours", "torch's"])
def test_an_epochs_order_is_built_once(monkeypatch, kind):
    builds, real = [], samplers.Identity._plan_order
    monkeypatch.setattr(samplers.Identity, "_plan_order", lambda *args: builds.append(1) or real(*args))
    sampler = samplers.Identity(2) if kind == "ours" else Counting(20)
    ask = LambdaCallback(on_train_batch_end=lambda t, *_: len(t.train_dataloader))
    options = {"callbacks": [ask, ModelCheckpoint(".", every_n_train_steps=1)], "enable_checkpointing": True}
    trainer(**options).fit(Recorder(), PrefetchDataModule(Numbers(20), batch_size=4, sampler=sampler, num_workers=0))
    assert (len(builds) if kind == "ours" else sampler.draws) == 2


def test_a_step_of_identity_hashes_as_few_keys_among_many_identities(monkeypatch):
    def keys_a_step(identities):
        labels = np.repeat(np.arange(identities), np.where(np.arange(identities) % 50, 2, 300))
        hashed, real = [], identity.keys_at
        monkeypatch.setattr(identity, "keys_at", lambda key, at: hashed.append(len(at)) or real(key, at))
        loader = Loader(range(len(labels)), 8, sampler=samplers.Identity(2, labels=labels), seed=0)
        steps = sum(1 for _ in loader.batch_sampler)
        monkeypatch.undo()
        return sum(hashed) / steps

    assert keys_a_step(20_000) < 1.2 * keys_a_step(2_000)
