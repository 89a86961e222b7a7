"""Labels keep their spelling, unlabelled samples are no class, and what is doubtful is never silent."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torchvision
from PIL import Image

from lit_prefetch import DataError, Loader, read_image, samplers
from lit_prefetch.datasets import ImageFolder, ImageTable, ParquetImages, TarImages, TFRecordImages
from tests.datasets.formats import grey, tar_of, write_rows
from tests.helpers import example, framed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SOURCES = ["csv", "jsonl", "parquet", "frame", "parquet images"]


def table_of(labels, source="csv", **options):
    names = [f"{number}.jpg" for number in range(len(labels))]
    if source == "parquet images":
        return ParquetImages(write_rows("t.parquet", 2, image=names, label=labels), **options)
    table = f"t.{source}"
    if source == "csv":
        with open(table, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file", "label"), *zip(names, labels, strict=True)])
    elif source == "jsonl":
        rows = ({"file": name, "label": label} for name, label in zip(names, labels, strict=True))
        Path(table).write_text("\n".join(map(json.dumps, rows)))
    elif source == "parquet":
        write_rows(table, file=names, label=labels)
    else:
        table = pandas.DataFrame({"file": names, "label": labels})
    return ImageTable(table, path="file", label="label", **options)


def labels_of(labels, source="csv", **options):
    data = table_of(labels, source, **options)
    return data.targets.tolist(), data.classes


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["1.1", "1.2", "1.10", "1.2.1"], None, ([0, 2, 1, 3], ["1.1", "1.10", "1.2", "1.2.1"])),
        (["1.1", "1.2", "1.10"], ["1.1", "1.2", "1.10"], ([0, 1, 2], ["1.1", "1.2", "1.10"])),
        (["007", "7", "07", "A7"], None, ([0, 2, 1, 3], ["007", "07", "7", "A7"])),
        (["007", "7", "7"], None, ([0, 1, 1], ["007", "7"])),
        (["1E3", "1000"], None, ([1, 0], ["1000", "1E3"])),
        (["2.0", "0", "1.000000000000000000e+00"], None, ([2, 0, 1], [0, 1, 2])),
        (["0", "1", "A", "B"], None, ([0, 1, 2, 3], [0, 1, "A", "B"])),
        ([0, 1, 2, -1], None, ([0, 1, 2, -1], [0, 1, 2])),
        ([-1, -1], None, ([-1, -1], [])),
        ([-1, 1, 1], None, ([0, 1, 1], [-1, 1])),
        (["+1", "-1"], None, ([1, 0], [-1, 1])),
        (["cat", "-1", "dog"], None, ([0, -1, 1], ["cat", "dog"])),
        ([1, -1], [0, 1], ([1, -1], [0, 1])),
        ([1, 0, -1], [-1, 0, 1], ([2, 1, 0], [-1, 0, 1])),
        ([7, 10], ["10", "7"], ([1, 0], ["10", "7"])),
        (["0", "NA"], [0, "NA"], ([0, 1], [0, "NA"])),
    ],
)
def test_every_source_numbers_labels_alike(source, labels, classes, expected):
    assert labels_of(labels, source, classes=classes) == expected


@pytest.mark.parametrize("source", SOURCES[1:])
def test_a_null_is_unlabelled(source):
    assert labels_of([1, None, 0], source) == ([1, -1, 0], [0, 1])
    assert labels_of(["dog", None, "cat"], source) == ([1, -1, 0], ["cat", "dog"])


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([*map(str, range(12)), "NA"], {}, r"(line 1[34]|row 12): 'label' is 'NA' in a column of numbers"),
        (["0", "#N/A", "?"], {}, "'#N/A' in a column of numbers"),
        (["001", "002", "l2"], {}, "'l2' in a column of numbers"),
        (["1.1", "1.10", "2"], {}, r"fractions such as '1.10'.*classes="),
        (["007"], {"classes": ["7"]}, "'007' is not among the classes"),
        (["['cat']", "['cat', 'dog']"], {}, "several labels"),
        (["('cat',)", "('cat', 'dog')"], {}, "several labels"),
        (["[0 1 1]", "[1 0 0]"], {}, "several labels"),
        ([["cat"], ["cat", "dog"]], {}, "several labels"),
    ],
)
def test_what_is_no_class_is_refused_with_its_cell(source, labels, options, message):
    with pytest.raises(DataError, match=message):
        table_of(labels, source, **options)


def test_tuples_in_a_frame_and_a_total_row():
    with pytest.raises(DataError, match=r"row 0.*several labels"):
        table_of([("cat",), ("cat", "dog")], "frame")
    Path("t.csv").write_text("file,label\na.jpg,1\nb.jpg,2\nTotal,3\n")
    with pytest.raises(DataError, match=r"line 4.*total row"):
        ImageTable("t.csv", path="file", label="label")


def test_the_class_names_of_a_parquet_file():
    path = write_rows("t.parquet", names=["cat", "dog"], image=[b""] * 4, label=[0, 1, -1, None])
    assert ParquetImages(path).targets.tolist() == [0, 1, -1, -1]
    assert ParquetImages(path, classes=["ant", "cat", "dog"]).targets.tolist() == [1, 2, -1, -1]
    with pytest.raises(DataError, match="row 1: 'label' is 2, but the file names 2 classes"):
        ParquetImages(write_rows("u.parquet", names=["cat", "dog"], image=[b""] * 2, label=[0, 2]))


def test_unlabelled_samples_of_tar_and_tfrecord():
    members = [("a.png", grey(0)), ("a.json", b'{"kind": null}'), ("b.png", grey(0)), ("b.json", b'{"kind": 1}')]
    assert TarImages(tar_of(members), label="kind").targets.tolist() == [-1, 1]
    features = [{"image/encoded": [grey(0)], "image/class/label": label} for label in ([1], [-1], [])]
    Path("records").write_bytes(framed(list(map(example, features))))
    assert TFRecordImages("records", label_offset=1).targets.tolist() == [0, -1, -1]


def draws(labels, sampler):
    return np.concatenate(list(Loader(range(len(labels)), 4, sampler=sampler, seed=0, num_workers=0)))


@pytest.mark.parametrize("none", [-1, None, float("nan"), "-1"])
def test_unlabelled_samples_keep_their_share_in_a_weighted_epoch(none):
    known = [0] * 150 + [1] * 48
    labels = [*(map(str, known) if none == "-1" else known), none, none]
    drawn = draws(labels, samplers.Weighted(labels=labels, num_samples=2000))
    assert np.histogram(drawn, [0, 150, 198, 200])[0].tolist() == pytest.approx([990, 990, 20], rel=0.1, abs=15)


def test_minus_one_and_one_are_balanced_as_two_classes():
    labels = [1] * 190 + [-1] * 10
    assert (draws(labels, samplers.Weighted(labels=labels, num_samples=2000)) >= 190).mean() == pytest.approx(0.5, 0.1)


def test_unlabelled_samples_are_no_identity():
    labels = [-1, 0, 0, -1, 1, 1]
    with pytest.warns(UserWarning, match="2 unlabelled"):
        assert sorted(draws(labels, samplers.Identity(2, labels=labels))) == [1, 2, 4, 5]


def test_a_target_transform_is_named(folder):
    data = torchvision.datasets.ImageFolder(folder, lambda image: 0, target_transform=lambda label: 0)
    with pytest.warns(UserWarning, match="target_transform"):
        len(Loader(data, sampler=samplers.Weighted()))
    assert len(Loader(data, 1, sampler=samplers.Weighted(labels=[0] * 12))) == 12


def test_a_flat_folder_with_classes_is_named(folder):
    with pytest.warns(UserWarning, match="has no class folders"):
        ImageFolder(folder / "cat", classes=["cat", "dog"])


def test_a_grey_mask_keeps_its_classes_as_a_palette_image():
    Image.fromarray(np.array([[0, 1, 2, 255]], np.uint8)).save("mask.png")
    assert read_image("mask.png", mode="P").ravel().tolist() == [0, 1, 2, 255]


def test_names_with_dots_in_a_tar_are_explained():
    members = [(f"{kind}.{number}.jpg", grey(0)) for kind in ("cat", "dog") for number in range(3)]
    with pytest.raises(DataError, match="ends at the first dot"):
        TarImages(tar_of(members), label=None)[0]


def test_a_checkpoint_of_a_sampler_that_balanced_minus_one_says_so():
    loader = Loader(range(4), 2, sampler=samplers.Weighted(labels=[0, 1, 1, -1]), seed=0)
    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="sampler has changed .* with -1 as no class"):
        loader.load_state_dict({**state, "sampler": repr(loader.sampler)})  # As earlier releases named it.
