"""The cache folder keeps no copy of a file that is gone, unless a running job may read it."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from lit_prefetch.datasets import ParquetRecords
from tests.helpers import ROOT, python_path

READER = """
from lit_prefetch.datasets import ParquetRecords
rows = ParquetRecords("a/rows.parquet")
print(rows[0]["x"], flush=True)
input()
"""


def write_rows(folder):
    os.mkdir(folder)
    pd.DataFrame({"x": range(1000)}).to_parquet(f"{folder}/rows.parquet")
    return f"{folder}/rows.parquet"


def job(folder):
    rows = ParquetRecords(write_rows(folder))
    assert rows[7] == {"x": 7}
    shutil.rmtree(folder)
    return rows


def copies():
    return len(list(Path("cache").rglob("*.check")))


@pytest.mark.parametrize("folders", ["abc", "aaa"])
def test_copies_whose_source_is_gone_are_removed(folders):
    for folder in folders:
        job(folder)
        gc.collect()
        assert copies() == 1


def test_a_copy_stays_while_its_source_does():
    assert ParquetRecords(write_rows("a"))[0] == {"x": 0}
    gc.collect()
    job("b")
    assert copies() == 2


def test_a_copy_stays_while_this_process_reads_it():
    first = job("a")
    job("b")
    assert copies() == 2
    assert first[8] == {"x": 8}


@pytest.mark.slow
def test_a_copy_stays_while_another_job_runs():
    write_rows("a")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", READER], env={**os.environ, **python_path(ROOT)}, **pipes) as other:
        assert other.stdout.readline() == "0\n"
        shutil.rmtree("a")
        job("b")
        assert copies() == 2
        other.kill()
    gc.collect()
    job("c")
    assert copies() == 1
