"""Each script of docs/recipes.md, on small files of the names that it reads."""

import re
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests import media
from tests.datasets.formats import frame, write_tars
from tests.helpers import ROOT, run, write_folder
from tests.storage.servers import s3_server

pytestmark = pytest.mark.slow

SCRIPTS = dict(re.findall(r"^## (.*?)\n.*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S | re.M))
FABRIC = SCRIPTS.pop("Fabric")
RESUME = SCRIPTS.pop("Resume after a stop")
PREDICT = SCRIPTS.pop("Label new photos")
OTHER_LOOPS = [SCRIPTS.pop(title) for title in ("Accelerate", "Hugging Face's Trainer")]
MEDIA = {
    "Audio with a spectrogram": lambda: media.write_audio("audio", 4, seconds=3),
    "Video clips": lambda: media.write_videos("videos", 4, 20, 48, 64),
    "NIfTI volumes": lambda: media.write_scans("scans", 4, 66),
}
MODEL = SCRIPTS.pop("The model").replace("pretrained=True", "pretrained=False")


@pytest.fixture
def follow(monkeypatch, capsys, tmp_path):
    def run_recipe(title):
        Path("classifier.py").write_text(MODEL)
        Path("recipe.py").write_text(SCRIPTS[title].replace("max_epochs=10", "max_epochs=1"))
        monkeypatch.syspath_prepend(tmp_path)
        runpy.run_path(str(tmp_path / "recipe.py"), run_name="__main__")
        assert "lit_prefetch: training was" in capsys.readouterr().out

    return run_recipe


@pytest.mark.parametrize("title", [title for title in SCRIPTS if "bucket" not in title and title not in MEDIA])
def test_recipe(follow, title):
    for library in ("timm", "albumentations", "tokenizers", "pandas"):
        pytest.importorskip(library)
    import pandas as pd
    from tokenizers import Tokenizer, models, pre_tokenizers

    for split in ("train", "val"):
        write_folder(Path("photos", split))
    write_folder(Path("people"), [f"person{n}" for n in range(8)], 4)
    table = frame(Path("photos/train"))
    table.assign(id=table.file.str.removesuffix(".jpg"), breed=table.animal).to_csv("labels.csv")
    for name in ("images", "masks"):
        Path(name).mkdir()
    for number in range(4):
        Image.new("RGB", (60, 40), (number, 0, 0)).save(f"images/{number}.jpg")
        Image.new("L", (60, 40), number).save(f"masks/{number}.png")
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "good": 2}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    table.assign(text=["good film", "not good at all"] * 6, label=[1, 0] * 6).to_parquet("reviews.parquet")
    pd.DataFrame(np.ones((12, 3), np.float32), columns=["age", "income", "churned"]).to_parquet("customers.parquet")
    Path("tokens").mkdir()
    for name in ("train-0", "val-0"):
        np.arange(1100, dtype=np.uint16).tofile(f"tokens/{name}.bin")
    follow(title)


@pytest.mark.parametrize("title", MEDIA)
def test_a_cached_recipe_loads_each_file_once_and_reaches_stocks_weights(title, capsys, forked):
    def weights(script):
        Path("recipe.py").write_text(script.replace("max_epochs=10", "max_epochs=2"))
        torch.manual_seed(0)
        return runpy.run_path("recipe.py", run_name="__main__")["trainer"].lightning_module.state_dict()

    MEDIA[title]()
    ours = weights(SCRIPTS[title])
    assert "100% of 4 lookups after the first epoch" in capsys.readouterr().out
    stock = weights(re.sub(r"@lit_prefetch.cached|lit_prefetch.PrefetchCallback\(.*?\)", "", SCRIPTS[title]))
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
        follow("Shards in a bucket")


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
