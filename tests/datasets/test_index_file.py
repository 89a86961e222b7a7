import json
import os
import pickle
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_prefetch import DataError, Loader
from lit_prefetch.datasets import IndexFile
from lit_prefetch.datasets._table import delimited, text_scan
from tests.helpers import run

CLEAN = "a.jpg,a cat, asleep\nb.jpg,café\n"
RECORDS = [{"img_path": "a.jpg", "prompt": "a cat, asleep"}, {"img_path": "b.jpg", "prompt": "café"}]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content) if isinstance(content, dict) else content
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def index(level, *entries):
    return {"index_level": level, "list": list(entries)}


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("i.txt", CLEAN, {}),
        ("i.txt", CLEAN.rstrip(), {}),
        ("i.txt", CLEAN.replace("\n", "\r\n"), {}),
        ("i.txt", CLEAN.replace("\n", "\r"), {}),
        ("i.txt", CLEAN.encode("utf-8-sig"), {}),
        ("i.txt", CLEAN.replace("\n", "\r\n").encode("utf-16"), {}),
        ("i.txt", CLEAN.encode("utf-16-be"), {"encoding": "utf-16-be"}),
        ("i.txt", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("i.txt", "\n ,\n" + CLEAN.replace("\n", "\n,,\n\n"), {}),
        ("i.txt", "IMG_PATH, Prompt\n" + CLEAN, {}),
        ("i.txt", "Photos, summer\nmore title\n\nimg_path,prompt\n" + CLEAN + "img_path,prompt\n", {}),
        ("i.txt", "file,text\n" + CLEAN, {"header": True}),
        ("i.txt", "a.jpg#;#a cat, asleep\n#;#\nb.jpg#;#café", {"delimiter": "#;#"}),
        ("i.csv", CLEAN, {}),
        ("i.csv", 'a.jpg,"a cat, asleep",,\nb.jpg,café,,', {}),
        ("i.csv", '"img_path","prompt"\n"a.jpg","a cat, asleep"\n"",""\nb.jpg,"café"', {}),
        ("i.csv", 'id,prompt,img_path,,\n1,"a cat, asleep",a.jpg,,\n2,café,b.jpg,,', {}),
        ("i.tsv", 'a.jpg\t"a cat, asleep"\nb.jpg\tcafé', {}),
        ("i.jsonl", "\n".join(map(json.dumps, RECORDS)) + "\n\n", {}),
        ("i.csv", "prompt;img_path\na cat, asleep;a.jpg\ncafé;b.jpg\n", {}),
        ("i.csv", "img_path\tprompt\na.jpg\ta cat, asleep\nb.jpg\tcafé\n", {}),
        ("i.csv", '\ufeffimg_path,prompt\r\na.jpg,"a cat, asleep"\r\n\ufeff"Img Path",Prompt\r\nb.jpg,café\r\n', {}),
        ("i.csv", '\ufeffa.jpg,"a cat, asleep"\r\n\ufeffb.jpg,café\r\n', {}),
        ("i.json", index(1, "a.jpg,a cat, asleep", "", RECORDS[1]), {}),
    ],
)
def test_files_as_people_save_them(name, content, options):
    assert list(pickle.loads(pickle.dumps(IndexFile(write(name, content), **options)))) == RECORDS


def test_quotes():
    text = 'a.jpg,"two\r\nlines, ""quoted"""\r\nb.jpg,"Hi" she said\r\nc.jpg,a 5" nail, rusty\r\n'
    prompts = ['two\nlines, "quoted"', '"Hi" she said', 'a 5" nail, rusty']
    assert [record["prompt"] for record in IndexFile(write("i.csv", text))] == prompts
    assert IndexFile(write("i.txt", 'a.jpg,"as typed'))[0]["prompt"] == '"as typed'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("i.txt", "a.jpg;cat\n", r"i.txt, line 1.*delimiter=';'"),
        ("i.txt", "a.jpg\ta cat, asleep\n", r"line 1.*delimiter='\\t'"),
        ("i.txt", CLEAN + "\nc.jpg\n", r"i.txt, line 4: too few fields.*fields="),
        ("i.txt", CLEAN.encode("cp1252"), r"i.txt, line 2.*encoding="),
        ("i.txt", "file,text\n" + CLEAN, r"line 1.*header=True"),
        ("i.csv", 'a.jpg,"open\nb.jpg,dog\n', "line 1: a quote is never closed"),
        ("i.csv", 'a.jpg,"open\nb.jpg,"dog" here\n', "line 1: a quote is never closed"),
        ("i.txt", "cat,a.jpg\ndog,b.jpg", r"line 1.*column 2.*fields="),
        ("i.txt", "\n", "no records"),
        ("i.tsv", 'a.jpg\t"open\n' + "b.jpg\tdog\n" * 100 + 'c.jpg\tshut"\n', "line 1: a quote is never closed"),
        ("i.csv", CLEAN * 9 + "c.jpg,one\rd.jpg,two\n", "line 19: a lone CR"),
        ("i.csv", "img_path,prompt,id\n" + "a.jpg,cat,1\n" * 20 + "b.jpg,a dog, asleep,2\n", "line 22: too many"),
        ("i.csv", CLEAN * 9 + ",no path\n", "line 19: img_path is empty"),
        ("i.csv", "img_path,prompt\n" + CLEAN * 9 + "prompt,img_path\ndog,c.jpg\n", "line 20: a second header"),
        ("i.jsonl", '{"img_path": "a.jpg", "prompt": null}', "line 1: prompt is null"),
        ("i.jsonl", '["a.jpg", "cat"]\n{', "line 2: not valid JSON"),
        ("i.json", "{", "line 1: not valid JSON"),
        ("i.json", "[]", "index_level"),
        ("i.json", index(1, {"img_path": "a"}), "entry 1"),
        ("i.json", index(2, "i.json"), "cycle"),
        ("i.json", index(99, "x"), "limit of 8"),
    ],
)
def test_what_is_ambiguous_is_refused(name, content, message):
    with pytest.raises(DataError, match=message):
        IndexFile(write(name, content))


def test_nesting():
    write("lists/parts/one.txt", "a.jpg,a cat, asleep")
    write("lists/none.txt", "")
    write("lists/all.txt", "parts/one.txt\r\n\r\nnone.txt\r\n../two.json")
    write("two.json", index(1, ["b.jpg", "café"]))
    data = IndexFile(write("top.json", index(3, "lists/all.txt")))
    assert list(data) == RECORDS and data.records_per_file.tolist() == [1, 0, 1]
    with pytest.raises(FileNotFoundError, match=r"top.json, entry 2.*gone.txt"):
        IndexFile(write("top.json", index(2, "lists/none.txt", "gone.txt")))
    for number in range(9):
        write(f"{number}.json", index(2, f"{number + 1}.json" if number < 8 else "two.json"))
    with pytest.raises(DataError, match="limit of 8 levels"):
        IndexFile("0.json")


def test_paths_are_resolved_only_when_the_image_is_loaded(folder, tmp_path):
    path = write(folder / "index.txt", "0.jpg,cat\nmissing.jpg,none")
    assert IndexFile(path, path_prefix="cat", prompt_prefix="a ")[1] == {
        "img_path": "cat/missing.jpg",
        "prompt": "a none",
    }
    data = IndexFile(os.path.relpath(path), path_prefix="cat", image_size=16)
    os.chdir("/")
    assert data[0]["image"].shape == (3, 16, 16)
    with pytest.raises(FileNotFoundError, match=r"sample 1.*photos/cat/missing.jpg"):
        list(Loader(data))


def test_a_file_that_changes_under_it_is_an_error():
    data = IndexFile(write("i.txt", CLEAN))
    write("i.txt", "x" + CLEAN)
    with pytest.raises(DataError, match="has changed"):
        data[0]


# In a new process: a forked worker copies the pages of whatever free memory earlier tests have left.
PRIVATE_MEMORY_OF_WORKERS = """
import psutil
from lit_prefetch import Loader
from lit_prefetch.datasets import IndexFile
def private_memory(_):
    return psutil.Process().memory_full_info().uss
options = {"num_workers": 2, "collate_fn": private_memory, "multiprocessing_context": "fork"}
print(list(Loader(IndexFile("big.txt"), 2000, True, **options)))
"""


@pytest.mark.slow
def test_records_cost_no_objects_and_workers_memory_stays_flat():
    path = write("big.txt", "".join(f"images/{n:08}.jpg,prompt number {n}\n" for n in range(200_000)))
    IndexFile(path)  # The scan is slow to trace, and the cache gives the same arrays.
    tracemalloc.start()
    data = IndexFile(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 16 * 200_000 and data[-1]["prompt"] == "prompt number 199999"
    sizes = json.loads(run("-c", PRIVATE_MEMORY_OF_WORKERS).stdout)
    assert len(sizes) == 100 and max(sizes[-10:]) - max(sizes[:10]) < 8 * 200_000


def test_a_file_that_loses_a_line_never_gives_shifted_records():
    lines = [f"{n}.jpg,prompt {n}\n" for n in range(9)]
    data = IndexFile(write("i.txt", "".join(lines)))
    write("i.txt", "".join(lines[:3] + lines[4:]))
    assert data[2]["img_path"] == "2.jpg"
    for number in range(3, 9):
        with pytest.raises(DataError, match="has changed"):
            data[number]


CELLS = ["cat", '"a, b"', '"say ""hi"""', ' "spaced"', "é\xa0", '5" nail', "", '"two\nlines"', "tab\there", "x "]


@given(
    st.lists(st.tuples(st.sampled_from(["a.jpg", '"b c.png"', " é.jpg"]), *[st.sampled_from(CELLS)] * 2), min_size=1),
    st.booleans(),
)
@settings(deadline=None, suppress_health_check=list(HealthCheck))
def test_the_fast_paths_agree_with_the_careful_ones(monkeypatch, rows, crlf):
    lines = ["img_path,label,prompt", *["a.jpg,1,x"] * 11, *map(",".join, rows), ""]
    path, fields = write("i.csv", ("\r\n" if crlf else "\n").join(lines)), ("img_path", "label", "prompt")
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 30)
    fast = IndexFile(path, fields)
    with monkeypatch.context() as patch:
        patch.setattr(delimited.DelimitedFile, "_unusual_lines", lambda _, rows: range(len(rows)))
        careful = IndexFile(path, fields)
    assert (list(fast), fast._hash_of_samples()) == (list(careful), careful._hash_of_samples())
    assert fast.targets.tolist() == [record["label"] for record in careful]


def test_a_long_file_is_scanned_once(monkeypatch):
    path = write("i.csv", "prompt,img_path\n" + "".join(f"{'long ' * 40},{n}.jpg\n" for n in range(6000)))
    first = IndexFile(path)
    monkeypatch.setattr(text_scan, "_scan", None)
    second = IndexFile(path)
    assert (second[5999], second._hash_of_samples()) == (first[5999], first._hash_of_samples())
