import collections
import functools
import gc
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher, cached
from lit_prefetch.images._cache.cache import ImageCache
from lit_prefetch.images._context import UsingCache
from tests.helpers import Recorder, free_port, picture, plain, run, seed_all, trainer
from tests.selection import extra

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def cache():
    with UsingCache(made := ImageCache("20MB")):
        yield made


def counted(function):
    """Return it cached, and the list of its calls."""
    calls = []
    return cached(lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs)), calls


def hit(value):
    function, calls = counted(lambda: value)
    function()
    result = function()
    assert len(calls) == 1
    return result


@cached
def load_row(path):
    with open("calls.txt", "a") as file:
        file.write(f"{path}\n")
    return np.load(path)


class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        row = load_row(f"{index}.npy")
        row += torch.rand(()).item()  # An edit must not reach the cache.
        return row


def write_rows():
    for index in range(8):
        np.save(f"{index}.npy", np.full(3, index, np.float32))


def calls():
    return len(Path("calls.txt").read_text().split())


def with_callback(**options):
    return lambda cache: ([PrefetchCallback(cache=cache)], DataLoader(Rows(), 4, True, **options))


def with_datamodule(**options):
    return lambda cache: ([], PrefetchDataModule(Rows(), batch_size=4, seed=0, cache=cache, **options))


WAYS = {
    "callback": with_callback(),
    "workers": with_callback(num_workers=2),
    "spawned workers": with_callback(num_workers=1, multiprocessing_context="spawn"),
    "workers of a fork server": with_callback(num_workers=1, multiprocessing_context="forkserver"),
    "DataModule": with_datamodule(num_workers=0),
    "threads": with_datamodule(num_workers=2, worker_type="thread"),
    "processes": with_datamodule(num_workers=2, worker_type="process"),
    "Prefetcher": lambda cache: ([], Prefetcher(DataLoader(Rows(), 4, True), cache=cache)),
}


@pytest.mark.parametrize("way", [extra(way) if "spawn" in way else way for way in WAYS])
def test_each_sample_is_loaded_once_and_the_batches_are_equal(way):
    def fit(cache, way):
        seed_all(0)
        callbacks, data = WAYS[way](cache)
        trainer(callbacks=callbacks).fit(model := Recorder(), data)
        return model.seen

    write_rows()
    seen = fit("1MB", way)
    assert calls() == 8
    if "spawn" not in way:
        assert fit(None, way) == seen
        assert calls() == 8 + 16


@pytest.mark.slow
def test_the_ranks_of_a_node_share_a_scripts_function():
    write_rows()
    Path("script.py").write_text("""
import numpy as np, torch.distributed as dist
from lit_prefetch import Prefetcher, cached

@cached
def load(path):
    print("loading")
    return np.load(path)

class Rows:
    def __getitem__(self, index):
        return load(f"{range(8)[index]}.npy")

dist.init_process_group("gloo")
loader = Prefetcher(Rows(), cache="1MB")
for rank in range(2):
    if rank == dist.get_rank():
        assert [row[0] for row in loader] == list(range(8))
    dist.barrier()
dist.destroy_process_group()
""")
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run("-m", "torch.distributed.run", "--nproc-per-node=2", *where, "script.py").stdout.count("loading") == 8


def test_without_a_cache_it_only_calls():
    function, made = counted(lambda value: value)
    lock = threading.Lock()
    assert function(lock) is lock and function(lock) is lock and len(made) == 2
    assert pickle.loads(pickle.dumps(load_row)) is load_row


@pytest.mark.parametrize("form", [str, Path, lambda name: [{"file": name}], np.str_])
def test_a_changed_file_is_loaded_again(cache, form):
    function, made = counted(lambda _: Path("a.txt").read_text())
    for text in ("one", "two", "six"):
        Path("a.txt").write_text(text)
        assert [function(form("a.txt")), function(form("a.txt"))] == [text, text]
    assert len(made) == 3


def test_a_file_that_changes_during_the_call_is_not_stored(cache):
    function, _ = counted(lambda path: Path(path).write_text("longer"))
    Path("a.txt").write_text("one")
    function("a.txt")
    assert cache.used == 0


def test_arguments_that_differ_in_value_or_type_have_other_keys(cache):
    zeros = np.zeros(4, np.int32)
    values = [None, 1, 1.0, True, -0.0, 0.0, "1", b"1", Path("1"), (1,), [1], {1}, {1: 1}]
    values += [Pair(1, 2), (1, 2), ((1, 2),)]
    values += [slice(1), range(1), np.int64(1), np.float32, np.dtype("f4"), torch.float32, Image.Resampling.LANCZOS]
    values += [zeros, zeros + 1, zeros.reshape(2, 2), zeros.view(np.float32), torch.tensor(zeros), torch.tensor(1)]
    values += ["x" * 5000, "a\0b", np.arange(2000), np.where(np.arange(2000) == 1000, 0, np.arange(2000))]
    function, made = counted(lambda value: len(made))
    assert [function(value) for value in values * 2] == [*range(1, len(values) + 1)] * 2
    assert function(value=1) == function(value=1)


def test_functions_of_one_name_do_not_share_results(cache):
    def scaling(factor):
        return cached(lambda value: value * factor)

    assert [scaling(2)(1), scaling(3)(1)] == [2, 3]
    assert [cached(functools.partial(pow, base))(2) for base in (2, 3)] == [4, 9]
    results = []
    for factor in (2, 3):  # As a notebook's cell that runs twice.
        exec(f"@cached\ndef redefined(value):\n    return value * {factor}", globals())
        results.append(globals()["redefined"](1))
    assert results == [2, 3]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_any_array_comes_back_with_its_bytes_and_its_order_in_memory(data):
    kinds = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
    array = data.draw(arrays.arrays(kinds, arrays.array_shapes(min_dims=0, min_side=0)))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    if array.ndim and data.draw(st.booleans()):
        array = array[::-2]
    array.flags.writeable = data.draw(st.booleans())
    with UsingCache(ImageCache("1MB")):
        got = hit(array)
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    if array.size:
        assert got.flags.writeable
        assert got.ravel("K").tobytes() == array.copy("K").ravel("K").tobytes()


TENSORS = {
    "bfloat16": torch.arange(6).bfloat16(),
    "bool": torch.tensor([True, False]),
    "scalar": torch.tensor(2.5),
    "empty": torch.zeros(0, 3),
    "channels last": torch.arange(24).view(2, 3, 4).permute(2, 0, 1),
    "column": torch.arange(6).view(1, 6)[:, 2],
    "expanded": torch.arange(3).expand(2, 3),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "sparse": torch.eye(3).to_sparse(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back(cache, name):
    got = hit(TENSORS[name])
    torch.testing.assert_close(got, TENSORS[name], rtol=0, atol=0, check_stride=name == "channels last")


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "I;16", "F", "P", "P with alpha", "file"])
def test_an_image_comes_back(cache, mode):
    image = picture()
    image.putalpha(image.convert("L"))
    image.convert("RGB").save("a.jpg", comment="kept")
    others = {"P with alpha": image.quantize, "file": lambda: Image.open("a.jpg")}
    image = others.get(mode, lambda: picture().convert("L" if mode == "I;16" else "RGB").convert(mode))()
    got = hit(image)
    assert (type(got), got.mode, got.info, got.tobytes()) == (type(image), image.mode, image.info, image.tobytes())
    assert got.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_nested_results_are_copies(cache):
    kept = {"pair": Pair(torch.ones(2), [np.ones(2), "text", None]), "many": [np.ones(1) * n for n in range(2000)]}
    function, _ = counted(lambda: kept)
    for _ in range(3):
        got = function()
        assert got["pair"].first.tolist() == got["pair"].second[0].tolist() == [1, 1]
        assert np.concatenate(got["many"]).tolist() == list(range(2000))
        got["pair"].first.zero_()
        got["pair"].second[0] *= 0


@pytest.mark.parametrize("make", [np.arange, torch.arange])
def test_a_large_result_is_a_copy_that_outlives_the_cache_and_holds_no_file(make):
    def maps():
        return Path("/proc/self/maps").read_text().count("lit_prefetch cache")

    def open_files():
        links = list(Path("/proc/self/fd").iterdir())
        return {(link.name, os.path.realpath(link)) for link in links if link.is_symlink()}

    function, _ = counted(lambda: ["before", make(300_001), make(300_000)])
    gc.collect()
    with UsingCache(made := ImageCache("20MB")):
        files, before = open_files(), maps()
        edited, kept = function(), function()[2][5:]
        edited[1][:] = edited[2][:] = 0
        assert function()[1].tolist() == list(range(300_001))
        assert torch.as_tensor(edited[2]).data_ptr() % 64 == 0
        assert open_files() <= files  # An earlier test's threads may close theirs meanwhile.
        assert not any("lit_prefetch cache" in target for _, target in files - open_files())
        del edited
        assert maps() == before + 1
    made.clear()
    assert kept.tolist() == list(range(5, 300_000))


def test_a_full_cache_gives_the_results_all_the_same():
    function, made = counted(lambda number: np.full(100_000, number))
    with UsingCache(ImageCache("2MB")) as _:
        assert [function(number)[0] for number in [0, 1, 2, 3] * 2] == [0, 1, 2, 3] * 2
    assert len(made) == 6


def test_an_error_is_not_stored(cache):
    function, made = counted(lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            function()
    assert len(made) == 2


def test_one_cached_function_may_call_another(cache):
    inner, made = counted(lambda: np.arange(9))
    outer = cached(lambda start: inner()[start])
    assert [outer(1), outer(2)] == [1, 2] and len(made) == 1


@cached
def thumbnail(path):
    return transforms.ToTensor()(Image.open(path).convert("RGB").resize((8, 8)))


class Thumbnails(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return thumbnail(f"photos/cat/{index}.jpg")


@pytest.mark.parametrize("decode", ["cpu", "gpu"])
def test_its_result_takes_the_place_of_the_images_that_it_decodes(folder, forked, without_kernels, decode):
    loader = DataLoader(Thumbnails(), 3, num_workers=1)
    prefetcher = Prefetcher(loader, cache="1MB", decode=decode)
    assert plain([*prefetcher, *prefetcher]) == plain([*loader, *loader])
    assert prefetcher._prefetch_cache.table.lookups() == (6, 6)


def test_what_cannot_be_cached_is_refused(cache):
    with pytest.raises(TypeError, match=r"method.*path"):

        class Clips:
            @cached
            def load(self, index): ...

    with pytest.raises(TypeError, match="method"):
        cached(Rows().__getitem__)
    with pytest.raises(TypeError, match="cache="):
        cached("8GB")
    with pytest.raises(TypeError, match=r"load_row.*Rows.*Pass a path"):
        load_row([Rows()])
    with open(os.devnull) as file, pytest.raises(TypeError, match=r"result cannot be stored.*TextIOWrapper"):
        cached(lambda: file)()
