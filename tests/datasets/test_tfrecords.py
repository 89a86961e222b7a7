import gzip
import hashlib
import json
import os
import struct
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_prefetch import DataError, Loader
from lit_prefetch._storage.store import Store
from lit_prefetch.datasets import TFRecordImages, TFRecords
from lit_prefetch.datasets._tfrecord.payloads import TFRecordShards
from lit_prefetch.datasets._tfrecord.shard import TFRecordShard, read_dali_index
from lit_prefetch.images import CenterCrop
from tests.helpers import encode, example, framed, masked_crc, picture, write_image_records

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
values = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
    st.lists(st.floats(width=32, allow_nan=False), max_size=5),
    st.lists(st.binary(max_size=200), max_size=3),
)
features = st.dictionaries(st.text(max_size=8), values, max_size=4)


def write(name, data):
    Path(name).write_bytes(data)
    return str(name)


def numbered(name, numbers):
    return write(name, framed([example({"n": [number]}) for number in numbers]))


def numbers(data):
    return [int(record["n"][0]) for record in data]


def payloads_of(path):
    shards = TFRecordShards(Store(), path, 1 << 30, 1 << 30, 1)
    return [bytes(payload) for number in range(len(shards)) for payload in shards.payloads([number])]


def test_the_framing_of_abc():
    assert payloads_of(write("r", bytes.fromhex("0300000000000000 b099490e 616263 6e57f121"))) == [b"abc"]


@seeded
@given(st.lists(features, max_size=5), st.sampled_from([bytes, gzip.compress, zlib.compress]))
def test_any_examples_read_back(records, compress):
    with tempfile.NamedTemporaryFile() as file:
        data = TFRecords(write(file.name, compress(framed(list(map(example, records))))))
        assert [{name: list(found) for name, found in record.items()} for record in data] == records


@seeded
@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.data())
def test_any_damage_or_cut_is_an_error_with_file_and_offset(payloads, choice):
    data = bytearray(framed(payloads))
    at = choice.draw(st.integers(0, len(data) - 1))
    if choice.draw(st.booleans()) and at not in np.cumsum([0] + [len(payload) + 16 for payload in payloads]):
        del data[at:]
    else:
        data[at] ^= choice.draw(st.integers(1, 255))
    with tempfile.NamedTemporaryFile() as file, pytest.raises(DataError, match=rf"{file.name}.* offset \d"):
        payloads_of(write(file.name, data))


def test_a_sequence_example():
    (record,) = TFRecords(write("r", framed([example({"id": [3]}, {"words": [[b"a"], [b"b", b"c"]], "id": [[1.5]]})])))
    assert (record["id"].tolist(), record["words"]) == ([3], [[b"a"], [b"b", b"c"]])
    assert record["feature_lists/id"][0].dtype == np.float32


def test_an_absurd_length_a_bomb_and_a_cut_archive_are_refused():
    length = struct.pack("<Q", 1 << 60)
    with pytest.raises(DataError, match=r"offset 0.*length"):
        TFRecords(write("long", length + masked_crc(length) + b"data"))
    archive = gzip.compress(framed([bytes(5_000_000)]))
    with pytest.raises(DataError, match="max_inflated"):
        TFRecords(write("bomb", archive), max_inflated="1MB")
    assert len(TFRecords(write("joined", archive * 2))) == 2
    with pytest.raises(DataError, match="cut short"):
        TFRecords(write("cut", archive[:-9]))


def test_a_plain_file_that_starts_like_gzip():
    assert payloads_of(write("r", framed([bytes(0x8B1F)]))) == [bytes(0x8B1F)]


def test_ways_to_name_files_and_each_record_once_on_ranks():
    os.mkdir("shards")
    paths = [numbered(f"shards/{n}", part) for n, part in enumerate([range(3), range(3, 13), []])]
    fsspec.filesystem("memory").put("shards", "/shards", recursive=True)
    listed = write("shards.txt", b"shards/0\r\n\r\nshards/[12]\r\n")
    for files in (paths, "shards/*", Path("shards"), listed, "memory://shards/*"):
        assert numbers(TFRecords(files)) == list(range(13))
    for files, count in ((paths, 13), (paths[0], 3)):
        ranks = [Loader(TFRecords(files), 2, True, rank=rank, world_size=2) for rank in (0, 1)]
        assert sorted(int(n) for rank in ranks for batch in rank for n in batch["n"]) == list(range(count))
    with pytest.raises(FileNotFoundError, match="typo"):
        TFRecords("typo-*")


def test_the_index_is_built_once_even_in_a_race_and_again_after_a_change(monkeypatch, tmp_path):
    os.mkdir("data")
    path, scans, scan = numbered("data/r", [1, 300]), [], TFRecordShard._scan
    monkeypatch.setattr(TFRecordShard, "_scan", lambda shard: scans.append(1) or scan(shard))
    with ThreadPoolExecutor(6) as pool:
        assert list(map(numbers, pool.map(TFRecords, [path] * 6))) == [[1, 300]] * 6
    assert len(scans) == 1 and os.listdir("data") == ["r"]
    times = os.stat(path)
    numbered(path, [300, 1])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert numbers(TFRecords(path)) == [300, 1]
    cached = max((tmp_path / "cache").glob("tfrecord-index-v1/*/" + "?" * 16), key=os.path.getmtime)
    assert cached.read_bytes()[:-4] == b"LPIX\x01\0\0\0" + struct.pack("<3q", 0, 31, 61)
    cached.write_bytes(cached.read_bytes()[:-9])
    assert numbers(TFRecords(path)) == [300, 1] and len(scans) == 3
    monkeypatch.setenv("LIT_PREFETCH_CACHE", "/dev/null/unwritable")
    assert numbers(TFRecords(path)) == [300, 1]


def test_a_dali_index_is_used_only_if_it_matches(tmp_path):
    path = write_image_records("r", range(4))
    assert len(TFRecords(path)) == 4 and not (tmp_path / "cache").exists()
    for stale in ("0 20\n", f"0 {os.path.getsize(path)}\n", "junk"):
        write("r.idx", stale.encode())
        assert TFRecordImages(path).targets.tolist() == [0, 1, 2, 3]


def test_images_labels_and_keys():
    path = write_image_records("r", [1, 2, 3])
    loader = Loader(TFRecordImages(path, CenterCrop(8), 1, cache="1MB"), 3, num_workers=2)
    ((images, labels),), (again,) = loader, loader
    assert loader.worker_type == "thread" and images.shape == (3, 3, 8, 8) and labels.tolist() == [0, 1, 2]
    assert torch.equal(again[0], images) and torch.equal(again[1], labels)
    with pytest.raises(DataError, match="no 'label'; set label_key to one of image/class/label, image/encoded"):
        TFRecordImages(path, label_key="label")[0]
    with pytest.raises(DataError, match="label_offset=2"):
        TFRecordImages(path, label_offset=2)[0]


def test_records_without_a_label():
    Path("r").write_bytes(framed([example({"image/encoded": [encode(picture())]})] * 2))
    data = TFRecordImages("r", CenterCrop(8), label_key=None)
    assert next(iter(Loader(data, 2)))[1].tolist() == data.targets.tolist() == [-1, -1]


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(ImportError, match="tfrecord"):
        TFRecords("r")


def test_real_files_match_tensorflow(real_data):
    kinds = {"bytes_list": "bytes", "int64_list": "int64", "float_list": "float32"}
    for name, facts in json.loads((real_data / "EXPECTED_TFRECORDS.json").read_text()).items():
        data = TFRecords(real_data / name)
        records, payloads = list(data), b"".join(payloads_of(real_data / name))
        assert (len(records), hashlib.sha256(payloads).hexdigest()) == (facts["records"], facts["payload_sha256"])
        if "features" in facts:
            found = {key: str(getattr(value, "dtype", "bytes")) for key, value in records[0].items()}
            assert found == {key: kinds[kind] for key, kind in facts["features"].items()}, name
        if facts.get("labels"):
            assert [record[facts["label_key"]][0] for record in records] == facts["labels"]
        if facts.get("shapes"):
            key = "image" if "image" in facts["features"] else "image/encoded"
            images = [
                image for image, _ in TFRecordImages(real_data / name, image_key=key, label_key=facts["label_key"])
            ]
            assert [[*image.shape[1:], 3] for image in images] == facts["shapes"]
            assert facts["pixel_sums"] in (None, [int(image.sum()) for image in images])
    edges = read_dali_index((real_data / "tfrecord/dali_idx/train.idx").read_bytes())
    assert (len(edges), edges[1], edges[-1]) == (48, 171_504, 12_078_679)
