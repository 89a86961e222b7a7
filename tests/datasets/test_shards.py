"""Names of shards, indexes beside them, and their copies in the cache folder."""

import gzip
import os
import resource
import shutil
import time
import zipfile
from pathlib import Path

import pytest

from lit_prefetch._storage.retrying import StorageError
from lit_prefetch.datasets import IndexFile, ParquetImages, ParquetRecords, TarRecords, TFRecords
from lit_prefetch.datasets._tar import shard as tar_shard
from tests.datasets.formats import grey, greys_of, keys_of, tar_of, tar_with, write_rows
from tests.helpers import write_image_records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["a-{000..001}.tar", "b-{001..000}.tar"], "a-000 a-001 b-001 b-000"),
        ("{a,b{1,2}}.tar", "a b1 b2"),
        ("{8..10}.tar", "8 9 10"),
        ("{098..100}.tar", "098 099 100"),
        ("{0..4..2}.tar", "0 2 4"),
        ("{09..101}.tar", " ".join(f"{n:02}" for n in range(9, 102))),
        ("a{1.tar", "a{1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_braces(files, names):
    for name in names.split():
        tar_with([name], f"{name}.tar")
    assert keys_of(TarRecords(files)) == names.split()


def test_brackets_in_a_folder_are_no_pattern(monkeypatch, tmp_path):
    tar_with("a", "photos [2024]/train-0.tar"), tar_with("b", "photos [2024]/train-1.tar")
    monkeypatch.chdir("photos [2024]")
    Path("all.txt").write_text("train-[01].tar\n")
    for files in ("train-*.tar", tmp_path / "photos [2024]/train-?.tar", ".", "all.txt"):
        assert keys_of(TarRecords(files)) == ["a", "b"]


@pytest.mark.parametrize("prefix", ["", "file://", "http://127.0.0.1"])
def test_sources_joined_as_in_webdataset_are_refused(prefix, tmp_path):
    with pytest.raises(ValueError, match="pass them as a list"):
        TarRecords(f"{prefix}{tmp_path}/a{{0..1}}.tar::{prefix}{tmp_path}/b{{0..1}}.tar")


def test_shards_in_two_archives(tmp_path):
    for key in "ab":
        with zipfile.ZipFile(f"{key}.zip", "w") as archive:
            archive.write(tar_with(key), "data.tar")
    assert keys_of(TarRecords([f"zip://data.tar::{tmp_path}/a.zip", f"zip://*.tar::{tmp_path}/b.zip"])) == ["a", "b"]


@pytest.mark.parametrize("kind", [TarRecords, TFRecords, ParquetRecords])
def test_an_empty_a_repeated_and_a_missing_shard(kind):
    write = {
        TarRecords: lambda name, count: tar_with("ab"[:count], name),
        TFRecords: lambda name, count: write_image_records(name, range(count)),
        ParquetRecords: lambda name, count: write_rows(name, id=list(range(count))),
    }[kind]
    write("s-0", 2), write("s-1", 0), os.symlink("s-0", "link")
    with pytest.warns(UserWarning, match="no sample in .*s-1"):
        assert len(kind("s-{0..1}")) == 2
    with pytest.warns(UserWarning, match="s-0.* more than once"):
        assert len(kind(["s-0", "link"])) == 4
    with pytest.raises(FileNotFoundError, match="s-2"):
        kind("s-{0..2..2}")


def test_a_gzip_shard_that_is_padded_with_zeros():
    os.truncate(tar_with("ab", "a.tgz"), 10240)
    assert keys_of(TarRecords("a.tgz")) == ["a", "b"]


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(("before", "after"), [("ab", "abcd"), ("abcd", "cabd"), ("abcd", "acbd")])
def test_a_stale_index_is_ignored(before, after, moved):
    TarRecords(tar_with(before)).write_indexes()
    if moved:
        os.rename("one.tar.lpidx", "two.tar.lpidx")
    assert keys_of(TarRecords(tar_with(after, "two.tar" if moved else "one.tar"))) == list(after)


def test_an_index_goes_along_with_a_copy_of_its_shard(monkeypatch):
    TarRecords(tar_of([("a.txt", b"a"), ("README", b"last")])).write_indexes()
    shutil.copy("one.tar", "two.tar"), shutil.copy("one.tar.lpidx", "two.tar.lpidx")
    monkeypatch.setattr(tar_shard, "scan", None)
    assert keys_of(TarRecords("two.tar")) == ["a"]


def test_a_full_disk_leaves_no_part_of_an_index():
    os.mkdir("data")
    os.remove(write_image_records("data/train-0", range(64)) + ".idx")
    data, limits = TFRecords("data/train-*"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            data.write_indexes()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("data") == ["train-0"]
    Path("data/train-0.idx.partial").write_text("0 1")  # As an earlier release left it.
    assert len(TFRecords("data/train-*")) == 64


def cached_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


def read_every_kind():
    records = [keys_of(TarRecords("a.tgz")), len(TFRecords("records.gz")), list(IndexFile("wide.txt"))]
    return [
        *records,
        list(IndexFile("i.jsonl")),
        greys_of(ParquetImages("t.parquet")),
        list(ParquetRecords("t.parquet")),
    ]


DAMAGES = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "one byte": lambda data: data[:-20] + data[-20:].replace(data[-20:-19], b"~", 1),
}


@pytest.mark.parametrize(
    ("damage", "checks"),
    [*((name, "kept") for name in DAMAGES), ("empty", "damaged"), ("empty", "none"), ("half", "none")],
)
def test_a_damaged_cache_file_is_built_again(damage, checks):
    """An earlier release wrote no checks."""
    tar_with("abcd", "a.tgz", 20_000)
    Path("records.gz").write_bytes(gzip.compress(Path(write_image_records("records", [1, 1])).read_bytes()))
    Path("wide.txt").write_text("a.jpg,cat\nb.jpg,dog\n", "utf-16")
    Path("i.jsonl").write_text('["a.jpg", "cat"]\n["b.jpg", "dog"]')
    write_rows("t.parquet", image=[grey(1), grey(2)], label=[0, 1])
    expected = read_every_kind()
    for path in cached_files():
        if path.suffix == ".check" and checks == "none":
            path.unlink()
        elif path.suffix != ".check" or checks == "damaged":
            path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert read_every_kind() == expected


def date_back(days):
    then = time.time() - days * 24 * 3600
    for path in Path("cache").rglob("*"):
        os.utime(path, (then, then))


def copies():
    return len(list(Path("cache").glob("inflated-v1/*/" + "?" * 16)))


def test_unused_copies_go():
    TarRecords(tar_with("x", "gone.tgz")), TarRecords(tar_with("y", "used.tgz"))
    Path("cache/notes").write_text("not ours")
    for _ in range(4):
        date_back(90)
        TarRecords("used.tgz"), TarRecords(tar_with("a", "a.tgz"))
        assert copies() == 2
    assert Path("cache/notes").exists()


def test_a_running_job_keeps_its_copy_of_an_earlier_version(monkeypatch):
    running = TarRecords(tar_with("a", "a.tgz"))
    date_back(3)
    with monkeypatch.context() as patch:
        patch.setattr("lit_prefetch._storage.store._NOTE_USE_SECONDS", -1)
        running._TarRecords__shards.store.record_use()
    TarRecords(tar_with("b", "a.tgz"))
    assert keys_of(running) == ["a"]
    shutil.rmtree("cache")
    with pytest.raises(StorageError, match="removed from the cache"):
        running[0]
