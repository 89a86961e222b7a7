"""A changed file is never served stale, and two files never share a cache entry."""

import json
import os
import shutil
import time
from pathlib import Path

import fsspec
import pandas
import pytest

from lit_prefetch import DataError
from lit_prefetch._storage import store
from lit_prefetch._utils.urls import cache_name
from lit_prefetch.datasets import ImageFolder, ImageTable, IndexFile, TarRecords
from tests.datasets.formats import grey, greys_of, keys_of, tar_with
from tests.storage.servers import FileServer

CACHED = {"disk_cache": "10MB"}
SIGNED = "?X-Amz-Expires=600&X-Amz-Signature=abc123"


@pytest.fixture
def server(tmp_path):
    with FileServer(tmp_path) as server:
        yield server


def write_image(name, value):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(grey(value, "BMP"))


def table_of(names, root, **options):
    return ImageTable(pandas.DataFrame({"file": names}), path="file", label=None, root=root, **options)


@pytest.mark.parametrize("checked_at_start", [0, 1024])
@pytest.mark.parametrize("kind", ["folder", "frame", "table", "index", "s3", "no version", "memory"])
def test_a_replaced_image_is_read_again(server, monkeypatch, kind, checked_at_start):
    monkeypatch.setattr(store, "_CHECKED_AT_START", checked_at_start)
    Path("t.csv").write_text("img_path,prompt\ntrain/cat/0.bmp,cat\n")
    Path("i.json").write_text(json.dumps({"index_level": 2, "list": ["t.csv", "t.csv"]}))
    server.headers = {"ETag": None} if kind == "no version" else {}
    make = {
        "folder": lambda: ImageFolder(f"{server.url}/train", **CACHED),
        "table": lambda: ImageTable(f"{server.url}/t.csv", path="img_path", label=None, **CACHED),
        "index": lambda: IndexFile(f"{server.url}/i.json", image_size=4, **CACHED),
        "s3": lambda: table_of(["cat/0.bmp"], "s3://train", storage_options=server.s3_options, **CACHED),
        "memory": lambda: table_of(["0.bmp"], "memory://replaced", **CACHED),
    }.get(kind, lambda: table_of(["train/cat/0.bmp"], server.url, **CACHED))
    for value in (1, 2, 2):
        write_image("train/cat/0.bmp", value)
        fsspec.filesystem("memory").pipe("/replaced/0.bmp", grey(value, "BMP"))
        data = make()
        assert greys_of([data[0]]) == [value]
        server.requests.clear()
        assert greys_of([data[0]]) == [value] and server.requests == []


def test_a_later_job_asks_once_and_downloads_nothing(server, monkeypatch):
    monkeypatch.setattr(store, "_CHECKED_AT_START", 1)
    write_image("a.bmp", 1), write_image("b.bmp", 2)
    greys_of(table_of(["a.bmp", "b.bmp"], server.url, **CACHED))
    server.requests.clear()
    data = table_of(["a.bmp", "b.bmp"], server.url, **CACHED)
    assert greys_of(data) + greys_of(data) == [1, 2, 1, 2]
    assert server.requests == [("HEAD", "/a.bmp"), ("HEAD", "/b.bmp")]


def test_a_sign_in_page_is_not_kept(server):
    write_image("0.bmp", 7)
    server.fault = lambda *_: (200, b"<html>Sign in</html>", {"Content-Type": "text/html"})
    data = table_of(["0.bmp"], server.url, **CACHED)
    with pytest.raises(DataError, match="not an image"):
        data[0]
    server.fault = lambda *_: None
    assert greys_of(data) == greys_of(table_of(["0.bmp"], server.url, **CACHED)) == [7]


def test_a_shard_that_is_replaced_during_a_run_is_an_error(server):
    data = TarRecords(f"{server.url}/{tar_with('ab')}", **CACHED)
    Path("one.tar").write_bytes(Path("one.tar").read_bytes().replace(b"\0b\0\0", b"\0c\0\0"))
    with pytest.raises(DataError, match="has changed"):
        data[1]


def test_urls_that_differ_in_a_hidden_value_share_nothing(server):
    server.headers = {"ETag": None, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    tar_with("a", "train.tar"), tar_with("b", "val.tar")
    found = [keys_of(TarRecords(f"{server.url}/get?key={name}.tar", **CACHED)) for name in ("train", "val")]
    assert found == [["a"], ["b"]]


def test_cache_names():
    urls = ["http://h/a?token=hush1", "http://h/a?token=hush2", "http://me:hush@h/a", "http://you:hush@h/a"]
    urls += ["http://h/a", f"http://h/a{SIGNED}&key=hush1", f"http://h/a{SIGNED}&key=hush2", "http://h/a?sig=hush"]
    names = set(map(cache_name, urls))
    assert len(names) == len(urls)
    assert "hush" not in repr(names)
    assert cache_name(f"http://h/a{SIGNED}") == cache_name(f"http://h/a{SIGNED}4")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("i.csv", '0.png,"a cat, asleep"'),
        ("i.tsv", "0.png\ta cat, asleep"),
        ("i.jsonl", '{"img_path": "0.png", "prompt": "a cat, asleep"}'),
        ("i.json", '{"index_level": 1, "list": [["0.png", "a cat, asleep"]]}'),
    ],
)
def test_a_query_is_no_part_of_the_ending(server, name, text):
    Path(name).write_text(text)
    assert list(IndexFile(f"{server.url}/{name}{SIGNED}")) == [{"img_path": "0.png", "prompt": "a cat, asleep"}]


@pytest.mark.parametrize("query", ["", "?sv=1&sig=hush"])
def test_names_that_mean_something_in_a_url(server, query):
    names = ["a b.bmp", "a%20b.bmp", "no#1.bmp", "what?.bmp", "100%.bmp", "é+&.bmp"]
    for value, name in enumerate(names):
        write_image(f"images/{name}", value)
    Path("images/i.txt").write_text("".join(f"{name},x\n" for name in names), "utf-8")
    assert greys_of(table_of(names, f"{server.url}/images{query}")) == list(range(6))
    assert all(path.endswith(query) for _, path in server.requests)
    assert greys_of(IndexFile(f"{server.url}/images/i.txt", image_size=4)) == list(range(6))


def test_a_folder_is_the_same_on_a_server_and_in_an_archive(server):
    for value, name in enumerate(["sea lion/0", "zebra/50%", "élan/a#b"]):
        write_image(f"train/{name}.bmp", value)
    shutil.make_archive("photos", "zip", ".", "train")
    local = ImageFolder("train")
    for root in (f"{server.url}/train", f"zip://train::{server.url}/photos.zip"):
        data = ImageFolder(root)
        assert (data.classes, greys_of(data), data._hash_of_samples()) == (
            local.classes,
            [0, 1, 2],
            local._hash_of_samples(),
        )


def test_the_entries_of_a_replaced_shard_give_way(server):
    def requests_of_three_epochs(keys):
        data = TarRecords(f"{server.url}/{tar_with(keys, size=100_000)}", disk_cache="2.5MB")
        list(data), list(data)
        server.requests.clear()
        assert keys_of(data) == list(keys)
        return len(server.requests)

    assert requests_of_three_epochs("abcdefghijklmnopqrst") == 0
    for path in Path("cache").rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)
    assert requests_of_three_epochs("ABCDEFGHIJKLMNOPQRST") == 0
