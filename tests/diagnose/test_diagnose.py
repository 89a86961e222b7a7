import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder as ImageFolderOfTorchvision
from torchvision.transforms import v2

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
    assert all(t.samples_per_second > 0 for t in result.trials) and set(result.phases) >= {"dataset", "collate"}
    assert f"data.num_workers={result.best.num_workers}" in str(result)


class OpensLate(Numbers):
    is_open = False

    def open_archive(self):
        self.is_open = True

    def look_up(self, index):
        return super().__getitem__(index)

    def __getitem__(self, index):
        if not self.is_open:
            self.open_archive()
        return self.look_up(index)


def test_what_only_the_first_batch_does_is_not_a_samples_time():
    result = diagnose.profile(DataLoader(OpensLate(8), 2), workers=[1], seconds=0.01, progress=False)
    assert "look_up" in result.phases
    assert "open_archive" not in result.phases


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


class Given(LightningDataModule):
    def __init__(self, samples, classes=(), collate_fn=lambda samples: tuple(zip(*samples, strict=True))):
        super().__init__()
        self.samples = type("Samples", (list,), {"classes": classes})(samples)
        self.collate_fn = collate_fn

    def train_dataloader(self):
        return DataLoader(self.samples, 2, collate_fn=self.collate_fn)


BLACK = torch.zeros(3, 100, 100, dtype=torch.uint8)
SQUARE = torch.zeros(100, 100, dtype=torch.uint8)
SQUARE[60:80, 60:80] = 1


def first_cell(*arguments, **options):
    """Return where the image is not black, and the caption's pixels."""
    sheet = np.array(Image.open(diagnose.preview(Given(*arguments, **options))))
    return sheet[:100, :100].any(2), sheet[100:116, :100]


def caption(text):
    return first_cell([(BLACK, text)] * 2)[1]


@pytest.mark.parametrize(
    ("form", "box"), [("XYXY", [10, 20, 40, 50]), ("XYWH", [10, 20, 30, 30]), (None, [10, 20, 40, 50])]
)
def test_preview_draws_the_boxes_and_masks_of_a_detection_batch(form, box):
    boxes = tv_tensors.BoundingBoxes([box], format=form, canvas_size=(100, 100)) if form else torch.tensor([box])
    target = {"image_id": 7, "boxes": boxes, "masks": SQUARE[None], "labels": torch.tensor([1])}
    empty = {"boxes": torch.zeros(0, 4), "masks": torch.zeros(0, 100, 100), "labels": torch.zeros(0).long()}
    drawn, words = first_cell([(BLACK, target), (BLACK, empty)], classes=["cat", "dog"])
    expected = SQUARE.bool().numpy()
    expected[20:51, 10:41] = True
    expected[22:49, 12:39] = False
    assert np.array_equal(drawn, expected)
    assert np.array_equal(words, caption("dog"))


@pytest.mark.parametrize("options", [{}, {"collate_fn": None}])
def test_preview_draws_a_segmentation_mask_and_prints_no_pixels(options):
    drawn, words = first_cell([(BLACK, SQUARE.long() * 5)] * 2, **options)
    assert np.array_equal(drawn, SQUARE.bool())
    assert words.min() == 255


@pytest.mark.skipif(not Path("/usr/share/fonts/truetype/dejavu").exists(), reason="it needs DejaVu Sans")
def test_preview_has_letters_beyond_ascii():
    assert len({caption(name).tobytes() for name in ("Bär", "Bör", "Bar", "Bжr")}) == 4


def slow(image, **_):
    time.sleep(0.02)
    return image


class SlowStep:
    def __call__(self, image):
        time.sleep(0.02)
        return image


class Arrays(ImageFolderOfTorchvision):
    def __getitem__(self, index):
        return self.transform(image=np.array(self.loader(self.samples[index][0])))["image"]


def of_timm():
    pipeline = pytest.importorskip("timm.data").create_transform(32, is_training=True)
    pipeline.transforms.insert(1, SlowStep())
    return pipeline


def of_albumentations():
    a = pytest.importorskip("albumentations")
    return a.Compose([a.Resize(32, 32), a.OneOf([a.Lambda(image=slow)], p=1), a.Normalize()])


@pytest.mark.parametrize(
    ("pipeline", "name", "others"),
    [
        (lambda: v1.Compose([v1.CenterCrop(32), v1.Lambda(slow), v1.ToTensor()]), "slow", {"CenterCrop", "ToTensor"}),
        (
            lambda: v2.Compose([v2.ToImage(), v2.RandomApply([SlowStep()], 1), v2.CenterCrop(8)]),
            "SlowStep",
            {"ToImage"},
        ),
        (of_timm, "SlowStep", {"RandomHorizontalFlip", "Normalize"}),
        (of_albumentations, "slow", {"Resize", "Normalize"}),
    ],
)
def test_profile_names_the_slow_step(folder, pipeline, name, others):
    dataset = (Arrays if pipeline is of_albumentations else ImageFolderOfTorchvision)(folder, pipeline())
    result = diagnose.profile(DataLoader(dataset, 2), workers=[0], seconds=0.2, progress=False)
    assert max(result.phases, key=result.phases.get) == name
    assert {"read", "collate", *others} <= set(result.phases)
    assert any(phase.startswith("decode") for phase in result.phases)
    assert name in str(result)
