import re
import sys
from pathlib import Path

import pytest

from lit_prefetch import PrefetchDataModule
from lit_prefetch._utils import progress
from lit_prefetch.app.progress import say_what_was_found
from tests.app.jobs import FOLDER, PHOTOS, TWO_RANKS
from tests.helpers import Numbers, run, write_image_records

pytestmark = pytest.mark.slow

EPOCH_LINE = r"Epoch (\d): step \d+, \d+ s, .*val_top1"


def log_files():
    return "".join(path.read_text() for path in Path("outputs").rglob("lit-prefetch.log"))


@pytest.mark.parametrize("ranks", [[], TWO_RANKS], ids=["one rank", "two"])
def test_each_epoch_gets_one_line_in_the_output_and_in_the_log_file(cli, ranks):
    output, _ = cli(*PHOTOS, "data.image_size=16", "data.batch_size=3", "trainer.max_epochs=2", *ranks)
    assert re.findall(EPOCH_LINE, output) == re.findall(EPOCH_LINE, log_files()) == ["0", "1"]
    assert "\r" not in output


def test_long_work_gets_lines_on_the_way(cli, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    cli(*FOLDER)
    for mode in ("check", "predict"):
        cli(mode, *FOLDER, "ckpt_path=last")
    lines = ["Listing: 2 of 2", "Epoch 0, batches: 1 of 3", "Validating, batches: 0 of 1", "Checking train: 9 of 10"]
    assert [line for line in [*lines, "Predicting, batches: 2 of 3"] if line not in log_files()] == []


def test_a_terminal_gets_the_bar_and_its_log_file_the_lines(folder):
    job = ["-m", "lit_prefetch", *PHOTOS, "data.image_size=16", "trainer.max_epochs=1"]
    in_terminal = "import pty, sys; pty.spawn(['sh', '-c', 'stty cols 80 rows 24; exec \"$0\" \"$@\"', *sys.argv[1:]])"
    output = run("-c", in_terminal, sys.executable, *job, input="").stdout
    assert "Epoch 0" in output
    assert not re.search(EPOCH_LINE, output)
    assert re.findall(EPOCH_LINE, log_files()) == ["0"]


def test_reading_a_table_and_writing_indexes_get_lines(cli, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    cli("check", "data=index_file", "data.path=index.txt")
    write_image_records("more", range(3))
    cli("index", "data=tfrecord", "data.train_files=[records,more]")
    assert "Reading blocks of a table: 1" in log_files()
    assert "Writing indexes: 2 of 2" in log_files()


def test_the_samples_of_several_datasets_are_counted(caplog):
    data = PrefetchDataModule([Numbers(5), Numbers(7)], {"a": Numbers(1), "b": Numbers(2)})
    with caplog.at_level("INFO", "lit_prefetch"):
        say_what_was_found(data, "fit", [], "samples")
    assert "Found 12 samples to train on and 3 samples to validate on." in caplog.text
