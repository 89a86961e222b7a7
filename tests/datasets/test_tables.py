"""``ImageTable`` and ``IndexFile`` read a delimited file alike, wherever its blocks end."""

import csv
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_prefetch import DataError
from lit_prefetch.datasets import ImageTable, IndexFile
from lit_prefetch.datasets._table import delimited, index_tree

pytestmark = pytest.mark.filterwarnings("ignore:the column")


def write_csv(rows, name="t.csv", **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def read_by_both(name, label="text"):
    table = ImageTable(name, path="file", label=label)
    rows = [(os.path.relpath(table.sample_path(n)), table.classes[table.targets[n]]) for n in range(len(table))]
    assert [(record["file"], record[label]) for record in IndexFile(name, ("file", label))] == rows
    return rows


@pytest.mark.parametrize(
    "text", ['he said, "hi". ' * 12_000 + "End", "A cat.\nAsleep, on a sofa.", "line\n" * 500 + "end"], ids=len
)
def test_long_cells_and_line_breaks(text):
    rows = [("a.jpg", text), ("b.jpg", "dog")]
    limit = csv.field_size_limit()
    assert read_by_both(write_csv([("file", "text"), *rows])) == rows
    assert read_by_both(write_csv([("mask", "file", "text"), (text, "a.jpg", "cat")])) == [("a.jpg", "cat")]
    assert csv.field_size_limit() == limit


def test_the_exact_name_comes_first():
    assert read_by_both(write_csv([("file", "Label", "label"), ("a.jpg", "no", "yes")]), "label") == [("a.jpg", "yes")]


def test_typed_quotes_belong_to_their_value():
    Path("t.tsv").write_text('file\ttext\na.jpg\t"Hello" sign\n"b.jpg"\t"Bye" sign\n')
    assert read_by_both("t.tsv") == [("a.jpg", '"Hello" sign'), ("b.jpg", '"Bye" sign')]


TEXTS = st.text(st.sampled_from('ab ,;"\n\té'), max_size=6).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1), st.sampled_from(",;\t"), st.booleans(), st.integers(1, 80))
@settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_what_csv_writes_is_read_back_at_any_block_size(monkeypatch, texts, delimiter, quotes_all, block):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block)
    rows = [(note, f"{number}.jpg", text) for number, (note, text) in enumerate(texts)]
    name = write_csv([("note", "file", "text"), *rows], delimiter=delimiter, quoting=int(quotes_all))
    assert read_by_both(name) == [row[1:] for row in rows]


def test_an_error_in_a_late_block_has_its_line(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 50)
    rows = [("file", "text"), ("a.jpg", "two\nlines"), *[("b.jpg", "dog")] * 40]
    with pytest.raises(DataError, match="line 44: 'text' is empty"):
        ImageTable(write_csv([*rows, ("c.jpg", "")]), path="file", label="text")
    Path("t.csv").write_bytes(Path(write_csv(rows)).read_bytes() + b"c.jpg,caf\xe9\n")
    with pytest.raises(DataError, match=r"line 44.*encoding="):
        IndexFile("t.csv", ("file", "text"))


def test_a_header_above_signed_urls_is_noticed():
    Path("i.csv").write_text(
        "url,caption\n" + "http://127.0.0.1/0.png?X-Amz-Expires=600&X-Amz-Signature=abc,a cat\n" * 2
    )
    with pytest.raises(DataError, match="may be a header"):
        IndexFile("i.csv")


def test_a_compressed_table_is_named():
    Path("t.csv").write_bytes(gzip.compress(b"file,text\na.jpg,cat\n"))
    with pytest.raises(DataError, match="gzip"):
        ImageTable("t.csv", path="file", label="text")


def test_backslashes_are_named(folder):
    Path("i.txt").write_text("photos\\cat\\0.jpg,a cat\n")
    with pytest.raises(FileNotFoundError, match="backslashes"):
        IndexFile("i.txt", image_size=8)[0]


def test_a_large_index_notices_a_change_near_a_record():
    lines = [f"{number:06}.jpg,a photo of {number:06}\n" for number in range(50_000)]
    Path("i.txt").write_text("".join(lines))
    data = IndexFile("i.txt")
    assert [data[n]["img_path"] for n in (0, 777, -1)] == ["000000.jpg", "000777.jpg", "049999.jpg"]
    Path("i.txt").write_text("".join(lines[:700] + lines[701:]))
    with pytest.raises(DataError, match="has changed"):
        data[777]


@pytest.mark.parametrize("name", ["i.jsonl", "i.json"])
def test_a_long_json_index_is_parsed_once(monkeypatch, name):
    records = [{"img_path": f"{number}.jpg", "prompt": "long " * 100} for number in range(2500)]
    lines = "\n".join(map(json.dumps, records))
    Path(name).write_text(lines if name == "i.jsonl" else json.dumps({"index_level": 1, "list": records}))
    first = IndexFile(name)
    with monkeypatch.context() as patch:
        patch.setattr(index_tree, "_lines", None)
        second = IndexFile(name)
    assert (list(second), second._hash_of_samples()) == (records, first._hash_of_samples())


def test_a_table_is_never_in_memory_as_python_strings():
    rows = "".join(f"train/n{n % 1000:08}/n{n % 1000:08}_{n}.JPEG,n{n % 1000:08}\n" for n in range(400_000))
    Path("t.csv").write_text("file,label\n" + rows)
    tracemalloc.start()
    data = ImageTable("t.csv", path="file", label="label")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(data), len(data.classes)) == (400_000, 1000)
    assert peak < 2.5 * len(rows)
