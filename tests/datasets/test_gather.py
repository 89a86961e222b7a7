"""A gathered batch equals default collation of its samples, in values, types and structure."""

import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset, default_collate

from lit_prefetch import DataError, Loader, pad_collate
from lit_prefetch._loader.workers import fetch
from lit_prefetch.datasets import ParquetRecords, TokenFiles
from tests.helpers import Numbers, assert_same, plain

SIZE = 24
NUMBERS = np.arange(SIZE * 6).reshape(SIZE, 2, 3)


def check(dataset, gathers=True, batch_size=7, **options):
    """Compare with `DataLoader`. If the dataset `gathers`, no sample may be collated."""
    order = np.random.default_rng(0).integers(len(dataset), size=20).tolist()
    expected = list(DataLoader(dataset, batch_size, sampler=order))
    with pytest.MonkeyPatch.context() as patch, Loader(dataset, batch_size, sampler=order, **options) as loader:
        if gathers:
            patch.setattr(fetch, "collate", None)
        assert_same(list(loader), expected)


def memory_map():
    NUMBERS.astype(np.float32).tofile("numbers")
    return np.memmap("numbers", np.float32, "r", shape=NUMBERS.shape)


def token_files():
    NUMBERS.astype(np.uint16).tofile("tokens.bin")
    return TokenFiles("tokens.bin", 6, dtype="uint16")


def table():
    columns = {name: pa.array(np.arange(SIZE).astype(name)) for name in ("bool", "uint8", "int32", "int64", "float32")}
    columns["float64"] = pa.array(np.arange(SIZE) / 7)
    columns["text"] = pa.array([f"row {n}" for n in range(SIZE)])
    columns["bytes"] = pa.array([b"\0%d" % n for n in range(SIZE)])
    columns["list"] = pa.array(NUMBERS[:, 0].tolist(), pa.list_(pa.int64()))
    columns["fixed"] = pa.array((NUMBERS[:, 0] / 7).tolist(), pa.list_(pa.float32(), 3))
    columns["nested"] = pa.array(NUMBERS.tolist(), pa.large_list(pa.list_(pa.int16())))
    columns["flags"] = pa.array((NUMBERS[:, 0] % 2 == 0).tolist())
    return pa.table(columns)


def parquet_records(rows=None, **options):
    rows = table().append_column("kind", pa.array(["a", "b"] * 12).dictionary_encode()) if rows is None else rows
    parquet.write_table(rows[:10], "0.parquet", row_group_size=4)
    parquet.write_table(rows[10:], "1.parquet")
    return ParquetRecords("*.parquet", **options)


def hugging_face(rows=None):
    datasets = pytest.importorskip("datasets")
    rows = table() if rows is None else rows
    return datasets.Dataset(pa.Table.from_batches(rows.to_batches(5)))


def images_as_arrays():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(x=datasets.Array2D((2, 3), "float32"), y=datasets.ClassLabel(names=["a", "b"]))
    return datasets.Dataset.from_dict({"x": NUMBERS, "y": [0, 1] * 12}, features).with_format("torch")


class Named(TensorDataset):
    classes = ("cat", "dog")


LEAVES = {
    "tensor": lambda: torch.tensor(NUMBERS).transpose(1, 2),
    "array": lambda: np.asfortranarray(NUMBERS.astype(np.int16)),
    "array of scalars": lambda: np.arange(SIZE, dtype=np.float32),
    "array of bools": lambda: np.arange(SIZE) % 2 == 0,
    "memory map": memory_map,
    "TensorDataset": lambda: TensorDataset(torch.tensor(NUMBERS).bfloat16(), torch.arange(SIZE)),
    "a subclass": lambda: Named(torch.arange(SIZE)),
    "TokenFiles": token_files,
    "ParquetRecords": parquet_records,
    "ParquetRecords with columns": lambda: parquet_records(columns=["fixed", "uint8"]),
    "Hugging Face": hugging_face,
    "Hugging Face as torch": lambda: hugging_face().with_format("torch"),
    "Hugging Face as numpy": lambda: hugging_face().with_format("numpy"),
    "Hugging Face with a dtype": lambda: hugging_face().with_format("torch", ["int32", "fixed"], dtype=torch.half),
    "Hugging Face with all columns": lambda: hugging_face().with_format("torch", ["list"], output_all_columns=True),
    "Hugging Face shuffled": lambda: hugging_face().shuffle(0).with_format("torch"),
    "Hugging Face arrays": images_as_arrays,
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("name", LEAVES)
def test_each_kind_alone_and_inside_containers(name):
    leaf = LEAVES[name]()
    check(leaf)
    check(leaf, batch_size=1)
    halves = [Subset(leaf, range(1, SIZE, 2)), Subset(leaf, tuple(range(0, SIZE, 2)))]
    check(Subset(ConcatDataset([StackDataset(*halves), StackDataset(*halves[::-1])]), np.arange(3, 20)))
    check(StackDataset(first=ConcatDataset(halves), second=leaf))


def nestings(inner):
    return st.one_of(
        inner.map(lambda part: Subset(part, list(range(len(part)))[::-1])),
        inner.map(lambda part: Subset(part, torch.arange(len(part)).roll(1))),
        inner.map(lambda part: ConcatDataset([Subset(part, (2, 1)), Subset(part, []), part])),
        inner.map(lambda part: StackDataset(part, torch.arange(len(part)))),
        inner.map(lambda part: StackDataset(x=np.arange(len(part)) / 2, y=part)),
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.recursive(st.sampled_from([NUMBERS, LEAVES["TensorDataset"]()]), nestings, max_leaves=6))
def test_any_nesting(dataset):
    check(dataset)


@pytest.mark.parametrize("name", ["memory map", "TokenFiles", "ParquetRecords", "Hugging Face shuffled"])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_with_workers_and_after_pickling(forked, name):
    dataset = LEAVES[name]()
    assert Loader(dataset, 4, num_workers="auto").num_workers == 0
    check(dataset, num_workers=2)
    check(pickle.loads(pickle.dumps(dataset)), num_workers=2, worker_type="process")


def test_a_batch_is_the_callers_own():
    dataset = hugging_face().with_format("torch")
    next(iter(Loader(dataset, 3)))["int64"].add_(1)
    assert dataset[0]["int64"] == 0


class Doubled:
    def __getitem__(self, index):
        return [super().__getitem__(index)] * 2


class DoubledTensors(Doubled, TensorDataset):
    pass


class DoubledStack(Doubled, StackDataset):
    pass


class DoubledConcat(Doubled, ConcatDataset):
    pass


class DoubledTokens(Doubled, TokenFiles):
    pass


class DoubledRecords(Doubled, ParquetRecords):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: DoubledTensors(torch.arange(SIZE)),
        lambda: DoubledStack(torch.arange(SIZE)),
        lambda: DoubledConcat([NUMBERS]),
        lambda: DoubledTokens(token_files().files, 6, dtype="uint16"),
        lambda: DoubledRecords(parquet_records().files, columns=["fixed"]),
    ],
)
def test_a_subclass_with_its_own_getitem_is_read_sample_by_sample(make):
    made = make()
    for dataset in (made, Subset(made, [3, 1, 2])):
        assert_same(next(iter(Loader(dataset, 3))), default_collate([dataset[index] for index in range(3)]))


def with_column(values):
    return pa.table({"x": values, "y": range(SIZE)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConcatDataset([np.arange(9), np.arange(9) / 2]),
        lambda: ConcatDataset([TensorDataset(torch.arange(9)), StackDataset(list(torch.arange(9)))]),
        lambda: ConcatDataset([hugging_face(with_column([value] * SIZE)) for value in (1, 0.1)]),
        lambda: Subset(NUMBERS, [-1, 0, 3]),
        lambda: np.array(["a", "b"]),
        lambda: np.arange(9, dtype=">i4"),
        lambda: hugging_face(with_column([None, 1] * 12)).with_format("torch"),
        lambda: hugging_face(with_column([b"a\0", b"b"] * 12)).with_format("torch"),
        lambda: hugging_face(with_column([{"a": 1.5}] * SIZE)).with_format("torch"),
        lambda: hugging_face(with_column([[]] * SIZE)),
        lambda: hugging_face().with_transform(lambda rows: {"y": [2 * n for n in rows["int64"]]}),
        lambda: parquet_records(with_column([["a", "b"]] * SIZE)),
        lambda: parquet_records(transform=lambda row: row["int32"] * 2),
    ],
)
def test_what_cannot_be_gathered_gives_the_same_batches(make):
    check(make(), gathers=False)


def test_a_change_between_passes_shows():
    subset = Subset(hugging_face().with_format("torch", ["int64"]), [0, 1])
    loader = Loader(subset, 2, num_workers="auto")
    list(loader)
    subset.indices[0] = 5
    assert plain(list(loader)) == [{"int64": [5, 1]}]
    subset.dataset.set_transform(lambda rows: {"y": rows["int32"]})
    assert loader.worker_type == "process"


@pytest.mark.parametrize("name", ["tensor", "array", "TokenFiles", "ParquetRecords", "Hugging Face as torch"])
def test_an_index_out_of_range_is_named(name):
    with pytest.raises(IndexError, match=f"sample {SIZE}"):
        list(Loader(LEAVES[name](), 2, sampler=[0, SIZE]))


@pytest.mark.parametrize("transform", [None, dict])
def test_parquet_columns_keep_their_types_and_a_list_is_one_tensor(forked, transform):
    batch = next(iter(Loader(parquet_records(transform=transform), 4, num_workers=1)))
    for name in ("bool", "uint8", "int32", "int64", "float32", "float64"):
        assert batch[name].dtype == getattr(torch, name)
    assert_same(batch["list"], torch.tensor(NUMBERS[:4, 0]))
    assert_same(batch["fixed"], torch.tensor(NUMBERS[:4, 0] / 7, dtype=torch.float32))
    assert_same(batch["nested"], torch.tensor(NUMBERS[:4], dtype=torch.int16))


def test_a_parquet_row_is_still_plain_values():
    row = pickle.loads(pickle.dumps(parquet_records(columns=["uint8", "float32", "list"])[20]))
    assert json.loads(json.dumps(row)) == row == {"uint8": 20, "float32": 20.0, "list": [120, 121, 122]}
    assert row["uint8"] * 100 == 2000
    assert row["list"] + [0] == [120, 121, 122, 0]
    assert default_collate([row])["float32"].dtype == torch.float32
    row["list"].append(0.5)
    assert default_collate([row])["list"].tolist() == [[120, 121, 122, 0.5]]


def test_the_fields_of_a_parquet_struct_keep_their_types():
    kind = pa.struct({"a": pa.float32(), "b": pa.list_(pa.uint8())})
    batch = next(iter(Loader(parquet_records(with_column(pa.array([{"a": 1, "b": [2]}] * SIZE, kind))), 1)))
    assert_same(batch["x"], {"a": torch.ones(1), "b": torch.tensor([[2]], dtype=torch.uint8)})


@pytest.mark.parametrize("values", [[1, None], [[1], [None]], [[1], None]])
def test_a_null_among_whole_numbers_is_an_error_and_never_a_number(values):
    kind = pa.list_(pa.int32()) if isinstance(values[0], list) else pa.int32()
    dataset = parquet_records(with_column(pa.array(values * 12, kind)))
    for collate_fn in (None, pad_collate):
        with pytest.raises(DataError, match=r"sample\['x'\].* None"):
            list(Loader(dataset, 2, collate_fn=collate_fn))


def test_a_ragged_parquet_list_is_named_or_padded():
    dataset = parquet_records(with_column(pa.array([[1], [2, 3], []] * 8, pa.list_(pa.int32()))))
    with pytest.raises(DataError, match=r"sample\['x'\] has length 1 in sample 0 but length 2 in sample 1"):
        list(Loader(dataset, 3))
    batch = next(iter(Loader(dataset, 3, collate_fn=pad_collate)))
    assert_same(batch["x"], torch.tensor([[1, 0], [2, 3], [0, 0]], dtype=torch.int32))


def test_a_projects_own_module_named_datasets_is_not_taken_for_hugging_faces(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", torch.utils.data)
    check(Numbers(9), gathers=False)
