"""Crops that are planned with arrays equal those that are planned one by one."""

import numpy as np
import pytest
from PIL import Image

from lit_prefetch import DataError, Loader
from lit_prefetch._rng.sample import enter_sample, restored, words_of_samples
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import RandomResizedCrop, Views, crop_run
from lit_prefetch.images._backends.c.backend import CBackend
from lit_prefetch.images._backends.cpu import cpu_backend
from lit_prefetch.images.crops import random_boxes
from lit_prefetch.samplers import AspectBuckets
from tests.helpers import encode, picture
from tests.images.test_fuse import facts
from tests.images.test_read_image import tagged
from tests.images.test_tuned_path import folder_of

pytestmark = pytest.mark.skipif(not cpu_backend().decodes_regions, reason="needs the whole kernel")
CROPS = {
    "the default": RandomResizedCrop(16),
    "a full decode": RandomResizedCrop((20, 12), reduced_decode=False, interpolation="bicubic"),
    "the whole image": RandomResizedCrop(16, 1, scale=(1, 1), ratio=(1, 1)),
    "thin boxes": RandomResizedCrop(9, 0, scale=(0.0001, 0.01), ratio=(0.01, 100), interpolation="lanczos"),
}


@pytest.fixture
def mixed(tmp_path):
    """Forty files: plain, large enough to be reduced, turned, of other formats, and too thin for any box."""
    sizes = [(40 + 3 * number, 120 - 2 * number) for number in range(22)]
    sizes += [(301, 403), (333, 333), (701, 655), (1203, 901), (20, 900), (900, 20), (1, 1), (2, 3)]
    files = [encode(picture(*size, seed)) for seed, size in enumerate(sizes)]
    files += [tagged(orientation) for orientation in (2, 3, 6, 8)]
    files += [encode(picture(), kind) for kind in ("PNG", "WEBP")]
    files += [encode(picture().convert(mode)) for mode in ("L", "CMYK")]
    files += [encode(picture(), progressive=True), encode(Image.new("P", (30, 30)), "GIF")]
    return folder_of(tmp_path / "mixed", files)


@pytest.fixture
def cut_with_arrays(monkeypatch):
    """How many images each call of the kernel with arrays has cut."""
    counts = []

    def run_arrays(*arguments, original=CBackend.run_arrays):
        done = original(*arguments)
        counts.append(np.count_nonzero(done))
        return done

    monkeypatch.setattr(CBackend, "run_arrays", run_arrays)
    return counts


def three_epochs(dataset, **options):
    with Loader(dataset, **{"batch_size": 40, "shuffle": True, "seed": 1, "num_workers": 0, **options}) as loader:
        return facts([list(loader) for _ in range(3)])


@pytest.mark.parametrize("crop", CROPS.values(), ids=CROPS)
def test_the_boxes_are_the_crops_own(crop):
    sizes = np.random.default_rng(0).integers(1, 700, (3000, 2))
    sizes[::3, 1] = sizes[::3, 0]
    boxes, has_box = random_boxes(crop, sizes, words_of_samples(7, np.arange(3000), call=1))
    assert has_box.sum() >= 1000
    with restored():
        for position in np.flatnonzero(has_box).tolist():
            enter_sample(7, position)
            (view,) = crop.views(tuple(sizes[position].tolist()))
            found = (*boxes.corner[position], *boxes.size[position], boxes.flip[position])
            assert found == (view.top, view.left, view.height, view.width, view.flip)


@pytest.mark.parametrize("cache", [None, "100MB", "150kB"])
@pytest.mark.parametrize("transform", [*CROPS.values(), Views(list(CROPS.values())[::3])], ids=[*CROPS, "two views"])
def test_the_batches_are_the_same(mixed, transform, cache, cut_with_arrays, monkeypatch):
    batches = three_epochs(ImageFolder(mixed, transform, cache))
    assert sum(cut_with_arrays) or (cache == "150kB" and transform is CROPS["the whole image"])
    monkeypatch.setattr(crop_run, "FEWEST_ROWS_FOR_ARRAYS", 1000)
    assert batches == three_epochs(ImageFolder(mixed, transform))


def test_the_batches_of_buckets_are_the_same(mixed, cut_with_arrays, monkeypatch):
    def batches():
        return three_epochs(ImageFolder(mixed, RandomResizedCrop(16)), shuffle=None, sampler=AspectBuckets([(16, 24)]))

    with_arrays = batches()
    assert sum(cut_with_arrays)
    monkeypatch.setattr(crop_run, "FEWEST_ROWS_FOR_ARRAYS", 1000)
    assert with_arrays == batches()


def test_each_hit_is_counted_once(mixed):
    dataset = ImageFolder(mixed, RandomResizedCrop(16), "100MB")
    three_epochs(dataset)
    assert tuple(dataset._own_image_cache().table.lookups()) == (80, 40)


@pytest.mark.parametrize("cache", [None, "100MB"])
def test_a_damaged_file_among_them_is_named(mixed, cache):
    dataset = ImageFolder(mixed, RandomResizedCrop(16), cache)
    three_epochs(dataset)
    path = mixed / "a/05.jpg"
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(DataError, match=r"05\.jpg"):
        three_epochs(dataset)
