"""Tars, Parquet and tables give the batches that the folder gives."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from torchvision import transforms

from lit_prefetch import DataError, Loader, PrefetchDataModule, diagnose, samplers
from lit_prefetch.datasets import (
    ImageFolder,
    ImageTable,
    ParquetImages,
    ParquetRecords,
    TarImages,
    TarRecords,
)
from lit_prefetch.datasets._parquet import shard as parquet
from lit_prefetch.datasets._tar import shard as tar_shard
from lit_prefetch.images import RandomResizedCrop
from tests.datasets.formats import frame, labelled, tar_of, write_gnu_tar, write_parquet, write_tars
from tests.helpers import plain


def table(folder, ending):
    rows, path = frame(folder), folder / f"labels.{ending}"
    writers = {
        "csv": lambda: rows.to_csv(path),
        "tsv": lambda: rows.to_csv(path, sep="\t", index=False),
        "jsonl": lambda: rows.to_json(path, orient="records", lines=True),
        "parquet": lambda: rows.to_parquet(path),
    }
    writers[ending]()
    return path


def plain_parquet(folder, paths):
    rows = frame(folder).rename(columns={"file": "image", "animal": "label"})
    rows["image"] = rows["image"] if paths else [path.read_bytes() for path, _ in labelled(folder)]
    rows.to_parquet(folder / "rows.parquet", row_group_size=5)
    return folder / "rows.parquet"


COLUMNS = {"path": "file", "label": "animal"}
FORMATS = {
    "braces": lambda f, *a, **k: TarImages(f"{write_tars(f)}/train-{{000..002}}.tar", *a, **k),
    "glob": lambda f, *a, **k: TarImages(f"**/{write_tars(f)}/t*-0?[0-9].tar", *a, label="kind", **k),
    "gzip folder": lambda f, *a, **k: TarImages(
        write_tars(f, ending="tar.gz"), *a, image="jpg", label="json.kind", **k
    ),
    "gnu": lambda f, *a, **k: TarImages([write_gnu_tar(f, "gnu")], *a, **k),
    "pax": lambda f, *a, **k: TarImages(write_gnu_tar(f, "pax"), *a, **k),
    "hugging face": lambda f, *a, **k: ParquetImages(write_parquet(f), *a, **k),
    "binary": lambda f, *a, **k: ParquetImages(plain_parquet(f, False), *a, **k),
    "paths": lambda f, *a, **k: ParquetImages(plain_parquet(f, True), *a, **k),
    "frame": lambda f, *a, **k: ImageTable(frame(f), *a, root=f, **COLUMNS, **k),
    **{
        e: lambda f, *a, e=e, **k: ImageTable(table(f, e), *a, **COLUMNS, **k)
        for e in ("csv", "tsv", "jsonl", "parquet")
    },
}


def epochs(data, **options):
    with Loader(data, 4, sampler=samplers.Weighted(), seed=0, **options) as loader:
        return [plain(list(loader)) for _ in range(2)]


@pytest.mark.parametrize("name", FORMATS)
def test_the_batches_are_the_folders(folder, name):
    crop, pipeline = RandomResizedCrop(8), transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    data = FORMATS[name](folder, crop, cache="1GB")
    assert epochs(data, num_workers=2) == epochs(ImageFolder(folder, crop))
    assert Loader(data).worker_type == "thread"
    assert getattr(data, "classes", ["cat", "dog"]) == ["cat", "dog"]
    data = pickle.loads(pickle.dumps(data))
    data.transform = pipeline
    assert epochs(data, num_workers=1) == epochs(ImageFolder(folder, pipeline))
    data.transform = crop
    assert diagnose.check(PrefetchDataModule(data), progress=False) == []


def test_tar_records_are_webdatasets(folder):
    webdataset = pytest.importorskip("webdataset")
    ours = TarRecords(write_tars(folder))
    theirs = list(webdataset.WebDataset(ours.files, shardshuffle=False).decode())
    assert [{k: v for k, v in s.items() if k != "__local_path__"} for s in theirs] == list(ours)
    assert ours.records_per_file.tolist() == [5, 5, 2]
    assert [TarImages("shards", label=label)[7][1] for label in ("txt", "name", None)] == ["é 7", "dog", -1]


def test_nothing_is_unpickled_or_written_out(tmp_path):
    pickled = pickle.dumps([1])
    members = [("../out.pyd", pickled), ("b.txt", b"b"), ("README", b""), ("._b.txt", b""), ("../out.txt", b"a")]
    subprocess.run(["gzip", tar_of(members)], check=True)
    records = [{k: v for k, v in record.items() if k != "__url__"} for record in TarRecords("one.tar.gz")]
    assert records == [{"__key__": "../out", "pyd": pickled, "txt": "a"}, {"__key__": "b", "txt": "b"}]
    assert not list(tmp_path.parent.glob("**/out.*"))


@pytest.mark.parametrize("kept", [100, 700, 1024, 1100, 2048])
def test_a_cut_off_shard_is_an_error_with_file_and_offset(kept):
    os.truncate(tar_of([("a.txt", b"a" * 400), ("b.txt", b"b" * 400)]), kept)
    with pytest.raises(DataError, match=r"one.tar is cut short.* offset \d+"):
        TarRecords("one.tar")


@pytest.mark.parametrize(
    ("options", "message"), [({"label": "y"}, "has no 'y'"), ({"image": "png"}, "set image to one of")]
)
def test_a_missing_member_is_named(folder, options, message):
    with pytest.raises(DataError, match=f"sample 00 at offset.*{message}"):
        TarImages(write_tars(folder), **options)[0]


def test_an_index_beside_the_shard_saves_the_scan_and_is_never_trusted_blindly(monkeypatch):
    data = TarRecords(tar_of([("a.txt", b"a"), ("b.txt", b"b"), ("c.txt", b"c")]))
    assert data.write_indexes() == [os.path.abspath("one.tar.lpidx")]
    monkeypatch.setenv("LIT_PREFETCH_CACHE", "another")
    with monkeypatch.context() as patch:
        patch.setattr(tar_shard, "scan", None)
        assert list(TarRecords("one.tar")) == list(data)
    tar_of([("b.txt", b"b"), ("a.txt", b"a"), ("c.txt", b"c")])
    with pytest.raises(DataError, match=r"has changed.*lpidx"):
        data[0]
    assert [record["txt"] for record in TarRecords("one.tar")] == ["b", "a", "c"]
    tar_of([("x.txt", b"x")])
    assert TarRecords("one.tar")[0]["txt"] == "x"


def test_a_shuffled_epoch_reads_each_row_group_once(folder, monkeypatch):
    data, reads, real = ParquetImages(write_parquet(folder), RandomResizedCrop(8)), [], parquet.open_parquet
    monkeypatch.setattr(parquet, "open_parquet", lambda *args: reads.append(1) or real(*args))
    assert len(list(Loader(data, 1, True))) == len(list(Loader(pickle.loads(pickle.dumps(data)), 1, True))) == 12
    assert len(reads) == 4


def test_parquet_records_and_errors(folder):
    path = table(folder, "parquet")
    assert list(ParquetRecords(path)) == frame(folder).to_dict("records")
    assert ParquetRecords(path, columns=["animal"])[-1] == {"animal": "dog"}
    with pytest.raises(DataError, match=r"no column 'image'; set image to one of \['file', 'animal'\]"):
        ParquetImages(path)
    assert ParquetImages(path, image="file", label=None)[0][1] == -1
    os.truncate(path, 100)
    with pytest.raises(DataError, match=r"labels.parquet is cut short"):
        ParquetRecords(path)


def rows_of(content, name="t.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = ImageTable(name, **{"path": "id", "label": "kind", **options})
    return [os.path.relpath(data.sample_path(n)) for n in range(len(data))], data.targets.tolist(), data.classes


CLEAN = "id,kind\n007,dog\n8,cat\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        'My labels,,\n,,\n"ID","Kind",\n"007", dog ,\n,,\n8,cat,\n',
        "\ufeffid,kind\n007,dog\n\ufeffid,kind\n8.jpg,cat",
        'note,kind,id\n"two\nlines",dog,007\n"a, b",cat,8\n',
    ],
)
def test_tables_as_spreadsheets_save_them(content):
    assert rows_of(content, suffix=".jpg") == (["007.jpg", "8.jpg"], [1, 0], ["cat", "dog"])


def test_kinds_of_label():
    assert rows_of("id,kind\na,3\nb,1.0\n")[1:] == ([3, 1], [0, 1, 2, 3])
    assert rows_of("id,kind\na,9000000000\nb,-1\n")[1:] == ([1, 0], [-1, 9000000000])
    assert rows_of(CLEAN, classes=["ant", "dog", "cat"])[1] == [1, 2]
    assert rows_of("id,x,y\na,0.5,TRUE\nb,1,0\n", label=["x", "y"])[1:] == ([[0.5, 1], [1, 0]], ["x", "y"])
    assert rows_of(CLEAN, label=None)[1:] == ([-1, -1], [])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"label": "y"}, r"no column 'y'; set label to one of \['id', 'kind'\]"),
        (CLEAN + "9,\n", {}, "line 4: 'kind' is empty"),
        (CLEAN + ",cat\n", {}, "line 4: 'id' is empty"),
        (CLEAN + "9,a, b\n", {}, "line 4.*does not fit"),
        (CLEAN + "kind,id\ncat,9\n", {}, "line 4.*does not fit"),
        (CLEAN + '9,"cat\n10,dog"\n', {}, "line 4.*swallow"),
        (CLEAN + '9,"cat\n', {}, "line 4.*quote"),
        (CLEAN + "1.23E+15,cat\n", {}, "line 4.*rounded"),
        (CLEAN, {"classes": ["dog"]}, "line 3: 'cat' is not among"),
        ("id,kind\na,0.5\n", {}, r"label=\['kind'\]"),
        ("id;kind\na;0,5\n", {"label": ["kind"]}, "line 2.*decimal point"),
        ("id,kind,kind\na,1,2\n", {}, "two columns"),
        ("id,kind\né,1\n".encode("cp1252"), {}, "line 2.*encoding="),
    ],
)
def test_what_is_ambiguous_in_a_table_is_named(content, options, message):
    with pytest.raises(DataError, match=message):
        rows_of(content, **options)


def test_a_flat_folder_is_unlabelled(folder):
    data = ImageFolder(folder / "cat")
    assert (len(data), data.classes, data[0][1]) == (6, [], -1)
    assert np.array_equal(data[5][0], ImageFolder(folder)[5][0])
