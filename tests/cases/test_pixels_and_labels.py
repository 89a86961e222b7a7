import numpy as np
import pytest
import torch
from PIL import Image

from lit_prefetch import DataError, Loader, PrefetchCallback, PrefetchDataModule, read_image
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize
from tests.helpers import Recorder, encode, trainer, write_folder


@pytest.mark.parametrize(("dtype", "top"), [("int32", 255), ("int32", 65535), ("float32", 1.02), ("float32", 255)])
def test_a_tiff_without_a_stated_range_shows_its_ramp(dtype, top):
    ramp = read_image(encode(Image.fromarray(np.linspace(0, top, 256).astype(dtype)[None]), "TIFF"))[0, :, 0]
    assert np.abs(ramp - np.arange(256)).max() <= 6


def test_folders_that_are_no_classes(folder):
    (folder / "@eaDir").mkdir()
    write_folder(folder / "cat/@eaDir")
    data = ImageFolder(folder)
    assert (data.classes, len(data)) == (["cat", "dog"], 12)
    (folder / "backup").mkdir()
    with pytest.warns(UserWarning, match="backup.*classes="):
        ImageFolder(folder)


def test_a_split_that_lacks_a_class(tmp_path):
    train = ImageFolder(write_folder(tmp_path / "train", ("ant", "bee", "cat"), 1), CenterCrop(8))
    val = ImageFolder(write_folder(tmp_path / "val", ("ant", "cat"), 1), CenterCrop(8))
    with pytest.raises(DataError, match=r"'cat'.*classes="):
        trainer().fit(Recorder(), PrefetchDataModule(train, val))
    with pytest.raises(DataError, match=r"'cat'.*classes="):
        trainer(callbacks=[PrefetchCallback()], num_sanity_val_steps=0).fit(Recorder(), Loader(train), Loader(val))
    assert ImageFolder(val.root, classes=train.classes).targets.tolist() == [0, 2]


def test_a_wrappers_images_have_memory_of_their_own(folder):
    class Twice:
        inner, kept = ImageFolder(folder, CenterCrop(8)), []

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.kept.append(image := self.inner[index][0])
            return image, image

    ((inputs, targets),) = Loader(Twice(), 4)
    inputs.zero_()
    assert torch.equal(targets, torch.stack(Twice.kept)) and targets.any()


def test_normalize_does_not_guess():
    image, mask = torch.rand(2, 3, 4, 4), torch.ones(2, 3, 4, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="key="):
        Normalize()([image, mask])
    assert Normalize(key=0)([image, mask])[1] is mask
    with pytest.warns(UserWarning, match="normalised already"):
        Normalize()(Normalize()(image))
    for channels in (1, 3):
        torch.testing.assert_close(Normalize(0.5, 0.25)(image[:, :channels]), image[:, :channels] * 4 - 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_normalize_gives_the_same_in_either_layout(channels_last):
    images, normalize = torch.randint(256, (2, 3, 5, 7), dtype=torch.uint8), Normalize(channels_last=channels_last)
    by_table, computed = normalize(images.to(memory_format=torch.channels_last)), normalize(images)
    assert torch.equal(by_table, computed) and by_table.stride() == computed.stride()
