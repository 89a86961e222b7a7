import numpy as np
import pytest
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader

from lit_prefetch import DataError, PrefetchDataModule, diagnose
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize, Views
from tests.helpers import Numbers, Stream, nothing_left


class Own(LightningDataModule):
    def setup(self, stage):
        self.numbers = Numbers(8)

    def train_dataloader(self):
        return DataLoader(self.numbers, 2, shuffle=True)

    def test_dataloader(self):
        return [DataLoader(Numbers(40, bad=[3, 39])), DataLoader(Stream(3))]


def test_profile_of_a_users_datamodule():
    with nothing_left():
        result = diagnose.profile(Own(), workers=[0, 2], seconds=0.05)
    assert [(t.worker_type, t.num_workers) for t in result.trials] == [("inline", 0), ("thread", 2), ("process", 2)]
    assert all(t.samples_per_second > 0 for t in result.trials) and list(result.phases) == ["dataset", "collate"]
    assert f"data.num_workers={result.best.num_workers}" in str(result)


def test_check_lists_every_bad_sample():
    with nothing_left():
        assert [(bad.split, bad.number) for bad in diagnose.check(Own())] == [("test", 3), ("test", 39)]


def test_preview_shows_the_batch_and_its_labels(folder):
    data = ImageFolder(folder, CenterCrop(96))
    sheet = np.array(Image.open(diagnose.preview(PrefetchDataModule(val=data, batch_size=4), "out/a.png", split="val")))
    assert np.array_equal(sheet[:96, :96], data[0][0].permute(1, 2, 0)) and sheet[96:112, :96].min() < 100
    normalised = diagnose.preview(PrefetchDataModule(val=data, batch_size=4, device_transform=Normalize()), split="val")
    assert np.abs(np.array(Image.open(normalised)).astype(int) - sheet).mean() < 3
    with pytest.raises(DataError, match="no images"):
        diagnose.preview(Own())


@pytest.mark.usefixtures("forked")
def test_preview_takes_lists_of_images(folder):
    views = PrefetchDataModule(ImageFolder(folder, Views([CenterCrop(96), CenterCrop(48)])), batch_size=2)
    ragged = PrefetchDataModule(val=ImageFolder(folder), batch_size=4, collate_fn=lambda b: tuple(zip(*b, strict=True)))
    assert Image.open(diagnose.preview(views)).size == (2 * 100, 2 * 116)
    assert Image.open(diagnose.preview(ragged, split="val")).size == (2 * 164, 2 * 162)
