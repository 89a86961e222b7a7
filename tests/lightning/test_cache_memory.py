"""A cache takes no memory that cannot be of use."""

import gc
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lit_prefetch import PrefetchCallback, PrefetchDataModule, Prefetcher
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from lit_prefetch.images._cache import shared_table
from tests.helpers import Recorder, trainer


class Photos:
    def __init__(self, folder, augment=lambda image: image):
        self.paths, self.augment = sorted(folder.rglob("*.jpg")), augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.from_numpy(np.array(self.augment(Image.open(self.paths[index]).convert("RGB")))[:4, :4].copy())


class Ignores(Recorder):
    def loss(self, batch, stage):
        return self.layer.weight.sum()


def full_tables():
    return {table.address.name for table in shared_table._open_tables.values() if table.used}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("owner", ["callback", "dataset"])
def test_a_finished_fits_cache_does_not_wait_for_the_collector(folder, no_collector, owner):
    earlier = full_tables()
    for _ in range(3):
        if owner == "callback":
            trainer(callbacks=[PrefetchCallback(cache="10MB")]).fit(Ignores(), DataLoader(Photos(folder), 4))
        else:
            trainer().fit(Ignores(), PrefetchDataModule(ImageFolder(folder, CenterCrop(8), "10MB")))
        assert len(full_tables() - earlier) == 1


def test_a_second_fit_with_the_same_callback_finds_the_cache_full(folder, capsys):
    callback = PrefetchCallback(cache="10MB")
    for _ in range(2):
        trainer(callbacks=[callback], max_epochs=1).fit(Ignores(), DataLoader(Photos(folder), 4))
    assert "Cache hits: 100%" in capsys.readouterr().out


def noisy(image):
    return np.array(image) ^ np.random.randint(0, 8, (image.height, image.width, 3), np.uint8)


def through_pillow(image):
    file = io.BytesIO()
    Image.fromarray(noisy(image)).save(file, "JPEG")
    return Image.open(file)


def through_a_file(image):
    Image.fromarray(noisy(image)).save("compressed.jpg")
    return Image.open("compressed.jpg").convert("RGB")


def through_opencv(image):
    cv2 = pytest.importorskip("cv2")
    return cv2.imdecode(cv2.imencode(".jpg", noisy(image))[1], cv2.IMREAD_COLOR)


def through_torchvision(image):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return v2.JPEG((50, 90))(torch.from_numpy(noisy(image)).permute(2, 0, 1)).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("augment", [through_pillow, through_a_file, through_opencv, through_torchvision])
def test_compression_as_an_augmentation_does_not_fill_the_cache(folder, augment):
    photos = Photos(folder, augment)
    photos[0]  # This imports the library.
    prefetcher = Prefetcher(DataLoader(photos, 4), "cpu", cache="50MB")
    used = []
    for _ in range(6):
        assert len(list(prefetcher)) == 3
        used.append(prefetcher._prefetch_cache.used)
    all_photos = sum(3 * 80 * (50 + 7 * number) for number in range(6)) * 2
    assert 0.9 * all_photos < used[-1] < 1.1 * all_photos
