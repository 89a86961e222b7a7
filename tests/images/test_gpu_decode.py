"""`decode="gpu"` gives the batches and the errors of `decode="cpu"`.

Slow tests run the kernels under Triton's interpreter. The others put Pillow in their place, and run all the rest.
"""

import copy
import functools
import pickle
import random
import shutil
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms

from lit_prefetch import (
    CombinedSources,
    DataError,
    Loader,
    PrefetchCallback,
    PrefetchDataModule,
    Prefetcher,
    sample_rng,
    samplers,
)
from lit_prefetch.datasets import (
    ImageFolder,
    ImageRecords,
    ImageTable,
    IndexFile,
    ParquetImages,
    TarImages,
    TFRecordImages,
)
from lit_prefetch.images import CenterCrop, ImageTransform, RandomResizedCrop, Resize, View, Views
from lit_prefetch.images._backends import gpu
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images._backends.triton.inputs import Jpeg, inspect_files
from lit_prefetch.images._deferred import file_packer
from tests.datasets.formats import frame, write_parquet, write_tars
from tests.helpers import write_image_records
from tests.images import fuzz, jpegs
from tests.images.stand_ins import on_the_cpu, using
from tests.images.test_fuse import facts
from tests.images.test_tuned_path import folder_of
from tests.selection import extra
from tests.storage.servers import FileServer

pytest.importorskip("triton", "3.6")
pytestmark = pytest.mark.usefixtures("forked")


class Corners(ImageTransform):
    """A user's transform, with each field of a view and three kinds of draws."""

    def views(self, size):
        height, width = (max(1, side // 2) for side in size)
        top = int(sample_rng().integers(size[0] - height + 1))
        flip, upside_down = random.random() < 0.5, bool(torch.rand(()) < 0.5)
        first = View(top, 0, height, width, (12, 14), (10, 9), flip, "bicubic", (1, 4), upside_down)
        return [first, first._replace(left=size[1] - width, flips_first=True)]


class Inverted(CenterCrop):
    def finish(self, images):
        return 255 - images[0]


TRANSFORMS = {
    "random": RandomResizedCrop((12, 16)),
    "centre": CenterCrop(9, interpolation="bicubic"),
    "one pixel": Resize((1, 1), interpolation="lanczos"),
    "one row": Resize((1, 5)),
    "views": Views([RandomResizedCrop(8), CenterCrop((5, 7)), RandomResizedCrop(8)]),
    "own": Corners(),
    "own among views": Views([Corners(), Views([RandomResizedCrop(8)])]),
}
LOADERS = {
    "inline": functools.partial(Loader, seed=0),
    "threads": functools.partial(Loader, seed=0, num_workers=2, worker_type="auto"),
    "processes": functools.partial(Loader, seed=0, num_workers=2, worker_type="process"),
    "DataLoader": DataLoader,
    "DataLoader with workers": functools.partial(DataLoader, num_workers=2),
}


@pytest.fixture
def mixed(tmp_path):
    """55 files, of which 9 are not for the GPU."""
    rng = np.random.default_rng(0)
    return folder_of(tmp_path / "mixed", jpegs.for_the_gpu(rng) + [data for data, _ in jpegs.for_the_cpu(rng)])


def read(loader, decode, epochs=1, **options):
    """Return the batches or the error, and how many images each side decoded."""
    torch.manual_seed(0)
    random.seed(0)
    with Prefetcher(loader, "cpu", decode=decode, **options) as batches:
        try:
            found = facts([list(batches) for _ in range(epochs)])
        except (ValueError, RuntimeError, TypeError) as error:
            found = (type(error), str(error).splitlines()[-1])
    counts = Counter()
    for fusing in batches._source.fusings:
        counts.update(fusing.stats.cpu_images, gpu=fusing.stats.gpu_images)
    return found, counts


def assert_equal_on_both(make_loader, against_pillow=False, **options):
    with on_the_cpu("pillow") if against_pillow else nullcontext():
        expected, _ = read(make_loader(), "cpu", **options)
    found, counts = read(make_loader(), "gpu", **options)
    assert isinstance(expected, list), expected
    assert found == expected
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("transform", "loader"), [("random", "threads"), ("own", "DataLoader with workers")])
@pytest.mark.extra
def test_every_kind_of_file_through_the_kernels(tmp_path, transform, loader):
    rng = np.random.default_rng(0)
    files = jpegs.for_the_gpu(rng, 21, 27) + [data for data, _ in jpegs.for_the_cpu(rng)]
    data = ImageFolder(folder_of(tmp_path / "mixed", files), TRANSFORMS[transform])
    counts = assert_equal_on_both(lambda: LOADERS[loader](data, 64, True), against_pillow=True)
    assert (counts["gpu"], counts.total()) == (46, 55)


@pytest.mark.slow
def test_damaged_files_through_the_kernels(tmp_path):
    root = folder_of(tmp_path / "damaged", jpegs.damaged_files(np.random.default_rng(0), 120, 16, 24))
    data = ImageFolder(root, Resize((6, 8)))
    counts = assert_equal_on_both(lambda: Loader(data, 120, seed=0, max_bad_samples=120), against_pillow=True)
    assert counts["gpu"] > 20
    assert counts["unusual or damaged JPEG"] > 20


@pytest.mark.slow
def test_real_files_through_the_kernels(real_data):
    files = sorted(real_data.glob("photos/*/*/*"), key=lambda file: file.stat().st_size)[:8]
    data = ImageRecords([(file, 0) for file in files], RandomResizedCrop(64))
    assert assert_equal_on_both(lambda: Loader(data, 8, seed=0), against_pillow=True) == {"gpu": 8}


def test_every_real_image(real_data, without_kernels):
    endings = Image.registered_extensions()
    files = sorted(file for file in real_data.glob("images/*/*") if file.suffix in endings)
    data = ImageRecords([(file, 0) for file in files], CenterCrop(16))
    counts = assert_equal_on_both(lambda: Loader(data, 64, seed=0, max_bad_samples=100))
    assert min(counts["gpu"], counts["not JPEG"], counts["progressive JPEG"]) > 0


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.each_value_once
def test_each_transform_under_each_loader(mixed, without_kernels, transform, loader):
    # The last batch has one sample.
    counts = assert_equal_on_both(lambda: LOADERS[loader](ImageFolder(mixed, TRANSFORMS[transform]), 27, True))
    assert (counts["gpu"] + counts["flagged"], counts.total()) == (46, 55)


@pytest.mark.parametrize("path", ["auto", "pillow"])
def test_each_file_that_is_left_has_its_reason(path):
    files, words = zip(*jpegs.for_the_cpu(np.random.default_rng(0)), strict=True)
    with on_the_cpu(path):
        reasons = inspect_files(files)
        taken = inspect_files(jpegs.for_the_gpu(np.random.default_rng(0)))
    assert [word in reason for word, reason in zip(words, reasons, strict=True)] == [True] * len(files)
    assert {(type(jpeg), jpeg.content[jpeg.length - 2 : jpeg.length]) for jpeg in taken} == {(Jpeg, jpegs.END)}


def test_metadata_that_is_cut_short_is_taken_only_if_pillow_opens_it():
    files = fuzz.with_metadata(jpegs.jpeg(Image.new("RGB", (8, 8))))
    assert 0 < sum(fuzz.fuzz_header(cpu_backend(), data) for data in files) < len(files)


def test_it_needs_no_c_kernel(mixed, without_kernels):
    with on_the_cpu("pillow"):
        counts = assert_equal_on_both(lambda: Loader(ImageFolder(mixed, RandomResizedCrop(8)), 32, seed=0))
    assert counts["gpu"] + counts["flagged"] == 46


def _index_file(folder, crop):
    Path("index.txt").write_text("".join(f"{path},a caption\n" for path in sorted(folder.glob("*/*"))))
    return IndexFile("index.txt", transform=crop)


def _table(folder, crop):
    frame(folder).to_csv(folder / "labels.csv", index=False)
    return ImageTable(folder / "labels.csv", crop, path="file", label="animal")


def _tfrecords(_, crop):
    write_image_records("records", range(12))
    return TFRecordImages("records", crop)


DATASETS = {
    "tar": lambda folder, crop: TarImages(write_tars(folder), crop),
    "parquet": lambda folder, crop: ParquetImages(write_parquet(folder), crop),
    "index file": _index_file,
    "table": _table,
    "tfrecord": _tfrecords,
    "bytes": lambda folder, crop: ImageRecords([(path.read_bytes(), 1) for path in folder.glob("*/*")], crop),
    "parts": lambda folder, crop: Subset(ConcatDataset([ImageFolder(folder, crop)] * 2), range(0, 24, 2)),
}


@pytest.mark.parametrize("cache", [None, "50MB"])
@pytest.mark.parametrize("dataset", DATASETS)
def test_each_dataset(folder, without_kernels, dataset, cache):
    data = DATASETS[dataset](folder, RandomResizedCrop(8))
    for loader in ("threads", "DataLoader"):
        counts = assert_equal_on_both(lambda kind=LOADERS[loader]: kind(data, 4, True), epochs=2, cache=cache)
        assert counts == {"gpu": 24}


def test_images_without_a_transform(without_kernels):
    rng = np.random.default_rng(0)
    data = ImageRecords([(jpegs.jpeg(jpegs.textured(rng, 9, 9), orientation=n), n) for n in range(1, 5)])
    for kind in LOADERS.values():
        assert assert_equal_on_both(lambda kind=kind: kind(data, 2)) == {"gpu": 4}


def test_buckets_mixtures_and_combined_sources(folder, without_kernels):
    data = ImageFolder(folder, RandomResizedCrop(8))
    buckets = samplers.AspectBuckets([(8, 12), (12, 8)])
    assert assert_equal_on_both(lambda: Loader(data, 4, sampler=buckets, seed=0))["gpu"] == 12
    sources = {"images": data, "numbers": torch.arange(8)}
    mixture = samplers.Mixture({"images": 1, "numbers": 1})
    assert assert_equal_on_both(lambda: Loader(sources, 4, sampler=mixture, seed=0))["gpu"] > 0

    def combined():
        loaders = {"ours": Loader(data, 4, seed=0), "theirs": DataLoader(data, 4, num_workers=1)}
        return CombinedSources(loaders, rename={"theirs": {0: "x", 1: "y"}}, seed=0)

    assert assert_equal_on_both(combined) == {"gpu": 24}


def test_a_mixture_whose_other_batches_are_copied_is_still_read_ahead(folder, without_kernels, caplog):
    class Collating(list):
        def collate_fn(self, samples):
            return torch.tensor(samples)

    sources = {"images": ImageFolder(folder, CenterCrop(8)), "numbers": Collating(range(8))}
    mixture = samplers.Mixture({"images": 1, "numbers": 1})
    assert assert_equal_on_both(lambda: Loader(sources, 4, sampler=mixture, seed=0))["gpu"] > 0
    assert "training thread" not in caplog.text


@pytest.mark.parametrize("transform", ["random", "own"])
def test_the_cache_keeps_a_remote_file_in_place_of_its_pixels(mixed, without_kernels, transform):
    Path("index.txt").write_text("".join(f"a/{path.name},x\n" for path in sorted(mixed.glob("*/*"))))
    local = IndexFile("index.txt", path_prefix=mixed, transform=TRANSFORMS[transform])
    with FileServer(mixed) as server:
        data = IndexFile("index.txt", path_prefix=server.url, transform=local.transform, cache="50MB")
        found, counts = read(Loader(data, 16, True, seed=0), "gpu", epochs=3)
        requests = Counter(path for method, path, *_ in server.requests if method == "GET")
    expected, _ = read(Loader(local, 16, True, seed=0), "cpu", epochs=3)
    assert [b["image"] for epoch in found[1:] for b in epoch[1:]] == [b["image"] for e in expected[1:] for b in e[1:]]
    assert set(requests.values()) == {1}
    assert counts["gpu"] + counts["flagged"] == 3 * 46
    assert tuple(data._own_image_cache().table.lookups()) == (2 * 55, 55)


def test_a_cached_file_that_changes_is_read_again(folder, without_kernels):
    data = ImageFolder(folder, CenterCrop(8), cache="50MB")
    read(Loader(data, 12), "gpu")
    shutil.copy(folder / "dog/1.jpg", folder / "cat/1.jpg")
    assert read(Loader(data, 12), "gpu")[0] == read(Loader(ImageFolder(folder, CenterCrop(8)), 12), "cpu")[0]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "fault",
    [
        "cut",
        "empty",
        "bad table",
        "bad AC table",
        "bad symbol",
        "too many pixels",
        "two sizes",
        "wrong view",
        "fraction",
    ],
)
@pytest.mark.each_value_once
def test_errors_are_those_of_the_cpu(folder, without_kernels, fault, loader):
    path = folder / "dog/2.jpg"
    data, options, transform = path.read_bytes(), {}, CenterCrop(8)
    if fault in ("cut", "empty"):
        path.write_bytes(data[: -20 if fault == "cut" else 0])
    elif fault == "bad table":  # Three codes of one bit.
        path.write_bytes(data.replace(jpegs.HUFFMAN + b"\0\x1f\0\0\1\5", jpegs.HUFFMAN + b"\0\x1f\0\3\1\2"))
    elif fault == "bad AC table":
        path.write_bytes(data.replace(b"\0\xb5\x10\0\2\1", b"\0\xb5\x10\3\0\0"))
    elif fault == "bad symbol":  # A DC difference of 16 bits.
        path.write_bytes(data.replace(bytes(range(12)), bytes([*range(11), 16]), 1))
    elif fault == "too many pixels":
        options = {"max_pixels": 100}
    else:
        transform = Resize(8) if fault == "two sizes" else Corners()
        if fault != "two sizes":
            view = View(0, 0, 999, 2, (4, 4), (4, 4)) if fault == "wrong view" else View(0, 0, 9, 9, (4.5, 4), (4, 4))
            transform.views = lambda _: [view]
    expected, found = (
        read(LOADERS[loader](ImageFolder(folder, transform, **options), 6), decode)[0] for decode in ("cpu", "gpu")
    )
    assert isinstance(expected, tuple)
    assert found == expected


@pytest.mark.parametrize("loader", ["inline", "threads", "processes"])
def test_bad_samples_are_replaced_as_on_the_cpu(tmp_path, without_kernels, loader):
    root = folder_of(tmp_path / "damaged", jpegs.damaged_files(np.random.default_rng(1), 90))
    made = []

    def make():
        made.append(LOADERS[loader](ImageFolder(root, RandomResizedCrop(8)), 30, True, max_bad_samples=90))
        return made[-1]

    assert assert_equal_on_both(make).total() == 90
    assert made[0].replaced_samples == made[1].replaced_samples > 0
    with pytest.raises(DataError, match="max_bad_samples=1"):
        list(Prefetcher(Loader(ImageFolder(root, CenterCrop(8)), 30, max_bad_samples=1), "cpu", decode="gpu"))


def test_the_cpu_does_a_reduced_decode_and_the_files_that_a_batch_has_no_room_for(folder, without_kernels, monkeypatch):
    (folder / "cat/9.jpg").write_bytes(jpegs.jpeg(Image.new("RGB", (400, 300), "red")))
    data = ImageFolder(folder, CenterCrop(24, reduced_decode=True))
    assert assert_equal_on_both(lambda: Loader(data, 4))["reduced_decode"] == 1
    monkeypatch.setattr(file_packer, "FILE_BYTES", 2 * max(path.stat().st_size for path in folder.glob("dog/*")))
    counts = assert_equal_on_both(lambda: Loader(ImageFolder(folder, CenterCrop(8)), 13))
    assert 0 < counts["gpu"] < counts[file_packer.NO_ROOM]


def test_workers_send_no_more_files_than_a_small_shared_memory_holds(folder, without_kernels, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    counts = assert_equal_on_both(lambda: DataLoader(ImageFolder(folder, CenterCrop(8)), 12, num_workers=1))
    assert 0 < counts["gpu"] < counts[file_packer.NO_ROOM]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "other",
    [
        Inverted(8),
        transforms.Compose([transforms.Resize((8, 8)), transforms.PILToTensor()]),
        transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]),
    ],
)
@pytest.mark.each_value_once
def test_a_part_whose_transform_needs_pixels_is_done_on_the_cpu(folder, without_kernels, other, loader):
    data = Subset(ConcatDataset([ImageFolder(folder, CenterCrop(8)), ImageFolder(folder, other)]), [0, 13, 14, 2])
    expected, _ = read(LOADERS[loader](data, 4), "cpu")
    found, counts = read(LOADERS[loader](data, 4), "gpu")
    assert found == expected
    assert counts[file_packer.NEEDS_PIXELS] == 2 or isinstance(expected, tuple)


def test_a_part_that_is_tensors_already(folder, without_kernels):
    tensors = TensorDataset(torch.ones(2, 3, 8, 8, dtype=torch.uint8), torch.arange(2))
    data = Subset(ConcatDataset([tensors, ImageFolder(folder, CenterCrop(8))]), [2, 0, 3, 1])
    for kind in LOADERS.values():
        assert read(kind(data, 4), "gpu")[0] == read(kind(data, 4), "cpu")[0]


class Peeking(ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.flip(0), label


class Wrapping:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0].float()


class Doubling(DataLoader):
    def __iter__(self):
        return (images * 2 for images, _ in super().__iter__())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["subclass", "wrapper", "collate_fn", "finish", "loader", "no batches"])
def test_no_code_of_a_users_gets_anything_but_tensors(folder, without_kernels, caplog, where, workers):
    data = ImageFolder(folder, CenterCrop(8))
    make = {
        "subclass": lambda kind: kind(Peeking(folder, CenterCrop(8)), 4, num_workers=workers),
        "wrapper": lambda kind: kind(Wrapping(data), 4, num_workers=workers),
        "collate_fn": lambda kind: kind(data, 4, num_workers=workers, collate_fn=lambda rows: rows[0][0] + rows[1][0]),
        "finish": lambda kind: kind(ImageFolder(folder, Views([CenterCrop(8), Inverted(8)])), 4, num_workers=workers),
        "loader": lambda _: Doubling(data, 4, num_workers=workers),
        "no batches": lambda kind: kind(data, None, num_workers=workers),
    }[where]
    for kind in (Loader, DataLoader):
        caplog.clear()
        assert assert_equal_on_both(functools.partial(make, kind)).total() == 0
        is_recorded = workers and where != "loader" and (where, kind) != ("no batches", Loader)
        assert caplog.text.count("decode='gpu' is not in use, because") == (0 if is_recorded else 1)


def test_the_loader_still_gives_tensors_to_anyone_else(folder, without_kernels):
    data = ImageFolder(folder, CenterCrop(8))
    for loader in (Loader(data, 4, num_workers=2), DataLoader(data, 4, num_workers=2, persistent_workers=True)):
        found, _ = read(loader, "gpu")
        with using("there is no GPU"):
            assert facts([list(loader)]) == found


@pytest.mark.parametrize("method", [extra("spawn"), "forkserver"])
@pytest.mark.slow
def test_workers_that_are_not_forked(folder, without_kernels, method):
    data = ImageFolder(folder, RandomResizedCrop(8))
    expected, _ = read(DataLoader(data, 4, num_workers=1), "cpu")
    assert read(DataLoader(data, 4, num_workers=1, multiprocessing_context=method), "gpu") == (expected, {"gpu": 12})


def test_it_does_not_depend_on_fuse_and_survives_a_copy(folder, without_kernels):
    data = ImageFolder(folder, CenterCrop(8))
    for kind in LOADERS.values():
        assert assert_equal_on_both(lambda kind=kind: kind(data, 4), fuse=False) == {"gpu": 12}
    for copied in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        batches = copied(Prefetcher(Loader(data, 4), "cpu", decode="gpu"))
        list(batches)
        assert batches._source.fusings[0].stats.gpu_images == 12


def test_each_view_has_memory_of_its_own(folder, without_kernels):
    views, _ = next(iter(Prefetcher(Loader(ImageFolder(folder, TRANSFORMS["views"]), 4), "cpu", decode="gpu")))
    assert [view.untyped_storage().nbytes() for view in views] == [view.numel() for view in views]


@pytest.mark.parametrize("cause", ["no GPU", "no Triton", "a kernel that fails", "other pixels"])
def test_without_a_working_backend_the_cpu_does_it_all(folder, monkeypatch, caplog, cause):
    from lit_prefetch.images._backends.triton.backend import TritonBackend

    def fail(*_, **__):
        raise RuntimeError("at 1:2:\nFailed to find C compiler")

    monkeypatch.setattr(gpu, "_started", functools.cache(gpu._started.__wrapped__))
    if cause == "no GPU":
        monkeypatch.delenv("TRITON_INTERPRET")
    elif cause == "no Triton":
        monkeypatch.setitem(sys.modules, TritonBackend.__module__, None)
    else:
        monkeypatch.setattr(TritonBackend, "launch", fail if cause == "a kernel that fails" else lambda *_, **__: None)
    assert assert_equal_on_both(lambda: Loader(ImageFolder(folder, CenterCrop(8)), 4), epochs=2).total() == 0
    (message,) = caplog.messages
    words = {"no GPU": "no NVIDIA GPU", "no Triton": "ModuleNotFound", "other pixels": "pixels of Pillow"}
    assert words.get(cause, "(RuntimeError: Failed to find C compiler)") in message


@pytest.mark.parametrize("make", [PrefetchCallback, PrefetchDataModule, functools.partial(Prefetcher, [])])
@pytest.mark.parametrize("value", ["cuda", True, None])
def test_a_wrong_value_is_refused(make, value):
    with pytest.raises(ValueError, match="decode must be 'cpu' or 'gpu'"):
        make(decode=value)
