import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from PIL import Image

from lit_prefetch import Loader
from tests.app.jobs import FOLDER, PHOTOS, QUIET, checkpoint_in, rows_of, score, signal_at, weights_in, write_colours

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.slow

UNTRAINED = ["model=timm", "model.pretrained=false", *QUIET, "trainer.max_epochs=1"]


def test_the_whole_job_with_a_pretrained_model(cli):
    try:
        pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    write_colours("colours", each=9)
    data = ["data=image_folder", "data.root=colours", *QUIET]
    augment = ["data.augment.policy=rand", "data.augment.erasing=0.5", "model.mixup=0.2", "model.cutmix=1"]
    model = ["model=timm", "model.name=timm/resnet18.a1_in1k", "model.lr=0.0001"]
    job = [*data, *model, *augment, "data.image_size=40", "data.batch_size=12", "trainer.max_epochs=2"]

    assert cli(*job, signal_at(signal.SIGTERM))[1] == 143
    resumed, status = cli(*job, "ckpt_path=last")
    assert status is None
    validated, status = cli("validate", *data, "ckpt_path=last")
    assert status is None
    assert score(validated, "val_loss") == score(resumed, "val_loss")
    assert cli("predict", *data, "ckpt_path=last")[1] is None
    assert len(rows_of("predictions.csv")) == 27

    weights = weights_in(resumed)
    torch.testing.assert_close(weights["net.conv1.weight"], pretrained.conv1.weight, rtol=0, atol=0.001)
    torch.testing.assert_close(weights, weights_in(cli(*job)[0]), rtol=0, atol=0)
    shutil.rmtree("outputs")  # Each checkpoint has 130 MB.


def check_evaluation_against_timm(cli, monkeypatch, name):
    """Return timm's data config for the model."""
    from lit_prefetch.app.timm_model import TimmClassifier

    seen = []
    step = TimmClassifier._evaluate
    monkeypatch.setattr(TimmClassifier, "_evaluate", lambda *args: seen.append(args[1][0]) or step(*args))
    shutil.copytree("photos", "both/train")
    shutil.copytree("photos", "both/val")
    data = ["data=image_folder", "data.root=both"]
    cli(*data, *UNTRAINED, f"model.name={name}")
    cli("validate", *data, "ckpt_path=last")

    config = timm.data.resolve_model_data_config(timm.create_model(name))
    transform = timm.data.create_transform(**config)
    expected = torch.stack([transform(Image.open(path)) for path in sorted(Path("both/val").glob("*/*"))])
    assert len(seen) == 3
    for images in seen:
        torch.testing.assert_close(images, expected)
    return config


def test_size_and_normalisation_are_the_models(cli, monkeypatch):
    config = check_evaluation_against_timm(cli, monkeypatch, "test_vit.r160_in1k")
    assert (config["input_size"], config["mean"]) == ((3, 160, 160), (0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    "changes",
    [{}, {"crop_mode": "squash"}, {"crop_mode": "border"}, {"crop_pct": 1.15}, {"input_size": [3, 96, 160]}],
    ids=str,
)
def test_evaluation_gets_what_timms_own_transform_gives(cli, monkeypatch, changes):
    saved = timm.get_pretrained_cfg("test_resnet.r160_in1k").to_dict(remove_source=True) | changes
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": saved}))
    config = check_evaluation_against_timm(cli, monkeypatch, f"local-dir:{Path('model').absolute()}")
    assert config["mean"] == [0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    "model",
    [["model.name=test_vit", "data.image_size=32"], ["model.name=test_resnet", "data.preprocess.crop_mode=squash"]],
)
def test_timm_loads_the_best_weights_and_gives_the_commands_predictions(cli, model):
    fit, _ = cli(*PHOTOS, *UNTRAINED, *model, "trainer.max_epochs=3", "data.preprocess.mean=0.3")
    cli("predict", *PHOTOS, *QUIET, "ckpt_path=best")
    rows = rows_of("predictions.csv")

    net = timm.create_model(re.search(r"Weights for timm: (.*)", fit)[1], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    scores, labels = net(torch.stack([transform(Image.open(row["path"])) for row in rows])).softmax(1).max(1)
    assert [net.pretrained_cfg["label_names"][label] for label in labels] == [row["class"] for row in rows]
    assert scores.tolist() == pytest.approx([float(row["score"]) for row in rows], abs=1e-5)


def test_a_transformer_is_built_for_a_typed_size(cli):
    fit, status = cli(*PHOTOS, *UNTRAINED, "model.name=test_vit", "data.image_size=32")
    assert status is None
    assert weights_in(fit)["net.pos_embed"].shape[1] == 5
    output, _ = cli("validate", *PHOTOS, f"ckpt_path={checkpoint_in(fit)}")
    assert score(output, "val_loss") == score(fit, "val_loss")


def test_without_timm_the_message_names_the_extra(cli, monkeypatch):
    import lit_prefetch.app.timm_model

    monkeypatch.delattr(lit_prefetch.app, "timm_model")
    monkeypatch.delitem(sys.modules, "lit_prefetch.app.timm_model")
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "needs the extra `timm`" in cli(*FOLDER, "model=timm")[1]


@pytest.mark.parametrize(
    "key", ["flip=0", "min_scale=0.9", "policy=rand", "policy=auto", "color_jitter=0.4", "erasing=1"]
)
def test_each_augmentation_changes_the_training_images_alone_and_repeatably(folder, key):
    def batches(*overrides, workers=0):
        with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
            data = instantiate(compose("config", [*PHOTOS, "data.image_size=48", *overrides]).data)
        return [next(iter(Loader(part, 12, seed=0, num_workers=workers)))[0] for part in (data.train, data.val)]

    plain_train, plain_val = batches()
    train, val = batches(f"data.augment.{key}")
    assert (train.shape, train.dtype) == (plain_train.shape, torch.uint8)
    assert not torch.equal(train, plain_train)
    assert torch.equal(val, plain_val)
    assert torch.equal(train, batches(f"data.augment.{key}", workers=3)[0])
