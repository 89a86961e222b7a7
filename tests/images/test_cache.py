"""One cache for a node: shared by workers and passes, and gone with its processes."""

import errno
import os
import pickle
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from lit_prefetch import Loader
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, RandomResizedCrop
from lit_prefetch.images._cache import cache
from tests.helpers import picture, plain, run


def epoch(data, **options):
    with Loader(data, 2, True, seed=0, **options) as loader:
        return plain(list(loader))


def hits_of_an_epoch(data):
    before = data._own_image_cache().table.lookups().hits
    epoch(data)
    return data._own_image_cache().table.lookups().hits - before


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_one_worker_decoded_every_later_one_finds(folder, method):
    data = ImageFolder(folder, RandomResizedCrop(8), "1GB")
    first = epoch(data, num_workers=4 if method == "fork" else 1, worker_type="process", multiprocessing_context=method)
    shutil.rmtree(folder)
    assert epoch(data, num_workers=3, worker_type="process") == epoch(data) == first


@pytest.mark.slow
def test_a_spawned_worker_fills_the_pooled_budget(folder):
    data = ImageFolder(folder, RandomResizedCrop(8), "1kB")
    data._own_image_cache().table.grow(10_000_000)
    epoch(data, num_workers=1, worker_type="process", multiprocessing_context="spawn")
    assert hits_of_an_epoch(data) == 12


def test_other_ranks_can_open_the_cache_under_condas_python(folder, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    table = ImageFolder(folder, RandomResizedCrop(8), "1MB")._own_image_cache().table
    assert os.readlink(table.address.path).startswith("/memfd:lit_prefetch")


def test_a_pickled_copy_has_a_cache_of_its_own(folder):
    data = ImageFolder(folder, RandomResizedCrop(8), "1GB")
    epoch(data)
    assert pickle.loads(pickle.dumps(data))._own_image_cache().used == 0 < data._own_image_cache().used


def test_too_little_memory_gives_a_smaller_cache(folder, monkeypatch):
    def write(descriptor, parts, at, real=os.pwritev):
        if at > data._own_image_cache().table._start + 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, parts, at)

    monkeypatch.setattr(os, "pwritev", write)
    data = ImageFolder(folder, RandomResizedCrop(8), "900000TB")
    assert epoch(data) == epoch(data) == epoch(ImageFolder(folder, RandomResizedCrop(8)))
    assert 0 < hits_of_an_epoch(data) < 12


def test_a_size_that_cannot_fit_names_the_memory_there_is(folder, caplog):
    ImageFolder(folder, cache="10MB")
    assert not caplog.text
    data = ImageFolder(folder, cache=10 * psutil.virtual_memory().total)
    assert re.search(r"cache= asks for \S+B on this node, but only \S+B of memory is available", caplog.text)
    assert data._own_image_cache().budget < psutil.virtual_memory().total


def test_auto_takes_half_of_the_available_memory(folder, monkeypatch):
    monkeypatch.setattr(cache, "available_memory", lambda: 1_000_000)
    assert ImageFolder(folder, cache=" Auto")._own_image_cache().budget == 500_000


def test_the_cache_stops_growing_when_others_take_the_memory(monkeypatch, caplog):
    images = cache.ImageCache("200MB")
    monkeypatch.setattr(cache, "available_memory", lambda: 1000)
    stored = [images.put(cache.content_key(bytes([number])), bytes(20_000_000)) for number in range(4)]
    assert stored == [True, True, False, False]
    assert caplog.text.count("the cache stops growing at 40.0MB") == 1


def test_a_new_transform_is_cached_again(tmp_path):
    (tmp_path / "large/all").mkdir(parents=True)
    for number in range(8):
        picture(1200, 1600, number).save(tmp_path / f"large/all/{number}.jpg")
    data = ImageFolder(tmp_path / "large", cache="200MB")
    hits = []
    for side in (64, 64, 448, 448, 448):
        data.transform = CenterCrop(side, side)
        hits.append(hits_of_an_epoch(data))
    assert hits == [0, 8, 0, 8, 8]
    shutil.rmtree(tmp_path / "large")
    assert hits_of_an_epoch(data) == 8


@pytest.mark.parametrize("transform", [CenterCrop(8, 8), None])
def test_a_file_that_is_rewritten_is_read_again(folder, transform):
    data = ImageFolder(folder, transform, "10MB")
    path = data.sample_path(0)
    for seed in range(3):
        picture(seed=seed).save(path)
        os.utime(path, (0, 0))
        assert plain(next(iter(Loader(data, 1)))) == plain(next(iter(Loader(ImageFolder(folder, transform), 1))))


@pytest.mark.slow
def test_nothing_stays_after_kill_9(folder, tmp_path):
    code = f"""
import os
from lit_prefetch.datasets import ImageFolder
data = ImageFolder({str(folder)!r}, cache="1GB")
data[0]
print(data._own_image_cache().used > 0, os.fstat(data._own_image_cache().table.descriptor).st_nlink, flush=True)
os.kill(os.getpid(), 9)
"""
    done = run("-c", code, check=False)
    assert (done.returncode, done.stdout.split()) == (-signal.SIGKILL, ["True", "0"])
    assert [path.name for path in Path(tmp_path).iterdir()] == ["photos"]
