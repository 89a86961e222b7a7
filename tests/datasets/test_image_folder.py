import pickle
import shutil

import fsspec
import pytest
import torch
from PIL import Image

from lit_prefetch import DataError, Loader, PrefetchCallback, PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop
from tests.helpers import Recorder, trainer, write_folder


def test_what_is_listed(folder):
    for name in (
        "cat/UPPER.JPEG",
        "dog/deep/er/1.Png",
        "cat/.hidden.jpg",
        "cat/notes.txt",
        "__MACOSX/cat/0.jpg",
        ".git/0.jpg",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "cat/0.jpg", folder / name)
    (folder / "dog/deep/loop").symlink_to(folder / "dog")
    data = pickle.loads(pickle.dumps(ImageFolder(folder, cache="1MB")))
    assert data.classes == ["cat", "dog"] and data.targets.tolist() == [0] * 7 + [1] * 7
    image, label = data[-1]
    assert (image.shape, image.dtype, label) == ((3, 50, 80), torch.uint8, 1)
    assert isinstance(ImageFolder(folder, lambda image: image)[0][0], Image.Image)


def test_a_split_that_lacks_a_class_keeps_the_labels(folder):
    assert set(ImageFolder(folder, classes=["ant", "cat", "dog"]).targets) == {1, 2}
    with pytest.raises(DataError, match="dog"):
        ImageFolder(folder, classes=["cat"])


def test_an_fsspec_folder(folder):
    fsspec.filesystem("memory").put(str(folder), "/folder", recursive=True)
    assert torch.equal(ImageFolder("memory://folder")[7][0], ImageFolder(folder)[7][0])


@pytest.mark.parametrize("kept", [0, -200])
def test_a_broken_image_is_named_or_replaced(folder, kept):
    path = folder / "dog/1.jpg"
    path.write_bytes(path.read_bytes()[:kept])
    data = ImageFolder(folder, CenterCrop(8))
    with pytest.raises(DataError, match=r"dog/1.jpg is (empty|cut short) \(sample 7; .*max_bad_samples"):
        list(Loader(data, 4, num_workers=2))
    loader = Loader(data, 12, num_workers=2, max_bad_samples=1, seed=0)
    ((images, labels),) = loader
    image, label = data[loader.batch_indices[7]]
    assert loader.replaced_samples == 1 and torch.equal(images[7], image) and labels[7] == label


def test_mistakes_are_named(folder):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ImageFolder("nowhere")
    (folder / "cat/empty").mkdir()
    with pytest.raises(DataError, match="no images in class folders"):
        ImageFolder(folder / "cat")
    with pytest.raises(ValueError, match="8GB"):
        ImageFolder(folder, cache="lots")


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
