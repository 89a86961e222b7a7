"""What the cache folder keeps, and for how long."""

import gc
import io
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pandas as pd
import pytest

from lit_prefetch.datasets import ParquetRecords, TarRecords
from tests.helpers import ROOT, python_path
from tests.storage.servers import FileServer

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


def age_the_folder(seconds):
    for path in Path("cache").rglob("*"):
        if path.parent.name != "jobs":
            os.utime(path, (time.time() - seconds,) * 2)


def kept_reads():
    return len(list(Path("cache/reads-v1").glob("*/*/*")))


@pytest.fixture
def read_shard(tmp_path):
    """Read ten samples of 10 kB each from a server."""
    with FileServer(tmp_path) as server:

        def read(name, budget):
            with tarfile.open(name, "w") as shard:
                for key in range(10):
                    member = tarfile.TarInfo(f"{key}.bin")
                    member.size = 10_000
                    shard.addfile(member, io.BytesIO(bytes(member.size)))
            assert len(list(TarRecords(f"{server.url}/{name}", disk_cache=budget))) == 10

        yield read


def unpack_160_kb():
    pd.DataFrame({"x": range(20_000)}).to_parquet("large.parquet")
    rows = ParquetRecords("large.parquet")
    assert rows[0] == {"x": 0}
    return rows


def test_a_derived_file_in_use_counts_against_the_budget_and_stays(read_shard):
    rows = unpack_160_kb()
    read_shard("a.tar", "250kB")
    assert 0 < kept_reads() < 10
    assert rows[1] == {"x": 1}


def test_an_idle_derived_file_gives_way(read_shard):
    unpack_160_kb()
    age_the_folder(7200)
    read_shard("a.tar", "250kB")
    assert kept_reads() >= 10
    assert not list(Path("cache").rglob("parquet-rows*/**/*.check"))


def test_an_idle_derived_file_stays_if_a_running_job_has_opened_it(read_shard):
    rows = unpack_160_kb()
    age_the_folder(7200)
    for start in Path("cache/jobs").glob("*.start"):
        os.utime(start, (time.time() - 8000,) * 2)
    read_shard("a.tar", "250kB")
    assert kept_reads() < 10
    assert rows[1] == {"x": 1}


def test_reads_that_no_job_has_used_for_a_month_are_removed_and_free_their_room(read_shard):
    read_shard("a.tar", "1GB")
    age_the_folder(31 * 24 * 3600)
    job("b")
    assert kept_reads() == 0
    assert Path("cache/reads-v1/total").read_text() == "0"
