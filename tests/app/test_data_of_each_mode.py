"""A mode scores or labels only the data that was asked for, and `check` reads what that mode would."""

import shutil
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from tests.app.jobs import FOLDER, OWN_MODEL, PHOTOS, QUIET, TINY, TWO_RANKS, images_scored, rows_of
from tests.datasets.formats import frame, write_parquet, write_tars
from tests.helpers import write_folder

pytestmark = pytest.mark.slow

LAST = ["ckpt_path=last", *QUIET]
SETS = ["data=image_folder", "data.root=sets"]


@pytest.fixture
def sets():
    for name, each in (("train", 4), ("val", 2), ("test", 3)):
        write_folder(Path("sets", name), each=each)


def test_a_fit_says_what_it_found_and_test_scores_the_test_folder(cli, sets):
    assert "Found 8 images to train on and 4 images to validate on, in 2 classes." in cli(*SETS, *TINY)[0]
    assert images_scored(cli("test", *SETS, *LAST)[0]) == 6
    assert images_scored(cli("validate", *SETS, *LAST)[0]) == 4
    shutil.rmtree("sets/train")
    assert images_scored(cli("test", *SETS, *LAST)[0]) == 6
    shutil.rmtree("sets/test")
    assert "no test data" in cli("test", *SETS, *LAST)[1]


def test_a_users_own_app_gets_the_test_folder(sets):
    with initialize_config_module("lit_prefetch.conf", version_base="1.3"):
        data = instantiate(compose("config", SETS).data)
    assert len(data.test_dataloader().dataset) == 6


def test_the_data_that_a_fit_divided_is_no_test_data(cli, folder):
    frame(folder).to_csv("photos/labels.csv")
    frame(folder)[:5].to_csv("photos/others.csv")
    columns = ["data=table", "data.path=file", "data.label=animal"]
    cli(*FOLDER)
    assert "no test data" in cli("test", *PHOTOS, *LAST)[1]
    cli(*columns, "data.table=photos/labels.csv", *TINY)
    assert "no test data" in cli("test", *columns, "data.table=photos/labels.csv", *LAST)[1]
    assert images_scored(cli("test", *columns, "data.table=photos/others.csv", *LAST)[0]) == 5


@pytest.mark.parametrize("data", ["table", "tar", "parquet", "tfrecord", "dali_tfrecord", "index_file"])
def test_test_needs_files_of_its_own(cli, folder, data):
    keys = ["train_files", "val_files", "test_files"]
    more = []
    if data == "table":
        frame(folder).to_csv("photos/labels.csv")
        keys, files, more = ["table", "val_table", "test_table"], "photos/labels.csv", ["path=file", "label=animal"]
    elif data == "index_file":
        keys, files = ["path", "val_path", "test_path"], "index.txt"
    else:
        if data.startswith("dali"):
            pytest.importorskip("nvidia.dali")
        files = {"tar": write_tars, "parquet": write_parquet}.get(data, lambda _: "records")(folder)
    train, val, test = (f"data.{key}={files}" for key in keys)
    common = [f"data={data}", *(f"data.{override}" for override in more)]
    cli(*common, train, val, *TINY)
    assert f"add data.{keys[2]}=" in cli("test", *common, train, val, *LAST)[1]
    assert "test_top1" in cli("test", *common, test, *LAST)[0]


def test_a_users_own_validation_set_is_no_test_data(cli):
    cli(*FOLDER)
    own = ["data.val._target_=lit_prefetch.datasets.ImageFolder", "+data.val.root=photos"]
    assert "no test data" in cli("test", *PHOTOS, *own, *LAST)[1]


@pytest.mark.parametrize("mode", ["fit", "validate", "predict"])
def test_a_checkpoint_of_photos_never_gets_the_demos_shapes_unasked(cli, mode):
    cli(*FOLDER)
    shutil.copy(next(Path("outputs").rglob("epoch=*.ckpt")), "photos.ckpt")
    Path("predictions.csv").write_text("earlier")
    assert "name your data" in cli(mode, "ckpt_path=photos.ckpt")[1]
    assert Path("predictions.csv").read_text() == "earlier"


def test_a_checkpoint_of_the_demo_needs_no_data(cli):
    cli(*TINY, "trainer.limit_train_batches=1", "trainer.limit_val_batches=1")
    assert images_scored(cli("validate", *LAST)[0]) == 192


@pytest.mark.parametrize("more", [[], ["data.batch_size=1", *TWO_RANKS], [OWN_MODEL]], ids=["one", "two ranks", "own"])
def test_predict_labels_all_but_the_damaged_photos_and_fails(cli, more):
    cli(*FOLDER, *([OWN_MODEL] if OWN_MODEL in more else []))
    write_folder(Path("new"), each=20)
    predict = ["predict", *PHOTOS, "data.root=new", *LAST, *more]
    cli(*predict)
    whole = [list(row.values())[:2] for row in rows_of("predictions.csv")]
    damaged = Path("new/dog/7.jpg").absolute()
    intact = damaged.read_bytes()
    damaged.write_bytes(intact[:100])

    output, status = cli(*predict)
    assert "predictions.failed.csv" in status
    assert str(damaged) in output
    assert "replaced" not in output
    assert [row["path"] for row in rows_of("predictions.failed.csv")] == [str(damaged)]
    assert len(whole) == 40
    assert [list(row.values())[:2] for row in rows_of("predictions.csv")] == [r for r in whole if r[0] != str(damaged)]

    damaged.write_bytes(intact)
    assert cli(*predict)[1] is None
    assert not Path("predictions.failed.csv").exists()


def test_check_reads_what_a_mode_would(cli, sets):
    def bad_files(*mode):
        output, status = cli("check", *mode, *SETS)
        found = {name for name in ("val/cat/0.jpg", "test/cat/0.jpg", "sets/loose.jpg") if name in output}
        assert bool(status) == bool(found)
        return found

    assert bad_files() == set()
    for name in ("val/cat/0.jpg", "test/cat/0.jpg", "loose.jpg"):
        Path("sets", name).write_bytes(b"")
    assert bad_files() == {"val/cat/0.jpg", "test/cat/0.jpg"}
    assert bad_files("fit") == bad_files("validate") == {"val/cat/0.jpg"}
    assert bad_files("test") == {"test/cat/0.jpg"}
    assert bad_files("predict") == {"val/cat/0.jpg", "test/cat/0.jpg", "sets/loose.jpg"}
