"""A user's class that only looks up rows and computes with them is read in whole batches. No other is."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from lit_prefetch import Loader
from lit_prefetch.datasets._gather.tracing import trace

calls = []
SCALE = 4


class Table(Dataset):
    def __init__(self):
        self.x = torch.arange(36.0).view(12, 3)
        self.y = np.arange(12, dtype=np.int16)
        self.transform = None

    def __len__(self):
        return 12

    def centred(self, row, mean=3):
        return row - mean

    @staticmethod
    def doubled(row):
        return 2 * row

    def noisy(self, row):
        return row + torch.rand(1)

    @property
    def drawn(self):
        return torch.rand(1)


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


def scaled(row):
    return row / SCALE


def shifting(offset):
    return lambda row: row + offset


def counting():
    count = 0

    def method(self, index):
        nonlocal count
        count += 1
        return self.x[index] + count

    return method


def marks_a_function(self, index):
    scaled.was_called = True
    return self.x[index]


def recurses(self, index):
    return recurses(self, index)


shifted = shifting(0.5)
GATHERED = {
    "tuple": lambda self, i: (self.x[i], self.y[i]),
    "dict": lambda self, i: {"y": self.y[i], "x": self.x[i]},
    "alone": lambda self, i: self.y[i],
    "optional transform": optional_transform,
    "converted": lambda self, i: (torch.tensor(self.y[i], dtype=torch.float32), int(self.y[i])),
    "arithmetic": lambda self, i: (1 - self.x[i] * self.x[i] / 7, self.y[i] * self.y[i]),
    "methods": lambda self, i: self.doubled(self.centred(self.x[i])),
    "functions": lambda self, i: shifted(scaled(row=self.x[i])),
}
ONE_BY_ONE = {
    "converted twice": lambda self, i: self.x[i].long().float(),
    "scaled": lambda self, i: self.x[i].double() / 255,
    "another row": lambda self, i: (self.x[i], self.x[(i + 1) % 12]),
    "a constant": lambda self, i: (self.x[i], 7),
    "a tensor and an array": lambda self, i: torch.tensor(self.y[i]) * self.y[i],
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
    "a method of its own draws": lambda self, i: self.noisy(self.x[i]),
    "a property draws": lambda self, i: self.x[i] + self.drawn,
    "an enclosed variable is set": counting(),
    "a function's attribute is set": marks_a_function,
    "no end": recurses,
}


def described(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.stride(), batch.tolist()
    return [(key, described(value)) for key, value in (batch.items() if type(batch) is dict else enumerate(batch))]


@pytest.mark.parametrize("name", [*GATHERED, *ONE_BY_ONE])
@pytest.mark.parametrize(
    "wrap", [lambda data: data, lambda data: Subset(data, [5, -1, 2, 7]), lambda data: data + data]
)
def test_the_batches_are_a_dataloaders(name, wrap):
    data = table_with({**GATHERED, **ONE_BY_ONE}[name])
    assert (trace(data).columns is not None) == (name in GATHERED)
    assert list(map(described, Loader(wrap(data), 5))) == list(map(described, DataLoader(wrap(data), 5)))


CONVERSIONS = [
    "torch.from_numpy(row)",
    "torch.from_numpy(row).float()",
    "torch.from_numpy(row).long()",
    "torch.tensor(row)",
    "torch.tensor(row).float()",
    "torch.tensor(row, torch.long)",
    "torch.tensor(row, dtype=torch.float)",
    "torch.tensor(row, dtype=torch.float16)",
    "torch.tensor(row, dtype=np.float32)",
    "torch.tensor(row, requires_grad=True)",
    "torch.as_tensor(row)",
    "torch.as_tensor(row, dtype=torch.int64)",
    "torch.as_tensor(row, dtype=torch.long).float()",
    "row.float()",
    "row.long()",
    "int(row)",
    "int(row).float()",
    "int(torch.tensor(row))",
    "row / 255",
    "0.1 * row - 3",
    "1 - row",
    "row + 2**40",
    "row * row + row",
    "row / row",
    "int(row + True)",
    "torch.as_tensor(row / 3).float() * 1e-3",
    "torch.tensor(row).float() / 255",
]


def awkward_columns(dtype):
    """Numbers, rows and rows of one number, each as an array and as a tensor."""
    if np.dtype(dtype).kind == "f":
        values = [0.1, -0.0, 2**24 + 1, 1 + 2**-24 + 2**-50, -2.5, 1e-42, 1e300, np.inf] * 3
    else:
        values = [0, 1, -1, 255, 2**24 + 1, 2**31 - 1, 2**60 + 2**36 + 1, -(2**63)] * 3
    numbers = np.array(values).astype(dtype)
    for array in (numbers[:12], numbers.reshape(12, 2), numbers[:12, None]):
        yield from (array, torch.from_numpy(array))


def outcome(loader):
    try:
        return [
            (batch.dtype, batch.shape, batch.stride(), batch.requires_grad, batch.detach().numpy().tobytes())
            for batch in loader
        ]
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_a_conversion_gives_a_dataloaders_bytes_or_error_for_every_type(conversion):
    data = table_with(eval(f"lambda self, i: {conversion.replace('row', 'self.x[i]')}"))
    for dtype in "bool uint8 int8 int16 int32 int64 uint16 uint64 float16 float32 float64".split():
        for column in awkward_columns(dtype):
            data.x = column
            assert outcome(Loader(data, 5)) == outcome(DataLoader(data, 5)), data.x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "expression", ["self.x[i] / self.other", "self.other - self.x[i]", "self.x[i] * self.other[i]"]
)
def test_arithmetic_on_two_arrays_gives_a_dataloaders_bytes_or_error(expression):
    """Some shapes would line up with a batch of 5, or with its rows."""
    data = table_with(eval(f"lambda self, i: {expression}"))
    random = np.random.default_rng(0)

    def arrays(shapes, dtypes):
        for shape, dtype in itertools.product(shapes, dtypes):
            array = np.asarray(random.uniform(1, 200, shape[::-1])).astype(dtype).T
            yield from (array[()], torch.from_numpy(array))

    rows = list(arrays([(12,), (12, 5), (12, 1, 37)], ["uint8", "float32"]))
    others = list(arrays([(), (5,), (5, 37), (12,), (12, 1)], ["int16", "float16", "float64"]))
    for data.x, data.other in itertools.product(rows, others):
        assert outcome(Loader(data, 5)) == outcome(DataLoader(data, 5)), (data.x, data.other)


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(99, 0, -1))])
def test_a_batch_that_is_computed_in_pieces_is_a_dataloaders(wrap):
    data = type("Long", (Table,), {"__len__": lambda _: 100, "__getitem__": lambda self, i: self.x[i] / 255 - 1})()
    data.x = torch.randint(256, (100, 3, 64, 64), dtype=torch.uint8)
    assert trace(data).columns is not None
    assert outcome(Loader(wrap(data), 90)) == outcome(DataLoader(wrap(data), 90))


def test_arithmetic_on_large_rows_is_left_to_workers():
    data = table_with(lambda self, i: self.x[i] / 255)
    data.x = torch.zeros(12, 3, 96, 96)
    assert Loader(data, 4, num_workers="auto").num_workers > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda data, patch: patch.setitem(globals(), "SCALE", 5),
        lambda data, patch: patch.setitem(globals(), "scaled", shifting(1)),
        lambda data, patch: patch.setattr(scaled, "__code__", Table.doubled.__code__),
        lambda data, patch: patch.setattr(shifted.__closure__[0], "cell_contents", 2),
        lambda data, patch: patch.setattr(Table.centred, "__defaults__", (1,)),
        lambda data, patch: patch.setattr(type(data), "centred", lambda self, row: row),
        lambda data, patch: patch.setattr(data, "centred", shifting(9)),
        lambda data, patch: data.mean.add_(1),
        lambda data, patch: patch.setattr(data, "__class__", type(table_with(lambda self, i: self.x[i]))),
    ],
)
def test_a_change_to_anything_that_the_code_reads_shows_in_the_next_batch(change, monkeypatch):
    data = table_with(lambda self, i: self.centred(shifted(scaled(self.x[i]))) - self.mean)
    data.mean = torch.ones(3)
    batches = iter(Loader(data, 6))
    before = next(iter(DataLoader(data, 12)))
    assert torch.equal(next(batches), before[:6])
    change(data, monkeypatch)
    after = next(iter(DataLoader(data, 12)))
    assert not torch.equal(after, before)
    assert torch.equal(next(batches), after[6:])


def test_tracing_does_not_keep_the_dataset_alive():
    data = table_with(GATHERED["methods"])
    alive = weakref.ref(data)
    gc.disable()
    try:
        trace(data)
        del data
        assert alive() is None
    finally:
        gc.enable()


def test_a_conversion_follows_the_default_device():
    data = table_with(lambda self, i: torch.tensor(self.y[i]))
    with torch.device("meta"):
        assert [batch.is_meta for batch in Loader(data, 12, seed=0)] == [True]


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


def test_auto_starts_no_worker_for_what_it_gathers():
    def workers(method):
        return Loader(table_with(method), 4, num_workers="auto").num_workers

    assert workers(GATHERED["tuple"]) == 0
    assert workers(ONE_BY_ONE["scaled"]) > 0
