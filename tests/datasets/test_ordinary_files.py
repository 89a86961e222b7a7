"""Files as other tools leave them give the right samples, or an error that names the cause."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image

from lit_prefetch import DataError, Loader, PrefetchDataModule, pad_collate
from lit_prefetch._adapters import libraries
from lit_prefetch.datasets import ImageFolder, ImageTable, ParquetImages, ParquetRecords
from lit_prefetch.images import CenterCrop
from tests.helpers import Recorder, picture, producers_are_idle, trainer, until, write_folder
from tests.storage.servers import FileServer

CROP = CenterCrop(8)


def validation_loader(train, val):
    data = PrefetchDataModule(train, val)
    data.setup("fit")
    return data.val_dataloader()


def table_of(root, **options):
    rows = [(str(path), int(path.parent.name)) for path in sorted(Path(root).absolute().glob("*/*.jpg"))]
    return ImageTable(pd.DataFrame(rows, columns=["file", "number"]), CROP, path="file", label="number", **options)


@pytest.mark.parametrize("names", [list(map(str, range(12))), [f"{number:02}" for number in range(1, 13)]])
def test_numbered_folders_and_a_table_of_their_numbers_never_disagree_in_silence(names):
    train = ImageFolder(write_folder(Path("photos"), names, 1), CROP)
    with pytest.raises(DataError, match=r"classes=train\.classes"):
        validation_loader(train, table_of("photos"))
    val = table_of("photos", classes=train.classes)
    validation_loader(train, val)
    assert val.targets.tolist() == train.targets.tolist() == list(range(12))


def test_numbered_folders_that_agree_with_their_table_are_accepted():
    train = ImageFolder(write_folder(Path("photos"), [f"{number:02}" for number in range(12)], 1), CROP)
    assert len(validation_loader(train, table_of("photos"))) == 1


@pytest.fixture
def phone_photos():
    pillow_heif = pytest.importorskip("pillow_heif")
    root = write_folder(Path("photos"), each=1)
    for number in range(4):
        pillow_heif.from_pillow(Image.new("RGB", (40, 30), (200, 0, 0))).save(root / f"cat/IMG_{number}.HEIC")
    (root / "cat/notes.txt").write_text("no image")
    return root


@pytest.mark.filterwarnings("error::UserWarning")
def test_heic_photos_are_read_through_their_plugin(phone_photos):
    ((images, labels),) = Loader(ImageFolder(phone_photos, CROP), 6)
    assert labels.tolist() == [0, 0, 0, 0, 0, 1]
    assert torch.allclose(images[1:5].float().mean((2, 3)), torch.tensor([200.0, 0, 0]), atol=4)


def test_without_the_plugin_the_error_names_it(phone_photos, monkeypatch):
    monkeypatch.setattr(libraries, "register_pillow_plugins", lambda: None)
    monkeypatch.setattr(Image, "registered_extensions", dict)
    with pytest.raises(DataError, match=r"IMG_0.HEIC.*pillow-heif"):
        ImageFolder(phone_photos)


@pytest.mark.parametrize("collate", [None, pad_collate])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_that_pandas_wrote_as_a_null_is_a_nan(collate, dtype):
    values = np.array([1, np.nan, 3], dtype)
    pd.DataFrame({"x": values, "vector": [values, values[::-1], values]}).to_parquet("rows.parquet")
    (batch,) = Loader(ParquetRecords("rows.parquet"), 3, collate_fn=collate)
    torch.testing.assert_close(batch["x"], torch.from_numpy(values), equal_nan=True)
    assert batch["vector"].isnan().tolist() == [[False, True, False]] * 3


@pytest.mark.parametrize("collate", [None, pad_collate])
@pytest.mark.parametrize("column", [pd.array([1, None], "Int64"), [None, "a"], [None, None], [[1], None]])
def test_any_other_null_names_its_column(collate, column):
    pd.DataFrame({"x": [1, 2], "age": column}).to_parquet("rows.parquet")
    with pytest.raises(DataError, match=r"'age'.* is None") as raised:
        list(Loader(ParquetRecords("rows.parquet"), 2, collate_fn=collate))
    assert "pad_collate" not in str(raised.value)


class SeesGreys(Recorder):
    def loss(self, batch, stage):
        self.seen[stage].append((self.current_epoch, batch[0].unique().tolist()))
        return self.layer.weight.sum()


def paint(grey):
    for path in Path("photos").glob("*/*.png"):
        Image.new("RGB", (12, 12), (grey,) * 3).save(path)


def by_parquet(paths, _):
    if not Path("rows.parquet").exists():
        pd.DataFrame({"image": paths, "label": 0}).to_parquet("rows.parquet")
    return ParquetImages("rows.parquet", CROP)


SOURCES = {
    "a folder": lambda *_: ImageFolder("photos", CROP),
    "a cached folder": lambda *_: ImageFolder("photos", CROP, "1MB"),
    "a table": lambda paths, _: ImageTable(pd.DataFrame({"file": paths}), CROP, path="file", label=None),
    "paths in Parquet": by_parquet,
    "a web server": lambda _, url: ImageFolder(f"{url}/photos", CROP),
}


@pytest.mark.parametrize("source", SOURCES)
def test_files_that_a_hook_rewrites_are_read_anew(source):
    Path("photos/cat").mkdir(parents=True)
    paths = [str(Path(f"photos/cat/{number}.png").absolute()) for number in range(16)]
    picture(12, 12).save(paths[0])
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    paint(0)

    def repaint(trainer, _):
        until(producers_are_idle)
        paint(trainer.current_epoch + 1)

    model = SeesGreys()
    with FileServer(".") as server:
        data = PrefetchDataModule(*(SOURCES[source](paths, server.url) for _ in range(2)), batch_size=2)
        trainer(callbacks=[LambdaCallback(on_train_epoch_end=repaint)], max_epochs=3).fit(model, data)
    assert model.seen["train"] == [(epoch, [epoch]) for epoch in range(3) for _ in range(8)]
    assert all(greys == [epoch] for epoch, greys in model.seen["val"])
