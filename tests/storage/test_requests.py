"""Which errors are retried, what a sample costs, and what a process holds."""

import asyncio
import contextlib
import gc
import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import pandas
import pytest
from torch.utils.data import ConcatDataset

from lit_prefetch import DataError, Loader
from lit_prefetch._adapters import fsspec_internals
from lit_prefetch._storage import retrying
from lit_prefetch._storage.retrying import StorageError
from lit_prefetch._storage.store import Store
from lit_prefetch._utils.urls import secrets_in, shown
from lit_prefetch.datasets import ImageTable, ParquetRecords, TarRecords
from tests.datasets.formats import grey, greys_of, keys_of, tar_with
from tests.helpers import ROOT, python_path
from tests.storage.servers import FileServer


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_PAUSE", 0.001)
    os.mkdir("bucket")
    Path("bucket/file").write_bytes(b"content")
    with FileServer(tmp_path) as server:
        yield server


def fail_with(server, *faults):
    left = list(faults)
    server.requests.clear()
    server.fault = lambda *_: left.pop(0) if left else None


def read(server, protocol, **options):
    if protocol == "s3":
        return Store(server.s3_options, **options).read("s3://bucket/file")
    return Store(**options).read(f"{server.url}/bucket/file")


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


def test_a_short_answer_with_no_length_is_retried_and_not_kept(server):
    url = f"{server.url}/{tar_with('a', size=5000)}"
    data = TarRecords(url, disk_cache="1MB")
    fail_with(server, "short, with no length")
    assert data[0]["txt"] == TarRecords(url, disk_cache="1MB")[0]["txt"] == "a" * 5000


@pytest.mark.parametrize(
    ("protocol", "fault"), [("s3", s3_error(400, "RequestTimeout")), ("s3", "short"), ("http", 408), ("http", 504)]
)
def test_a_transient_error_is_retried(server, protocol, fault):
    fail_with(server, fault)
    assert read(server, protocol) == b"content"
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("protocol", "fault"),
    [("s3", s3_error(400, "ExpiredToken")), ("s3", s3_error(501, "NotImplemented")), ("http", 400), ("http", 501)],
)
def test_a_permanent_error_is_not(server, protocol, fault):
    fail_with(server, fault)
    with pytest.raises(StorageError, match="cannot read"):
        read(server, protocol)
    assert len(server.requests) == 1


@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after(server, monkeypatch, protocol, as_date):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    fail_with(server, (429, b"", {"Retry-After": formatdate(time.time() + 300, usegmt=True) if as_date else 300}))
    assert read(server, protocol, retries=1) == b"content"
    assert max(pauses) == pytest.approx(300, abs=60)
    fail_with(server, (503, b"", {"Retry-After": 86400}))
    with pytest.raises(StorageError, match="asks for a wait of 86400 s"):
        read(server, protocol)


def test_a_refused_head_is_not_followed_by_a_get_at_once(server):
    fail_with(server, 429)
    assert Store().version(f"{server.url}/bucket/file").size == 7
    assert [method for method, _ in server.requests] == ["HEAD", "HEAD"]


def test_a_url_that_is_signed_for_get_alone(server):
    server.fault = lambda method, _: 403 if method == "HEAD" else None
    Path("empty").touch()
    assert [Store().version(f"{server.url}/{name}").size for name in ("bucket/file", "empty")] == [7, 0]


class Forbidding(fsspec.AbstractFileSystem):
    protocol = "forbidding"
    tries = 0

    def cat_file(self, path, **_):
        Forbidding.tries += 1
        raise OSError(f"Forbidden: {path}\nno access")  # As gcsfs raises it.


def test_what_gcs_forbids_is_not_retried():
    fsspec.register_implementation("forbidding", Forbidding, clobber=True)
    with pytest.raises(StorageError, match=r"(?s)access is denied.*storage_options$"):
        Store(retries=5).read("forbidding://bucket/file")
    assert Forbidding.tries == 1


def test_shards_in_a_bucket_that_may_not_be_listed(server):
    tar_with("ab", "bucket/train-0.tar"), tar_with("cd", "bucket/train-1.tar")
    server.fault = lambda _, path: None if path.endswith(".tar") else s3_error(403, "AccessDenied")
    assert keys_of(TarRecords("s3://bucket/train-{0..1}.tar", storage_options=server.s3_options)) == list("abcd")


def test_an_image_on_s3_costs_one_request(server):
    Path("bucket/0.png").write_bytes(grey(5))
    frame = pandas.DataFrame({"file": ["0.png"]})
    data = ImageTable(frame, path="file", label=None, root="s3://bucket", storage_options=server.s3_options)
    assert greys_of(data) == [5]
    assert server.requests == [("GET", "/bucket/0.png")]


def test_a_table_that_s3_stores_compressed(server):
    Path("bucket/t.csv").write_bytes(gzip.compress(b"file\n0.png\n"))
    server.headers = {"Content-Encoding": "gzip"}
    with pytest.raises(DataError, match="gzip"):
        ImageTable("s3://bucket/t.csv", path="file", label=None, storage_options=server.s3_options)
    assert len(ImageTable(f"{server.url}/bucket/t.csv", path="file", label=None)) == 1


def test_a_sample_on_the_hub_costs_its_size_and_a_later_job_nothing(server):
    """The real `HfFileSystem`, against a server that answers as the Hub does."""
    pytest.importorskip("huggingface_hub")
    folder = "datasets/me/data/resolve/main"
    size = os.path.getsize(tar_with("abcdefghij", f"{folder}/a.tar", 50_000))
    listing = json.dumps([{"type": "file", "path": "a.tar", "size": size, "oid": "0" * 40}]).encode()

    def hub(_, path):
        if path.startswith("/api/"):
            return 200, listing if "/tree/" in path else b'{"id": "me/data"}', {"Content-Type": "application/json"}

    def job():
        options = {"endpoint": server.url, "token": False}
        data = TarRecords("hf://datasets/me/data/a.tar", storage_options=options, disk_cache="10MB")
        server.requests.clear()
        before = server.sent
        assert data[3]["txt"] == "d" * 50_000
        return len(server.requests), server.sent - before

    server.fault = hub
    assert job() == (1, 50_512)
    before = server.sent
    assert job() == (0, 0)
    assert server.sent - before < 1000


def test_a_row_group_on_the_hub_costs_no_call_of_its_api_and_a_change_is_noticed(server):
    pytest.importorskip("huggingface_hub")
    os.makedirs(folder := "datasets/me/data/resolve/main")
    pandas.DataFrame({"x": range(40)}).to_parquet(f"{folder}/a.parquet", row_group_size=2)
    entry = {"type": "file", "path": "a.parquet", "size": os.path.getsize(f"{folder}/a.parquet"), "oid": "0" * 40}

    def hub(_, path):
        if path.startswith("/api/"):
            is_listing = "/tree/" in path or "/paths-info/" in path
            return 200, json.dumps([entry] if is_listing else {"id": "me/data"}).encode()

    server.fault, server.headers = hub, {"ETag": entry["oid"]}
    rows = ParquetRecords("hf://datasets/me/data/a.parquet", storage_options={"endpoint": server.url, "token": False})
    server.requests.clear()
    assert [rows[index]["x"] for index in range(30)] == list(range(30))
    assert [path for _, path in server.requests if path.startswith("/api/")] == []
    entry["oid"] = server.headers["ETag"] = "1" * 40
    with pytest.raises(StorageError, match="has changed"):
        rows[39]


def test_the_wait_of_a_ratelimit_header_is_kept(server, monkeypatch):
    pauses, faults = [], [(429, b"", {"RateLimit": '"pages";r=7;t=200, "api";r=0;t=55'})]
    sleep = asyncio.sleep
    monkeypatch.setattr(retrying.asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    server.fault = lambda *_: faults.pop() if faults else None
    assert Store().read(f"{server.url}/bucket/file") == b"content"
    assert 55 in pauses


def test_the_timeout_is_for_each_page_of_a_listing(server):
    pytest.importorskip("s3fs")
    stalls = ["stall"]

    def pages(_, path):
        page = int(parse_qs(urlsplit(path).query).get("continuation-token", ["0"])[0])
        if page == 0 and stalls:
            return stalls.pop()
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page + 1}</NextContinuationToken>"
        contents = f"<Contents><Key>photos/{page}.jpg</Key><Size>1</Size><ETag>e</ETag></Contents>"
        return 200, f"<ListBucketResult>{more if page < 7 else ''}{contents}</ListBucketResult>".encode()

    server.fault, server.latency = pages, 0.1
    listing = Store(server.s3_options, read_timeout=0.6).list("s3://bucket/photos")
    assert [entry.name for entry in listing] == [f"{page}.jpg" for page in range(8)]


def test_a_token_in_place_of_a_users_name_is_sent_and_never_shown(server):
    url = server.url.replace("://", "://s3cr3t-token@")
    assert len(TarRecords(f"{url}/{tar_with('ab')}")) == 2
    with pytest.raises(FileNotFoundError) as raised:
        TarRecords(f"{url}/missing.tar")
    assert "s3cr3t" not in str(raised.value)
    assert secrets_in(url) == ["s3cr3t-token"]
    assert shown("abfs://container@account/a") == "abfs://container@account/a"


def test_datasets_share_their_connections(server):
    url = f"{server.url}/{tar_with('ab')}"
    data = ConcatDataset([TarRecords(url) for _ in range(70)])
    server.latency = 0.05
    assert len(list(Loader(data, 140, num_workers=0))) == 1
    assert 1 < len(server.connections) <= 64


def test_many_hosts_keep_few_connections(tmp_path, monkeypatch):
    monkeypatch.setattr(fsspec_internals, "MAX_CONNECTIONS", 8)
    Path("0.png").write_bytes(grey(5))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(FileServer(tmp_path)) for _ in range(30)]
        frame = pandas.DataFrame({"file": [f"{server.url}/0.png" for server in servers]})
        assert greys_of(ImageTable(frame, path="file", label=None)) == [5] * 30
        assert sum(len(server.connections) for server in servers) <= 10


@pytest.mark.parametrize("workers", [0, 2])
def test_the_reads_of_abandoned_passes_are_freed(server, workers):
    data = TarRecords(f"{server.url}/{tar_with([f'{n:04}' for n in range(160)], size=1 << 16)}")
    tracemalloc.start()
    with Loader(data, 4, shuffle=True, num_workers=workers, worker_type="thread", seed=0) as loader:
        for _ in range(20):
            next(iter(loader))
    del loader
    gc.collect()
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/servers.py")])
    tracemalloc.stop()
    assert sum(trace.size for trace in ours.traces if trace.size > 1 << 17) < 3 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "kind"), [("indexing", "thread"), ("reading", "thread"), ("reading", "process")])
def test_ctrl_c_ends_a_process_whose_server_has_stopped(server, stage, kind):
    tar_with("abcdefgh", "0.tar"), tar_with("ijklmnop", "1.tar")
    code = f"""
from lit_prefetch import Loader
from lit_prefetch.datasets import TarRecords
data = TarRecords("{server.url}/{{0,1}}.tar")
open("indexed", "w")
list(Loader(data, batch_size=1, num_workers=8, worker_type="{kind}"))
"""
    stalled = threading.Event()
    server.fault = lambda *_: (stalled.set(), "stall")[1] if stage == "indexing" or os.path.exists("indexed") else None
    environment = {**os.environ, **python_path(ROOT)}
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
