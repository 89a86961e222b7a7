import shutil
from pathlib import Path

import pytest

from lit_prefetch.app.spreadsheet import write_csv
from tests.app.jobs import FOLDER, OWN_MODEL, PHOTOS, QUIET, TWO_RANKS, rows_of
from tests.datasets.formats import frame
from tests.helpers import write_folder

pytestmark = pytest.mark.slow

PREDICT = ["predict", *PHOTOS, "ckpt_path=last", *QUIET]


def test_every_image_in_the_folder_gets_one_row_on_any_number_of_ranks(cli, folder):
    cli(*FOLDER)
    write_folder(Path("new"), ["monday", "tuesday/evening", "train/cat", "val/cat"], 5)
    shutil.copy(folder / "cat/0.jpg", "new/loose.JPG")
    Path("new/notes.txt").write_text("no image")
    Path("new/monday/camera.CR2").write_text("a format that Pillow lacks")
    log, status = cli(*PREDICT, "data.root=new")
    assert status is None
    assert "1 with .cr2, 1 with .txt" in log
    rows = rows_of("predictions.csv")
    assert sorted(row["path"] for row in rows) == sorted(map(str, Path("new").absolute().rglob("*.[jJ]*")))
    assert len(rows) == 21

    assert cli(*PREDICT, "data.root=new", "data.batch_size=1", *TWO_RANKS)[1] is None
    on_two = rows_of("predictions.csv")
    assert [(row["path"], row["class"]) for row in on_two] == [(row["path"], row["class"]) for row in rows]
    assert [float(row["score"]) for row in on_two] == pytest.approx([float(row["score"]) for row in rows], abs=1e-5)


def test_a_folder_without_images_is_an_error(cli):
    cli(*FOLDER)
    Path("empty/monday").mkdir(parents=True)
    assert "holds no images" in cli(*PREDICT, "data.root=empty")[1]


def test_every_row_of_a_table_without_labels_is_predicted(cli, folder):
    cli(*FOLDER)
    frame(folder)[["file"]].to_csv("photos/new.csv")
    assert cli("predict", "data=table", "data.table=photos/new.csv", "data.path=file", "ckpt_path=last")[1] is None
    assert len(rows_of("predictions.csv")) == 12


def test_a_users_model_gets_a_column_for_each_value_of_a_sample(cli):
    cli(*FOLDER, OWN_MODEL)

    def predicted(output, *more):
        log, status = cli(*PREDICT, OWN_MODEL, f"+model.output={output}", *more)
        assert status is None
        return rows_of("predictions.csv"), log

    rows, _ = predicted("numbers", "data.root=photos/dog")
    assert [Path(row["path"]).name for row in rows] == [f"{number}.jpg" for number in range(6)]
    assert {row["prediction"] for row in rows} <= {"0", "1", "2"}

    rows, _ = predicted("tuple", "data.batch_size=2")
    assert [row["prediction_1"] for row in rows] == ["0"] * 6 + ["1"] * 6

    assert list(predicted("vectors")[0][0]) == ["path", "prediction_0", "prediction_1", "prediction_2"]
    assert len({float(row["prediction"]) for row in predicted("squeezed", "data.batch_size=11")[0]}) == 12

    rows, log = predicted("dict")
    assert list(rows[0].values())[1:] == ["'=1+1", "0"]
    assert "leaves out mask" in log

    rows, log = predicted("images")
    assert [list(row) for row in rows] == [["path"]] * 12
    assert "leaves out prediction" in log


def test_no_text_becomes_a_formula_in_a_spreadsheet():
    changed = ["=1+1", "+1", "-x", "@a", " =1", "\tx"]
    kept = ["cat", "7", "007", "1.10", "a,b", 'a"b', "a\nb", "猫", "2024/cat.jpg"]
    write_csv(Path("names.csv"), ["name"], [[name] for name in [*changed, *kept, -0.5, "bad\udcff"]])
    expected = [*(f"'{name}" for name in changed), *kept, "-0.5", "bad\\udcff"]
    assert [row["name"] for row in rows_of("names.csv")] == expected
