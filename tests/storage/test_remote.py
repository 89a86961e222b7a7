"""Datasets on an HTTP server and an S3 server that fail in every way."""

import errno
import gzip
import itertools
import os
import threading
from pathlib import Path

import fsspec
import pytest

from lit_prefetch import Loader, PrefetchDataModule, read_image
from lit_prefetch._storage import cache_cleanup, cached_reads, disk_cache, retrying
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets import (
    ImageFolder,
    ImageTable,
    IndexFile,
    ParquetImages,
    TarImages,
    TFRecordImages,
    TFRecords,
)
from lit_prefetch.images import RandomResizedCrop
from tests.datasets.formats import frame, write_parquet, write_tars
from tests.helpers import Recorder, example, framed, plain, run, trainer, write_image_records
from tests.storage.servers import FileServer, s3_server

CROP = RandomResizedCrop(8)
DATASETS = {
    "folder": lambda at, **options: ImageFolder(f"{at}/photos", CROP, **options),
    "tar": lambda at, **options: TarImages(f"{at}/shards/train-*.tar", CROP, **options),
    "tfrecord": lambda at, **options: TFRecordImages(f"{at}/records", CROP, **options),
    "parquet": lambda at, **options: ParquetImages(f"{at}/parquet", CROP, **options),
    "table": lambda at, **options: ImageTable(f"{at}/photos/t.csv", CROP, path="file", label="animal", **options),
    "index": lambda at, **options: IndexFile(f"{at}/photos/t.csv", ("file", "animal"), transform=CROP, **options),
}


@pytest.fixture
def root(folder, monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_PAUSE", 0.001)
    write_tars(folder), write_parquet(folder), frame(folder).to_csv(folder / "t.csv", index=False)
    Path("records").mkdir()
    write_image_records("records/one", range(12))
    Path("records/empty").touch()
    return folder.parent


@pytest.fixture
def server(root):
    with FileServer(root) as server:
        yield server


def epoch(data, **options):
    with Loader(data, 4, **{"shuffle": True, "seed": 0, "num_workers": 2, **options}) as loader:
        return plain(list(loader))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "reset", "short"])
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.each_value_once
def test_transient_errors_change_no_batch(server, name, fault):
    failures = itertools.cycle([fault, None, None, fault, None])
    server.fault = lambda *_: next(failures)
    options = {"max_bad_samples": 9, "worker_type": "process" if fault == 503 else "thread"}
    assert epoch(DATASETS[name](server.url, retries=30), **options) == epoch(DATASETS[name](server.root))


def test_a_stalled_read_is_given_up_and_retries_are_counted(server, capsys):
    class Model(Recorder):
        def training_step(self, batch):
            return None

    data, faults = DATASETS["folder"](server.url, read_timeout=1), ["stall", 429]
    server.fault = lambda *_: faults.pop() if faults else None
    retrying.retried.take()
    trainer(max_epochs=1).fit(Model(), module := PrefetchDataModule(data))
    assert (module.stats["train"].samples, module.stats["train"].retried_reads >= 2) == (12, True)
    assert "made again after a transient error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "message"),
    [(503, "3 tries failed on .*HTTP 503"), (403, "access is denied to"), ("no ranges", "ignores Range")],
)
def test_a_permanent_error_names_the_url_and_the_cause_and_is_no_bad_sample(server, fault, message):
    data = DATASETS["tar"](server.url, retries=2)
    server.fault = lambda *_: fault
    with pytest.raises(StorageError, match=message) as caught:
        epoch(data, max_bad_samples=99)
    assert f"{server.url}/shards/train-" in str(caught.value)
    for name in ("tar", "index") if fault != "no ranges" else ("tar",):
        with pytest.raises(StorageError, match=message):
            DATASETS[name](server.url, retries=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("name", ["folder", "tar", "tfrecord", "table", "index"])
@pytest.mark.each_value_once
def test_a_sample_costs_one_request_and_the_disk_cache_saves_later_ones(server, name, kind):
    data = DATASETS[name](server.url, disk_cache="1GB")
    data._hash_of_samples()
    server.requests.clear()
    first = epoch(data, worker_type=kind)
    assert 0 < len(server.requests) <= 12
    other_job = DATASETS[name](server.url, disk_cache="1GB")
    server.requests.clear()
    assert epoch(other_job, worker_type=kind) == first and server.requests == []


def test_neighbours_are_read_together(server):
    data = DATASETS["tfrecord"](server.url)
    server.requests.clear()
    epoch(data, shuffle=False)
    assert len(server.requests) == 3


@pytest.mark.usefixtures("forked")
def test_a_worker_process_has_all_the_reads_of_a_batch_under_way(server):
    data, together = ImageFolder(f"{server.url}/photos", lambda image: image.size), threading.Barrier(4, timeout=20)
    server.fault = lambda *_: (together.wait(), None)[1]
    assert len(epoch(data, num_workers=1, worker_type="process")) == 3 and not together.broken


@pytest.mark.usefixtures("forked")
def test_the_disk_cache_keeps_its_budget_and_ignores_what_is_damaged(server, tmp_path):
    expected, data = epoch(DATASETS["folder"](server.root)), DATASETS["folder"](server.url, disk_cache="20kB")
    assert epoch(data, worker_type="process") == expected
    entries = list((tmp_path / "cache/reads-v1").glob("*/*/*"))
    assert 0 < sum(entry.stat().st_blocks * 512 for entry in entries) <= 20_000
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:99] + bytes(4))
    assert epoch(data) == expected


def test_the_disk_cache_after_kill_9_and_an_idle_dataset_gives_way(server, tmp_path, monkeypatch):
    code = f"""
import os
from lit_prefetch._storage.store import Store
os.replace = lambda *_: os.kill(os.getpid(), 9)
Store(disk_cache="8200B").read("{server.url}/photos/cat/0.jpg")
"""
    assert run("-c", code, check=False).returncode == -9
    path = "photos/cat/0.jpg"
    assert [Store(disk_cache="8200B").read(f"{server.url}/{path}") for _ in range(2)] == [Path(path).read_bytes()] * 2
    monkeypatch.setattr(cache_cleanup, "_IDLE_SECONDS", -1)
    other, key = cached_reads.ReadCache(8200, "other", lambda group: True), cached_reads.Key("ab", "cd")
    other.put(key, b"new")
    assert other.get(key) == b"new" and not (tmp_path / "cache/reads-v1/records").exists()


def numbers(*values):
    return gzip.compress(framed([example({"n": [value]}) for value in values]), mtime=0)


def test_a_source_that_changed_at_the_same_size_is_read_again_and_no_job_loses_its_file(server):
    Path("n.gz").write_bytes(numbers(1))
    first = [TFRecords(f"{at}/n.gz") for at in (server.url, server.root)]
    Path("n.gz").write_bytes(numbers(2))
    assert [TFRecords(f"{at}/n.gz")[0]["n"] for at in (server.url, server.root)] == [2, 2]
    assert [data[0]["n"] for data in first] == [1, 1]


def test_a_warm_cache_that_is_read_only_and_a_full_one(monkeypatch):
    Path("n.gz").write_bytes(numbers(1))
    TFRecords("n.gz")
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        patch.setattr(disk_cache, "FileLock", None)
        assert TFRecords("n.gz")[0]["n"] == 1

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StorageError, match=r"from source to .*cache/kind.*No space left.*LIT_PREFETCH_CACHE"):
        disk_cache.derived("source", (1, ""), "kind", full)


def test_a_signed_url_is_sent_as_it_is_and_shown_without_its_secret(server, tmp_path):
    signed = "?X-Amz-Signature=hush//hush&v=1"
    Path("list.txt").write_text(f"{server.url}/shards/train-000.tar{signed}")
    Path("index.txt").write_text(f"{server.url}/photos/cat/0.jpg{signed},cat\n{server.url}/gone.jpg{signed},none")
    data, index = TarImages("list.txt", CROP, disk_cache="1GB"), IndexFile("index.txt", image_size=8)
    assert len(epoch(data)) == 2 and index[0]["image"].shape == (3, 8, 8)
    assert all(path.endswith(signed) for _, path in server.requests)
    with pytest.raises(FileNotFoundError) as caught:
        list(Loader(index))
    seen = [caught.value, data.files, data.sample_path(0), Loader(data).state_dict(), list(tmp_path.glob("cache/**/*"))]
    assert "hush" not in repr(seen)
    with_password = ImageFolder(f"{server.url.replace('//', '//me:hush@')}/photos")
    assert "hush" not in with_password.root and len(with_password) == 12 and with_password[0][1] == 0


def test_a_simplecache_glob(server, tmp_path):
    options = {"simplecache": {"cache_storage": str(tmp_path / "simple")}}
    data = TarImages(f"simplecache::{server.url}/shards/*.tar", CROP, storage_options=options)
    assert data.files == [f"simplecache::{server.url}/shards/train-00{n}.tar" for n in range(3)]
    assert epoch(data) == epoch(DATASETS["tar"](server.root))


def test_other_fsspec_stores(root):
    fsspec.filesystem("memory").put(str(root / "photos"), "/here/photos", recursive=True)
    assert epoch(DATASETS["folder"]("memory://here")) == epoch(DATASETS["folder"](root))
    assert read_image("memory://here/photos/cat/0.jpg").shape == (50, 80, 3)


@pytest.mark.slow
def test_s3(root):
    pytest.importorskip("moto")
    with s3_server() as (options, faults):
        s3 = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        s3.mkdir("bucket")
        for name in ("photos", "shards", "records", "parquet"):
            s3.put(f"{root}/{name}", f"bucket/{name}", recursive=True)
        for marker in ("photos/", "photos/cat/", "photos/dog_$folder$"):
            s3.call_s3("put_object", Bucket="bucket", Key=marker)
        for name, make in DATASETS.items():
            faults[:] = [503, 500]
            data = make("s3://bucket", storage_options=options)
            faults[:] = [503]
            assert epoch(data, worker_type="process" if name == "tar" else "thread") == epoch(make(root)), name
            assert "dummy-secret" not in repr(Loader(data).state_dict())
        assert len(DATASETS["tar"]("s3://bucket", storage_options=options).write_indexes()) == 3
        assert s3.exists("bucket/shards/train-000.tar.lpidx")
        faults[:] = [403] * 9
        with pytest.raises(StorageError, match=r"access is denied to s3://bucket/photos/t\.csv"):
            DATASETS["index"]("s3://bucket", storage_options=options)
