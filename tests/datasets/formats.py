"""The `folder` fixture's images in other formats, written by the tools that users write them with."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.helpers import encode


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


def tar_of(members, name="one.tar"):
    with tarfile.open(name, "w:gz" if str(name).endswith("gz") else "w") as archive:
        for member, data in members:
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return name


def tar_with(keys, name="one.tar", size=1):
    """One text member for each key, which holds that key `size` times."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return tar_of([(f"{key}.txt", key.encode() * size) for key in keys], name)


def keys_of(data):
    return [record["__key__"] for record in data]


def write_rows(name, row_group_size=None, names=None, options=None, **columns):
    """A Parquet file. `names` are the classes that Hugging Face would state for the column `label`."""
    table = pyarrow.table(columns)
    if names is not None:
        features = {"label": {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, name, row_group_size=row_group_size, **(options or {}))
    return name


def grey(value, kind="PNG"):
    return encode(Image.new("RGB", (4, 4), (value,) * 3), kind)


def greys_of(data):
    return [int((sample["image"] if isinstance(sample, dict) else sample[0])[0, 0, 0]) for sample in data]
