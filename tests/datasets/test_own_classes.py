"""A user's class that only looks up rows is read in whole batches. Any other is called for each sample."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lit_prefetch import Loader
from lit_prefetch.datasets._gather.tracing import trace

calls = []


class Table(Dataset):
    def __init__(self):
        self.x = torch.arange(36.0).view(12, 3)
        self.y = np.arange(12, dtype=np.int16)
        self.transform = None

    def __len__(self):
        return 12


def table_with(method):
    return type("Own", (Table,), {"__getitem__": method})()


def optional_transform(self, index):
    x = self.x[index]
    if self.transform:
        x = self.transform(x)
    return x, self.y[index]


def in_place(self, index):
    x = self.x[index]
    x /= 2
    return x


def hides_an_error(self, index):
    try:
        return torch.rand(1)
    except Exception:
        return self.x[index]


def counts(self, index):
    self.calls = index
    return self.x[index]


LOOKUPS = {
    "tuple": lambda self, i: (self.x[i], self.y[i]),
    "dict": lambda self, i: {"y": self.y[i], "x": self.x[i]},
    "alone": lambda self, i: self.y[i],
    "optional transform": optional_transform,
}
COMPUTED = {
    "converted": lambda self, i: (torch.tensor(self.y[i], dtype=torch.float32), int(self.y[i])),
    "scaled": lambda self, i: self.x[i].double() / 255,
    "another row": lambda self, i: (self.x[i], self.x[(i + 1) % 12]),
    "a constant": lambda self, i: (self.x[i], 7),
    "the whole array": lambda self, i: (self.x[i], self.y),
}
OTHERS = {
    "torch draws": lambda self, i: self.x[i] + torch.rand(1),
    "a method draws": lambda self, i: self.x[i].clone().normal_(),
    "numpy draws": lambda self, i: self.y[i] + np.random.rand(),
    "a global": lambda self, i: calls.append(i) or self.x[i],
    "a branch": lambda self, i: self.x[i] if i % 2 else self.x[0],
    "a comparison": lambda self, i: self.x[0] if i == 3 else self.x[i],
    "in place": in_place,
    "try": hides_an_error,
    "an attribute is set": counts,
}


def described(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.stride(), batch.tolist()
    return [(key, described(value)) for key, value in (batch.items() if type(batch) is dict else enumerate(batch))]


@pytest.mark.parametrize("name", [*LOOKUPS, *COMPUTED])
@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, [5, -1, 2, 7]), lambda data: data + data]
)
def test_the_batches_are_a_dataloaders(name, wrap):
    data = table_with({**LOOKUPS, **COMPUTED}[name])
    assert (trace(data).arrays is not None) == (name in LOOKUPS)
    assert list(map(described, Loader(wrap(data), 5))) == list(map(described, DataLoader(wrap(data), 5)))


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_method_is_not_traced_and_the_attempt_has_no_effect(name):
    data = table_with(OTHERS[name])
    state = torch.get_rng_state()
    assert trace(data) is None
    assert calls == []
    assert torch.equal(data.x, Table().x)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_transform_that_is_set_in_mid_pass_runs_with_its_samples_draws():
    def second_batch(is_set_late):
        data = table_with(optional_transform)
        data.transform = None if is_set_late else torch.rand_like
        batches = iter(Loader(ConcatDataset([data]), 4, seed=0))
        next(batches)
        data.transform = torch.rand_like
        return next(batches)[0].tolist()

    assert second_batch(is_set_late=True) == second_batch(is_set_late=False)


def test_auto_starts_no_worker_for_lookups_alone():
    def workers(method):
        return Loader(table_with(method), 4, num_workers="auto").num_workers

    assert workers(LOOKUPS["tuple"]) == 0
    assert workers(COMPUTED["scaled"]) > 0
