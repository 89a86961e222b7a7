import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from lit_prefetch import DataError, Loader, read_image
from lit_prefetch._loader.workers import collate
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.datasets._images import files as image_files
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from lit_prefetch.images.view import on_grid
from tests.helpers import encode, picture
from tests.images.test_read_image import error, tagged


def folder_of(root, contents):
    (root / "a").mkdir(parents=True)
    for number, data in enumerate(contents):
        (root / "a" / f"{number:02}.jpg").write_bytes(data)
    return root


def epochs(data, count=2, **options):
    with Loader(data, 4, seed=0, **options) as loader:
        return torch.cat([images for _ in range(count) for images, _ in loader])


def error_against_pillow(data, count=2, orientation=1):
    """The tuned path, against Pillow's full decode and antialiased bilinear resize of the same crop."""

    def reference(image):
        crop, size = data.transform, image.size[::-1]
        view = on_grid(crop.views(size)[0], size, crop.reduction(size), orientation)
        box = image.crop((view.left, view.top, view.left + view.width, view.top + view.height))
        pixels = np.array(box.resize(view.size[::-1], Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels[:, ::-1].copy() if view.flip else pixels).permute(2, 0, 1)

    return error(epochs(data, count, num_workers=2), epochs(ImageFolder(data.root, reference), count))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_and_format_gives_pillows_crop(tmp_path, orientation):
    root = folder_of(tmp_path / "data", [tagged(orientation, kind) for kind in ("JPEG", "PNG", "WEBP")])
    assert error_against_pillow(ImageFolder(root, RandomResizedCrop((24, 32)))) == 0


@pytest.mark.slow
def test_real_photos_give_pillows_crop(real_data):
    assert (
        error_against_pillow(ImageFolder(real_data / "photos/train", RandomResizedCrop(224, reduced_decode=False)), 1)
        == 0
    )


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_large_photo_gives_pillows_bytes_and_a_reduced_decode_stays_close(tmp_path, orientation):
    root = folder_of(tmp_path / "data", [tagged(orientation, image=picture(1201, 1603).resize((2403, 1801)))] * 3)
    reduced = RandomResizedCrop(64, reduced_decode=True)
    assert reduced.reduction((1801, 2403)) == 4
    assert error_against_pillow(ImageFolder(root, reduced), 2, orientation) < 0.5
    assert error_against_pillow(ImageFolder(root, RandomResizedCrop(64)), 2, orientation) == 0


@pytest.mark.parametrize("size", [(60, 80), (97, 41), (20, 20)])
def test_center_crop_is_torchvisions(tmp_path, size):
    root = folder_of(tmp_path / "data", [encode(picture(*size))])
    theirs = v2.Compose([v2.Resize(37), v2.CenterCrop(32), v2.PILToTensor()])
    ours = ImageFolder(root, CenterCrop(32))[0][0]
    assert error(ours, ImageFolder(root, theirs)[0][0]) == 0
    assert torch.equal(CenterCrop(32)(read_image(root / "a/00.jpg")), ours)


def test_random_crops_are_distributed_as_torchvisions():
    ours = np.array([RandomResizedCrop(8).views((300, 500))[0][:4] for _ in range(3000)])
    theirs = v2.RandomResizedCrop.get_params
    theirs = np.array([theirs(torch.empty(3, 300, 500), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    assert ours.mean(0) == pytest.approx(theirs.mean(0), rel=0.06) and ours.std(0) == pytest.approx(
        theirs.std(0), rel=0.06
    )


def test_odd_files_share_a_batch_that_is_written_in_place(tmp_path, monkeypatch):
    grey = Image.new("L", (30, 20), 100)
    wide = Image.fromarray(np.full((1, 900), 25700, np.uint16))
    files = [encode(grey), encode(grey.convert("CMYK")), encode(grey.convert("P"), "GIF"), encode(wide, "PNG")]
    stacked = []
    monkeypatch.setattr(collate, "stack_for_collate", stacked.append)
    for crop in (CenterCrop(8), RandomResizedCrop(8)):
        batch = epochs(ImageFolder(folder_of(tmp_path / type(crop).__name__, files), crop), 1, num_workers=2)
        assert batch.shape == (4, 3, 8, 8) and (batch.int() - 100).abs().max() <= 1 and not stacked


@pytest.mark.parametrize("cache", ["1GB", "70kB"])
def test_the_cache_changes_no_pixel_and_keeps_its_budget(folder, cache, monkeypatch):
    expected = epochs(ImageFolder(folder, RandomResizedCrop(8)), 3)
    data, reads = ImageFolder(folder, RandomResizedCrop(8), cache), []
    read = image_files.read_many
    monkeypatch.setattr(image_files, "read_many", lambda store, spans: reads.extend(spans) or read(store, spans))
    assert torch.equal(epochs(data, 3, num_workers=2), expected) and not torch.equal(expected[:12], expected[12:24])
    assert 0 < data._own_image_cache().used <= data._own_image_cache().budget
    assert len(reads) < 20 if cache == "1GB" else 20 < len(reads) < 36


def test_normalize_takes_the_images_and_nothing_else():
    images, mask = torch.randint(0, 256, (2, 3, 4, 4), dtype=torch.uint8), torch.ones(2, 1, 4, 4, dtype=torch.uint8)
    expected = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(images / 255)
    batch = Normalize()({"image": images.to(memory_format=torch.channels_last), "mask": mask, "name": "x"})
    torch.testing.assert_close(batch["image"], expected)
    torch.testing.assert_close(Normalize()(images / 255), expected)
    assert batch["image"].is_contiguous() and batch["mask"] is mask
    assert Normalize(key=0)([images, images.clone()])[1].dtype == torch.uint8
    with pytest.raises(ValueError, match="no tensor"):
        Normalize()([mask])


def without_tables(data):
    """A stray byte draws a warning, after which the missing quantisation table is fatal."""
    at = data.index(b"\xff\xdb")
    return data[:at] + b"\xff\xfe" + data[at + 2 :].replace(b"\xff\xda", b"\xff\xfe\0\2\0\xff\xda", 1)


@pytest.mark.parametrize("transform", [None, CenterCrop(16), RandomResizedCrop(16)], ids=repr)
@pytest.mark.parametrize("damage", ["restarted", "no tables"])
def test_a_damaged_jpeg_is_never_served_as_the_image_before_it(tmp_path, transform, damage):
    whole = encode(picture(200, 200), progressive=damage == "restarted")
    damaged = whole[: len(whole) // 2] + whole if damage == "restarted" else without_tables(whole)
    data = ImageFolder(folder_of(tmp_path / "data", [encode(Image.new("RGB", (200, 200), "red")), damaged]), transform)
    for _ in range(8):
        data[0]
        with pytest.raises(DataError, match=r"01\.jpg"):
            data[1]
