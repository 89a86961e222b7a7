"""Large row groups, and files that change while they are read."""

import datetime
import os
import threading

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from lit_prefetch import DataError, Loader, samplers
from lit_prefetch.datasets import ParquetImages, ParquetRecords
from lit_prefetch.datasets._parquet import groups, shard
from tests.datasets.formats import grey, greys_of, write_rows
from tests.storage.servers import FileServer


@pytest.fixture
def server(tmp_path):
    with FileServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("place", ["local", "same times", "http", "s3"])
def test_a_file_that_is_replaced_gives_no_mixed_rows(server, place):
    def write(order):
        rows = {"image": [grey(n, "BMP") for n in order], "label": list(order)}
        write_rows("bucket/t.parquet", 4, options={"compression": "none"}, **rows)

    write(range(8))
    times = os.stat("bucket/t.parquet")
    path = {"http": f"{server.url}/", "s3": "s3://"}.get(place, "") + "bucket/t.parquet"
    options = {"storage_options": server.s3_options} if place == "s3" else {}
    images, records = ParquetImages(path, **options), ParquetRecords(path, **options)
    first = [(greys_of([images[n]]), records[n]["label"]) for n in range(4)]
    write(range(7, -1, -1))
    if place == "same times":
        os.utime("bucket/t.parquet", ns=(times.st_atime_ns, times.st_mtime_ns))
    for data in (images, records):
        with pytest.raises(DataError, match="has changed"):
            data[4]
    assert [(greys_of([images[n]]), records[n]["label"]) for n in range(4)] == first
    assert greys_of(ParquetImages(path, **options)) == list(range(7, -1, -1))


def test_rows_are_the_same_in_any_size_of_batch(monkeypatch):
    monkeypatch.setattr(shard, "BATCH_BYTES", 200)
    monkeypatch.setattr("lit_prefetch.datasets._parquet.rows.BATCH_BYTES", 500)
    columns = {
        "kind": pandas.Categorical([f"kind {n // 7}" for n in range(300)]),
        "tokens": [list(range(n % 5)) for n in range(300)],
        "about": [{"name": str(n), "day": datetime.date(2020, 1, 1 + n % 9)} for n in range(300)],
    }
    path = write_rows("t.parquet", 200, options={"dictionary_pagesize_limit": 50, "write_batch_size": 10}, **columns)
    assert list(ParquetRecords(path)) == pyarrow.parquet.read_table(path).to_pylist()


def test_large_groups_are_unpacked_one_at_a_time(monkeypatch):
    monkeypatch.setattr(groups, "_BYTES_AT_ONCE", 100)
    monkeypatch.setattr(groups.ParquetShards, "threads_for", lambda *_: 16)  # As a loader's own threads would be.
    at_work, batches = threading.Lock(), shard.ParquetShard.batches

    def alone(*arguments):
        assert at_work.acquire(blocking=False)
        yield from batches(*arguments)
        at_work.release()

    monkeypatch.setattr(shard.ParquetShard, "batches", alone)
    data = ParquetImages(write_rows("t.parquet", 2, image=[grey(n) for n in range(32)]), label=None)
    assert [source for source, _ in data._current_records().many(range(32))] == [grey(n) for n in range(32)]


@pytest.mark.parametrize("kind", [ParquetImages, ParquetRecords])
def test_a_first_batch_of_row_groups_needs_little_of_the_file_and_a_shuffle_says_so(server, monkeypatch, recwarn, kind):
    monkeypatch.setattr(groups, "_FEW_BYTES", 1 << 20)
    noise = np.random.default_rng(0)
    write_rows("t.parquet", 100, image=[grey(0) + noise.bytes(1000) for _ in range(2400)], label=[0] * 2400)
    next(iter(Loader(kind(f"{server.url}/t.parquet"), 64, sampler=samplers.RowGroups(), num_workers=0, seed=0)))
    assert not [warning for warning in recwarn if "row groups" in str(warning.message)]
    assert server.sent < 0.25 * os.path.getsize("t.parquet")
    with pytest.warns(UserWarning, match=r"waits for \d+ of 24 row groups.*RowGroups"):
        next(iter(Loader(kind(f"{server.url}/t.parquet"), 64, shuffle=True, num_workers=0, seed=0)))


def test_row_groups_serves_each_row_once_in_a_new_order_each_epoch():
    data = ParquetRecords([write_rows("a.parquet", 7, id=range(30)), write_rows("b.parquet", 5, id=range(30, 50))])
    loader = Loader(data, 4, sampler=samplers.RowGroups(groups_at_once=2), seed=0)
    first, second = ([number for batch in loader for number in batch["id"].tolist()] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    with pytest.raises(ValueError, match="RowGroups needs Parquet"):
        len(Loader(range(9), sampler=samplers.RowGroups()))
