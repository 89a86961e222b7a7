"""The `folder` fixture's images in other formats, written by the tools that users write them with."""

import subprocess
from pathlib import Path

import pytest


def labelled(folder):
    return [(path, int(path.parent.name == "dog")) for path in sorted(folder.glob("*/*.jpg"))]


def write_tars(folder, target="shards", ending="tar"):
    webdataset = pytest.importorskip("webdataset")
    Path(target).mkdir(exist_ok=True)
    with webdataset.ShardWriter(f"{target}/train-%03d.{ending}", maxcount=5, verbose=0) as shards:
        for number, (path, label) in enumerate(labelled(folder)):
            about = {"kind": label, "name": path.parent.name}
            shards.write(
                {"__key__": f"{number:02}", "jpg": path.read_bytes(), "cls": label, "txt": f"é {number}", "json": about}
            )
    return target


def write_gnu_tar(folder, kind, target="gnu.tar"):
    inside = Path("tree") / ("ünï" * 40)
    inside.mkdir(parents=True, exist_ok=True)
    for number, (path, label) in enumerate(labelled(folder)):
        (inside / f"{number:02}.JPG").write_bytes(path.read_bytes())
        (inside / f"{number:02}.cls").write_text(f"{label}\n")
    subprocess.run(["tar", f"--format={kind}", "--sort=name", "-cf", target, "-C", "tree", "."], check=True)
    return target


def write_parquet(folder, target="parquet"):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label} for path, label in labelled(folder)
    ]
    for part in range(2):
        table = datasets.Dataset.from_list(rows[6 * part : 6 * part + 6], features)
        table.to_parquet(f"{target}/train-{part}.parquet", batch_size=4)
    return target


def frame(folder):
    rows = [(f"{path.parent.name}/{path.name}", path.parent.name) for path, _ in labelled(folder)]
    return pytest.importorskip("pandas").DataFrame(rows, columns=["file", "animal"])
