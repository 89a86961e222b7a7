import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_prefetch import DataError, Loader
from lit_prefetch.datasets import TokenFiles
from tests.helpers import assert_same
from tests.storage.servers import FileServer

SIZES = {"a.bin": 100, "b.npy": 70, "c.bin": 5, "d.npy": 32, "e.bin": 47}


def write_tokens(dtype="uint16"):
    """Return the windows of 16 tokens."""
    Path("tokens").mkdir()
    windows = []
    for seed, (name, size) in enumerate(SIZES.items()):
        tokens = np.random.default_rng(seed).integers(np.iinfo(dtype).max, size=size, dtype=dtype)
        tokens[0] = np.iinfo(dtype).max
        np.save(f"tokens/{name}", tokens) if name.endswith(".npy") else tokens.tofile(f"tokens/{name}")
        windows += [tokens[first : first + 16].tolist() for first in range(0, size - 15, 16)]
    return torch.tensor(windows)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_items_are_windows_in_file_order_and_none_spans_two_files(dtype):
    windows = write_tokens(dtype)
    dataset = TokenFiles([f"tokens/{name}" for name in SIZES], 16, dtype=dtype)
    assert len(dataset) == 14
    assert_same(list(dataset), list(windows))
    assert_same(dataset[-1], windows[-1])


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": "auto"},
        {"num_workers": 2, "worker_type": "process"},
        {"num_workers": 2, "collate_fn": torch.stack},
    ],
)
def test_shuffled_batches(forked, options):
    windows = write_tokens()
    with Loader(TokenFiles("tokens", 16, dtype="uint16"), 5, True, **options) as loader:
        for batch in loader:
            assert_same(batch, windows[loader.batch_indices])


def test_a_copy_holds_no_tokens_and_an_item_is_the_callers_own():
    np.arange(1_000_000, dtype=np.int64).tofile("big.bin")
    dataset = TokenFiles("big.bin", 8, dtype=torch.int64)
    dataset[1].zero_()
    assert len(pickle.dumps(dataset)) < 5000
    assert pickle.loads(pickle.dumps(dataset))[1].tolist() == list(range(8, 16))


def test_a_header_decides_the_type_whatever_the_name_is():
    tokens = np.arange(60_000, 60_008)
    np.save("wide.npy", tokens.astype(">i4"))
    tokens.astype(np.uint16).tofile("bare.npy")
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    Path("llm_c.BIN").write_bytes(header.tobytes() + tokens.astype("<u2").tobytes())
    Path("empty.bin").touch()
    Path("README.md").write_text("no tokens")
    assert next(iter(Loader(TokenFiles(".", 8, dtype="uint16"), 8))).tolist() == [tokens.tolist()] * 3


def test_more_files_than_may_be_open_at_once():
    for number in range(600):
        np.full(4, number, np.uint16).tofile(f"{number:03}.bin")
    open_before = len(os.listdir("/dev/fd"))
    assert next(iter(Loader(TokenFiles("*.bin", 4, dtype="uint16"), 600)))[:, 0].tolist() == list(range(600))
    assert len(os.listdir("/dev/fd")) - open_before < 300


def cut_short(path):
    np.save(path, np.arange(100))
    os.truncate(path, 300)


def llm_c_cut_short(path):
    np.array([20240520, 1, 100, *[0] * 260], "<i4").tofile(path)


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (lambda path: path.write_bytes(bytes(33)), "uint16", "33 bytes, which is no whole number of uint16"),
        (lambda path: path.write_bytes(bytes(34)), "uint32", "34 bytes, which is no whole number of uint32"),
        (lambda path: np.save(path, np.ones(32)), "uint16", "holds float64"),
        (lambda path: np.save(path, np.ones((4, 8), int)), "uint16", r"shape \(4, 8\)"),
        (lambda path: np.save(path, np.array([[1], None], object)), "uint16", "no plain numbers"),
        (cut_short, "uint16", "is cut short"),
        (llm_c_cut_short, "uint16", "states 100 tokens"),
        (lambda path: torch.save(torch.arange(99), path), "uint16", "is an archive"),
    ],
)
def test_a_file_that_is_not_flat_tokens_is_named(write, dtype, message):
    write(Path("tokens.npy"))
    with pytest.raises(DataError, match=rf"tokens\.npy .*{message}"):
        TokenFiles("tokens.npy", 4, dtype=dtype)


def test_wrong_arguments():
    write_tokens()
    for dtype in ("float32", "tokens"):
        with pytest.raises(ValueError, match="dtype must be a type of whole numbers"):
            TokenFiles("tokens", 16, dtype=dtype)
    with pytest.raises(ValueError, match="length must be"):
        TokenFiles("tokens", 0, dtype="uint16")
    with pytest.raises(FileNotFoundError, match="no token file matches"):
        TokenFiles("tokens/*.dat", 16, dtype="uint16")
    with pytest.warns(UserWarning, match="no token file has 101 tokens"):
        TokenFiles("tokens", 101, dtype="uint16")
    with FileServer("tokens") as server, pytest.raises(DataError, match="is not local"):
        TokenFiles(f"{server.url}/a.bin", 16, dtype="uint16")


def test_a_file_that_shrinks_gives_an_error_and_no_crash():
    np.zeros(1 << 20, np.uint16).tofile("tokens.bin")
    loader = Loader(TokenFiles("tokens.bin", 1024, dtype="uint16"), 512)
    batches = iter(loader)
    next(batches)
    os.truncate("tokens.bin", 2)
    with pytest.raises(Exception, match=r"tokens\.bin has changed"):
        next(batches)


def test_resuming_with_other_windows_warns():
    np.zeros(100, np.uint16).tofile("tokens.bin")
    state = Loader(TokenFiles("tokens.bin", 26, dtype="uint16")).state_dict()
    with pytest.warns(UserWarning, match="the dataset has changed"):
        Loader(TokenFiles("tokens.bin", 27, dtype="uint16")).load_state_dict(state)


def test_a_file_that_does_not_state_its_type_needs_dtype():
    np.arange(64, dtype=np.uint32).tofile("tokens.bin")
    with pytest.raises(DataError, match=r"tokens.bin.*dtype"):
        TokenFiles("tokens.bin", 8)


@pytest.mark.parametrize(("dtype", "code"), [("int32", 4), ("uint16", 8), ("uint32", 9)])
def test_megatrons_index_states_the_type(dtype, code):
    np.arange(50_000, 50_064).astype(dtype).tofile("text_document.bin")
    Path("text_document.idx").write_bytes(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([code]) + bytes(16))
    assert TokenFiles(".", 8)[1].tolist() == list(range(50_008, 50_016))
