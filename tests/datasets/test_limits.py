"""Input past a limit is refused before it is read, with the option that raises the limit."""

import os
import struct
import tarfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pyarrow
import pytest
from PIL import Image

from lit_prefetch import DataError, Loader, read_image
from lit_prefetch.datasets import (
    ImageFolder,
    ImageTable,
    IndexFile,
    ParquetImages,
    ParquetRecords,
    TarImages,
    TarRecords,
    TFRecordImages,
)
from lit_prefetch.images import RandomResizedCrop
from tests.datasets.formats import tar_of, tar_with, write_rows
from tests.helpers import encode, picture, write_image_records

GIB = 1 << 30


@contextmanager
def refused(message, most_bytes=1 << 20):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def tar_with_a_hole(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    Path("hole.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT))
    return "hole.tar"


def test_a_member():
    os.truncate(tar_with_a_hole("0001.jpg", 6 * GIB), 6 * GIB + 10240)
    data = TarImages("hole.tar", label=None)
    with refused("sample 0001.*limit of 536,870,912; raise max_sample"):
        data[0]
    packed = tar_with("a", "a.tgz", 5000)
    data = TarRecords(packed, max_sample="4kB")
    with refused("max_sample"):
        data[0]
    assert TarRecords(packed, max_sample="5kB")[0]["txt"] == "a" * 5000


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
@pytest.mark.parametrize("size", [10240, 7 * GIB])
def test_a_long_header(kind, size):
    os.truncate(tar_with_a_hole("././@LongLink", 6 * GIB, kind), size)
    with refused("damaged", 64 << 20):
        TarRecords("hole.tar")


def test_a_record():
    with refused("record 0.*raise max_sample", 64 << 20):
        TFRecordImages(write_image_records("records", [1]), max_sample=100)[0]


@pytest.mark.parametrize(
    ("name", "first", "encoding"),
    [
        ("i.txt", "a.jpg,cat", "utf-8"),
        ("i.txt", "a.jpg,cat\n" * 40 + "a.jpg,cat", "utf-8"),
        ("i.txt", "a.jpg,cat", "utf-16"),
        ("i.jsonl", '["a.jpg", "cat"]', "utf-8"),
        ("i.json", "{", "utf-8"),
        ("t.csv", "file,label\na.jpg,cat", "utf-8"),
    ],
    ids=["text", "late", "utf-16", "json lines", "json", "table"],
)
def test_a_line(name, first, encoding):
    Path(name).write_text(f"{first}\n{'x' * 120_000}", encoding)
    os.truncate(name, 6 * GIB)
    with refused("limit of .* raise max_line", 32 << 20):
        if name == "t.csv":
            ImageTable(name, path="file", label="label", max_line="1MB")
        else:
            IndexFile(name, max_line="1MB")


@pytest.mark.parametrize("pattern", ["train-{0..999999999}.tar", "train-{0..99}{0..99}.tar"])
def test_a_shard_range(pattern):
    tar_with("a", "train-0.tar")
    with refused("limit of 1,000 shards; raise max_shards"):
        TarRecords(pattern, max_shards=1000)
    with refused("max_shards"):
        TarRecords("train-{0..999999999}.tar")


def test_a_row_group_by_its_footer():
    path = write_rows("t.parquet", options={"compression": "zstd"}, image=[bytes(1 << 20)] * 1, label=[0])
    for limit in ("max_row_group", "max_sample"):
        with pytest.raises(DataError, match=f"row group 0.*limit of 1,000,000; raise {limit}"):
            ParquetImages(path, **{limit: "1MB"})[0]


def test_a_row_group_that_a_dictionary_makes_large():
    column = pyarrow.DictionaryArray.from_arrays([0] * 40_000, [bytes(100_000)])
    path = write_rows("t.parquet", options={"compression": "zstd", "store_schema": False}, value=column)
    with pytest.raises(DataError, match=r"once unpacked.*raise max_row_group"):
        ParquetRecords(path)[0]


def test_an_icon_that_wraps_a_large_png(monkeypatch):
    png = encode(Image.new("1", (1300, 1300)), "PNG")
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(png), 22) + png
    monkeypatch.setattr(Image, "open", None)
    with refused("1300x1300, past the limit of 1,000,000 pixels"):
        read_image(icon, max_pixels=1_000_000)


@pytest.mark.parametrize("kind", ["folder", "table", "index", "tar", "parquet", "tfrecord"])
@pytest.mark.parametrize("cache", [None, "10MB"])
def test_the_pixels_of_every_dataset(kind, cache):
    jpeg = encode(picture(200, 200))
    os.mkdir("photos")
    Path("photos/a.jpg").write_bytes(jpeg)
    Path("t.csv").write_text("img_path,prompt\nphotos/a.jpg,cat\n")
    make = {
        "folder": lambda **options: ImageFolder("photos", **options),
        "table": lambda **options: ImageTable("t.csv", path="img_path", label=None, **options),
        "index": lambda **options: IndexFile("t.csv", **options),
        "tar": lambda **options: TarImages(tar_of([("a.jpg", jpeg)]), label=None, **options),
        "parquet": lambda **options: ParquetImages(write_rows("t.parquet", image=[jpeg]), label=None, **options),
        "tfrecord": lambda **options: TFRecordImages(
            write_image_records("r", [0], lambda _: picture(200, 200)), **options
        ),
    }[kind]
    assert len(list(Loader(make(transform=RandomResizedCrop(8), cache=cache, max_pixels=40_000), 1))) == 1
    with pytest.raises(DataError, match="limit of 10,000 pixels"):
        list(Loader(make(transform=RandomResizedCrop(8), cache=cache, max_pixels=10_000), 1))
