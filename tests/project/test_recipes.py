"""Each script of examples/recipes and the tutorial's, on small files of the names that it reads."""

import math
import re
import runpy
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from PIL import Image

from tests import media
from tests.datasets.formats import frame, write_tars
from tests.helpers import ROOT, run, write_folder
from tests.images.stand_ins import WithoutKernels, using
from tests.storage.servers import s3_server

pytestmark = pytest.mark.slow

SCRIPTS = {path.stem: path.read_text() for path in (ROOT / "examples/recipes").glob("*.py")}
FABRIC = SCRIPTS.pop("with_fabric")
RESUME = SCRIPTS.pop("resume")
PREDICT = SCRIPTS.pop("predict")
OTHER_LOOPS = [SCRIPTS.pop(name) for name in ("with_accelerate", "hugging_face_trainer")]
MEDIA = {
    "audio": lambda: media.write_audio("audio", 4, seconds=3),
    "video": lambda: media.write_videos("videos", 4, 20, 48, 64),
    "volumes": lambda: media.write_scans("scans", 4, 66),
}
MODEL = SCRIPTS.pop("classifier").replace('"resnet18", pretrained=True', '"test_resnet"')


def has_each_photo(batch):
    images, labels = batch
    assert images.shape == (12, 3, 224, 224)
    assert images.min() < 0 < images.max()
    assert sorted(labels.tolist()) == [0] * 6 + [1] * 6


def has_mixed_labels(batch):
    _, labels = batch
    torch.testing.assert_close(labels.sum(0), torch.tensor([6.0, 6.0]))
    assert ((labels > 0) & (labels < 1)).any()


def has_eight_views(batch):
    views, _ = batch
    assert [view.shape for view in views] == [(12, 3, 224, 224)] * 2 + [(12, 3, 96, 96)] * 6
    assert not torch.equal(views[0], views[1])


def pairs_images_with_their_masks(batch):
    assert batch["mask"].shape == (4, 256, 256)
    by_redness = batch["image"][:, 0].mean((1, 2)).argsort()
    assert [mask.unique().item() for mask in batch["mask"][by_redness]] == [0, 1, 2, 3]


def has_four_images_of_eight_people(batch):
    images, labels = batch
    assert images.shape == (32, 3, 256, 128)
    assert Counter(labels.tolist()) == dict.fromkeys(range(8), 4)


def has_both_breeds(batch):
    images, labels = batch
    assert images.shape == (12, 3, 224, 224)
    assert set(labels.tolist()) == {0, 1}


def has_padded_texts(batch):
    tokens, labels = batch
    assert tokens[labels == 0].tolist() == [[1, 2, 1, 1]] * 6
    assert tokens[labels == 1].tolist() == [[2, 1, 0, 0]] * 6


def has_texts_of_one_length(batch):
    assert batch["input_ids"].unique(dim=0).tolist() in ([[2]], [[1, 2, 1]])
    assert torch.equal(batch["input_ids"][:, 1:], batch["labels"][:, :-1])


def has_each_window(batch):
    assert sorted(batch.flatten().tolist()) == list(range(4 * 257))
    assert (batch.diff() == 1).all()


def has_the_training_rows(batch):
    assert {name: column.tolist() for name, column in batch.items()} == {
        name: [1.0] * 11 for name in ("age", "income", "churned")
    }


# What the first batch of each recipe must be like.
FIRST_BATCHES = {
    "bucket": has_each_photo,
    "csv_labels": has_both_breeds,
    "dino_views": has_eight_views,
    "mixup": has_mixed_labels,
    "own_records": has_each_photo,
    "reidentification": has_four_images_of_eight_people,
    "segmentation": pairs_images_with_their_masks,
    "tabular": has_the_training_rows,
    "token_budget": has_texts_of_one_length,
    "token_files": has_each_window,
    "tokenized_text": has_padded_texts,
    "with_albumentations": has_each_photo,
}


@pytest.fixture
def follow(monkeypatch, capsys, tmp_path):
    def run_recipe(name):
        Path("classifier.py").write_text(MODEL)
        Path("recipe.py").write_text(SCRIPTS[name].replace("max_epochs=10", "max_epochs=1"))
        monkeypatch.syspath_prepend(tmp_path)
        steps = []
        monkeypatch.setattr(LightningModule, "on_train_batch_end", lambda _, *step: steps.append(step))
        runpy.run_path(str(tmp_path / "recipe.py"), run_name="__main__")
        assert "lit_prefetch: training was" in capsys.readouterr().out
        output, batch, _ = steps[0]
        assert 0 < output["loss"] < math.inf
        FIRST_BATCHES[name](batch)

    return run_recipe


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() - MEDIA.keys() - {"bucket"}))
def test_recipe(follow, name):
    for library in ("timm", "albumentations", "tokenizers", "pandas"):
        pytest.importorskip(library)
    import pandas as pd
    from tokenizers import Tokenizer, models, pre_tokenizers

    for split in ("train", "val"):
        write_folder(Path("photos", split))
    write_folder(Path("people"), [f"person{n}" for n in range(8)], 4)
    table = frame(Path("photos/train"))
    table.assign(id=table.file.str.removesuffix(".jpg"), breed=table.animal).to_csv("labels.csv")
    for kind in ("images", "masks"):
        Path(kind).mkdir()
    for number in range(4):
        Image.new("RGB", (60, 40), (60 * number, 0, 0)).save(f"images/{number}.jpg")
        Image.new("L", (60, 40), number).save(f"masks/{number}.png")
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "good": 2}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    table.assign(text=["good film", "not good at all"] * 6, label=[1, 0] * 6).to_parquet("reviews.parquet")
    pd.DataFrame(np.ones((12, 3), np.float32), columns=["age", "income", "churned"]).to_parquet("customers.parquet")
    Path("tokens").mkdir()
    for split in ("train", "val"):
        np.arange(1100, dtype=np.uint16).tofile(f"tokens/{split}-0.bin")
    follow(name)


@pytest.mark.parametrize("name", MEDIA)
def test_a_cached_recipe_loads_each_file_once_and_reaches_stocks_weights(name, capsys, forked):
    def weights(script):
        Path("recipe.py").write_text(script.replace("max_epochs=10", "max_epochs=2"))
        torch.manual_seed(0)
        return runpy.run_path("recipe.py", run_name="__main__")["trainer"].lightning_module.state_dict()

    MEDIA[name]()
    ours = weights(SCRIPTS[name])
    assert "100% of 4 lookups after the first epoch" in capsys.readouterr().out
    stock = weights(re.sub(r"@lit_prefetch.cached|lit_prefetch.PrefetchCallback\(.*?\)", "", SCRIPTS[name]))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_accelerate_and_hugging_faces_trainer(with_transformers):
    write_folder(Path("photos/train"), each=2)
    Path("classifier.py").write_text(MODEL)
    for number, script in enumerate(OTHER_LOOPS):
        Path(f"recipe{number}.py").write_text(script.replace("EPOCHS = 10", "EPOCHS = 2").replace("224", "32"))
    code = "import runpy; [runpy.run_path(f'recipe{number}.py', run_name='__main__') for number in range(2)]"
    assert run("-c", code, env=with_transformers).stdout.count("100% of 4 lookups after the first epoch") == 2


def test_shards_in_a_bucket(follow, folder, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    with s3_server() as (options, _):
        store = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        store.mkdir("my-bucket")
        for shard in Path(write_tars(folder)).iterdir():
            store.pipe_file(f"my-bucket/{shard.name}", shard.read_bytes())
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
        for name, value in zip(names, options.values(), strict=True):
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        follow("bucket")


def test_each_step_of_the_tutorial_gives_stocks_weights(monkeypatch, tmp_path, capsys, forked):
    pytest.importorskip("timm")
    write_folder(Path("photos/train"), each=2)
    Path("classifier.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    script, *lines = re.findall(r"```python\n(.*?)\n```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    stock_line = "trainer = L.Trainer(max_epochs=3)"

    def weights(line):
        Path("train.py").write_text("import lit_prefetch\n" + script.replace(stock_line, line).replace("224", "64"))
        return runpy.run_path("train.py", run_name="__main__")["trainer"].lightning_module.state_dict()

    expected = weights(stock_line)
    for line in lines:
        with using(WithoutKernels()):
            torch.testing.assert_close(weights(line), expected, rtol=0, atol=0)
    assert capsys.readouterr().out.count("lit_prefetch: training was") == len(lines) == 3


def test_fabric_goes_on_to_the_same_weights(monkeypatch, tmp_path):
    pytest.importorskip("timm")
    write_folder(Path("photos/train"), each=3)
    Path("classifier.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)

    def train_until(steps, seed):
        script = FABRIC.replace("STEPS = 1000", f"STEPS = {steps}").replace("SAVE_EVERY = 100", "SAVE_EVERY = 2")
        Path("recipe.py").write_text(script.replace("train, 64,", "train, 2,"))
        torch.manual_seed(seed)
        return runpy.run_path(str(tmp_path / "recipe.py"), run_name="__main__")["net"].state_dict()

    train_until(2, seed=0)
    resumed = train_until(4, seed=1)
    Path("last.ckpt").unlink()
    torch.testing.assert_close(resumed, train_until(4, seed=0), rtol=0, atol=0)


def test_a_stopped_script_goes_on_to_the_same_weights_and_labels_new_photos(monkeypatch, tmp_path, capsys):
    pytest.importorskip("timm")
    write_folder(Path("photos/train"), each=3)
    write_folder(Path("new_photos"), ["monday", "tuesday"], 2)
    Path("classifier.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    from classifier import Classifier

    def follow(script, seed):
        small = script.replace("max_epochs=10", "max_epochs=2").replace("train, 64,", "train, 2,").replace("224", "32")
        Path("recipe.py").write_text(small)
        torch.manual_seed(seed)
        return runpy.run_path(str(tmp_path / "recipe.py"), run_name="__main__")

    def stop_in_step_two(self, batch, batch_idx):
        if batch_idx == 1:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classifier, "on_train_batch_start", stop_in_step_two)
        follow(RESUME, seed=0)
    resumed = follow(RESUME, seed=1)["trainer"].lightning_module.state_dict()

    follow(PREDICT, seed=2)
    assert len(re.findall(r"new_photos/\w+day/\d.jpg (cat|dog)\n", capsys.readouterr().out)) == 4

    shutil.rmtree("checkpoints")
    unbroken = follow(RESUME, seed=0)["trainer"].lightning_module.state_dict()
    shutil.rmtree("checkpoints")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
