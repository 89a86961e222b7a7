import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from lit_prefetch.app import class_report
from tests.app.jobs import (
    FOLDER,
    OWN_MODEL,
    PHOTOS,
    QUIET,
    TINY,
    TWO_RANKS,
    checkpoint_in,
    images_scored,
    rows_of,
    score,
    write_colours,
    written,
)
from tests.datasets.formats import frame, write_parquet, write_tars
from tests.helpers import ROOT, write_folder
from tests.storage.servers import FileServer

pytestmark = pytest.mark.slow

LAST = ["ckpt_path=last", *QUIET]
SETTINGS = "lit_prefetch_settings"


def edited(path, edit):
    checkpoint = torch.load(path, weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, "edited.ckpt")
    return "ckpt_path=edited.ckpt"


def test_labels_are_numbered_by_the_checkpoints_classes(cli):
    write_colours("colours")
    cli(*FOLDER, "data.root=colours", "data.batch_size=9", "trainer.max_epochs=5")
    write_colours("fewer", ["green", "red"])
    output, _ = cli("validate", *PHOTOS, "data.root=fewer", *LAST)
    assert score(output, "val_top1") == 1
    assert [list(row.values()) for row in rows_of(written(output, "class_accuracy.csv"))] == [
        ["0", "blue", "0", "0", ""],
        ["1", "green", "20", "20", "1.0"],
        ["2", "red", "20", "20", "1.0"],
    ]

    shutil.move("fewer/red/0.png", "fewer/green/misfiled.png")
    Path("fewer/red/1.png").unlink()  # One rank then takes a step that is only padding.
    output, _ = cli("test", *PHOTOS, "data.root=fewer", *LAST, *TWO_RANKS, "data.batch_size=1")
    assert images_scored(output) == 39
    assert "0.9524  green (20 of 21)" in output
    assert Image.open(written(output, "confusion_matrix.png")).format == "PNG"

    Path("fewer/red").rename("fewer/pink")
    assert "['pink'], which are not among the classes" in cli("validate", *PHOTOS, "data.root=fewer", *LAST)[1]


def test_a_users_own_dataset_that_numbers_the_classes_otherwise_is_an_error(cli):
    cli(*FOLDER)
    write_folder(Path("dogs"), ["dog"])
    own = ["data.val._target_=lit_prefetch.datasets.ImageFolder", "+data.val.root=dogs"]
    assert "lacks ['cat']" in cli("validate", *own, *LAST)[1]
    assert cli("validate", *own, "+data.val.classes=[cat,dog]", "data.batch_size=1", *LAST)[1] is None


def test_the_checkpoint_carries_the_settings_and_a_typed_key_overrides_them(cli):
    settings = ["model.width=8", "data.val_fraction=0.4", "data.preprocess.mean=0.2", "data.preprocess.crop_pct=0.5"]
    fit, _ = cli(*FOLDER, *settings)
    output, _ = cli("validate", *PHOTOS, *LAST)
    assert score(output, "val_loss") == score(fit, "val_loss")
    assert images_scored(output) == 4
    for typed in ("data.image_size=224", "data.preprocess.mean=null", "data.preprocess.crop_pct=1"):
        assert score(cli("validate", *PHOTOS, *LAST, typed)[0], "val_loss") != score(fit, "val_loss"), typed
    assert images_scored(cli("validate", *PHOTOS, *LAST, "data.val_fraction=0.1")[0]) == 2
    message = cli("validate", *PHOTOS, *LAST, "model.width=16")[1]
    assert "size mismatch for net.0.weight" in message
    assert "\n" not in message


def test_a_checkpoint_of_weights_alone_carries_the_settings_but_resumes_nothing(cli):
    weights_alone = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,save_weights_only:true}"
    fit, _ = cli(*FOLDER, "data.preprocess.mean=0.2", f"+trainer.callbacks=[{weights_alone}]")
    assert score(cli("validate", *PHOTOS, *LAST)[0], "val_loss") == score(fit, "val_loss")
    assert "holds only weights" in cli(*FOLDER, f"ckpt_path={checkpoint_in(fit)}")[1]
    output, message = cli(*FOLDER, "ckpt_path=last")
    assert "holds only weights" in output
    assert "can resume none" in message


def test_a_key_of_the_users_own_config_file_overrides_the_checkpoint_too(cli):
    fit, _ = cli(*FOLDER)
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text("defaults: [image_folder, _self_]\nroot: photos\nimage_size: 48")
    output, status = cli("validate", "--config-dir", "conf", "data=mine", *LAST)
    assert status is None
    assert score(output, "val_loss") != score(fit, "val_loss")


def test_a_config_file_without_the_new_keys_still_gets_the_checkpoints_values(cli):
    fit, _ = cli(*FOLDER, "data.preprocess.std=0.05")
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text("_target_: lit_prefetch.app.data.image_folder\nroot: photos")
    output, _ = cli("validate", "--config-dir", "conf", "data=mine", *LAST)
    assert score(output, "val_loss") == score(fit, "val_loss")


@pytest.mark.parametrize("data", ["table", "tar", "parquet", "tfrecord", "dali_tfrecord", "index_file", "image_folder"])
def test_validation_needs_no_training_data_and_gives_the_scores_of_the_fit(cli, folder, data):
    more = []
    if data == "table":
        frame(folder).to_csv("photos/labels.csv")
        more = ["data.path=file", "data.label=animal"]
        train, val = "data.table=photos/labels.csv", "data.val_table=photos/labels.csv"
    elif data == "index_file":
        train, val = "data.path=index.txt", "data.val_path=index.txt"
    elif data == "image_folder":
        shutil.copytree(folder, "both/train")
        shutil.copytree(folder, "both/val")
        shutil.copytree(folder, "only/val")
        train, val = "data.root=both", "data.root=only"
    else:
        if data.startswith("dali"):
            pytest.importorskip("nvidia.dali")
        files = {"tar": write_tars, "parquet": write_parquet}.get(data, lambda _: "records")(folder)
        train, val = f"data.train_files={files}", f"data.val_files={files}"
    fit, _ = cli(f"data={data}", val, train, *more, *TINY)
    output, _ = cli("validate", f"data={data}", val, *more, *LAST, "data.batch_size=4")
    assert score(output, "val_loss") == score(fit, "val_loss")
    assert cli("predict", f"data={data}", train, *more, *LAST)[1] is None
    assert len(rows_of("predictions.csv")) == images_scored(output) * (2 if data == "image_folder" else 1)


def test_a_users_model_gets_its_settings_back_but_is_run_only_if_the_user_names_it(cli):
    code = "+model.activation={_target_:torch.nn.ReLU}"
    fit, _ = cli(*FOLDER, OWN_MODEL, "+model.hidden=7", "+model.api_key=not-to-be-shared", code)
    assert b"not-to-be-shared" not in Path(checkpoint_in(fit)).read_bytes()
    output, _ = cli("validate", *PHOTOS, *LAST, OWN_MODEL)
    assert score(output, "val_loss") == score(fit, "val_loss")
    assert "does not hold model.api_key, model.activation" in output
    assert f"add {OWN_MODEL}" in cli("validate", *PHOTOS, *LAST)[1]


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_opening_a_checkpoint_runs_no_code_that_it_names(cli, tmp_path, monkeypatch):
    path = checkpoint_in(cli(*FOLDER, OWN_MODEL)[0])
    validate = ["validate", *PHOTOS, *QUIET, OWN_MODEL]
    assert "mkdir" in cli(*validate, edited(path, lambda checkpoint: checkpoint.update(extra=MakesFolder())))[1]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "could run code" in cli(*validate, "ckpt_path=~/edited.ckpt")[1]
    with FileServer(tmp_path) as server:
        assert "could run code" in cli(*validate, f"ckpt_path={server.url}/edited.ckpt")[1]

        named = {"activation": {"_target_": "os.mkdir", "path": "ran"}, "api_key": "${oc.env:NO_SUCH_VARIABLE}"}
        edited(path, lambda checkpoint: checkpoint[SETTINGS]["model_settings"].update(named))
        assert cli(*validate, f"ckpt_path={server.url}/edited.ckpt")[1] is None
    assert not Path("ran").exists()


def test_files_that_are_no_checkpoints_of_this_release_get_a_short_message(cli):
    path = checkpoint_in(cli(*FOLDER)[0])
    assert "upgrade" in cli(*FOLDER, edited(path, lambda checkpoint: checkpoint[SETTINGS].update(version=3)))[1]
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    assert "not a Lightning checkpoint" in cli(*FOLDER, "ckpt_path=weights.pt")[1]


def test_a_checkpoint_of_237de29_validates_predicts_and_resumes(cli):
    """That release wrote it with `data.image_size=16 data.batch_size=9 model.width=4 trainer.max_epochs=5`."""
    write_colours("colours")
    write_colours("fewer", ["green", "red"])
    old = [f"ckpt_path={ROOT}/tests/release/237de29.ckpt", "data=image_folder", *QUIET]
    output, _ = cli("validate", *old, "data.root=fewer", "data.image_size=16")
    assert score(output, "val_top1") == 1
    assert "does not hold data.image_size" in cli("predict", *old, "data.root=fewer")[0]
    assert {row["class"] for row in rows_of("predictions.csv")} <= {"blue", "green", "red"}
    output, _ = cli(*old, "data.root=colours", "data.image_size=16", "data.batch_size=9", "trainer.max_epochs=6")
    assert checkpoint_in(output).endswith("epoch=5-step=36.ckpt")


def test_the_confusion_matrix_has_true_classes_as_rows():
    picture = class_report.draw_confusions({(0, 1): 5, (1, 1): 1, (1, 0): 1}, "ab".__getitem__)
    bottom = picture.height - 12
    shaded = [x for x in range(picture.width) if picture.getpixel((x, bottom - 40)) == class_report._FULL]
    half = [x for x in range(picture.width) if picture.getpixel((x, bottom)) == (143, 172, 208)]
    assert shaded == half[len(half) // 2 :]


def test_of_many_classes_the_most_confused_are_drawn():
    confusions = {(label, label): 9 for label in range(1000)} | {(700, 900): 3}
    drawn = class_report._classes_to_draw(confusions)
    assert len(drawn) == 40
    assert drawn[-2:] == [700, 900]
    assert max(class_report.draw_confusions(confusions, lambda label: "猫" * 500).size) < 2500
