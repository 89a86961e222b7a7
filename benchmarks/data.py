"""Lay the given photos out in the forms that the benchmarks read."""

import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import encode, example, framed

AT_LEAST = 1024
RELEASE = "699903e"


def _link(photos, root, count):
    (root / "all").mkdir(parents=True)
    for number in range(count):
        os.symlink(photos[number % len(photos)], root / "all" / f"{number:06}.jpg")


def _copy(photos, root, count):
    """Each copy has a comment of its own, as a cache would know a file that is only repeated."""
    (root / "all").mkdir(parents=True)
    for number in range(count):
        data = photos[number % len(photos)].read_bytes()
        comment = b"\xff\xfe\x00\x08%06d" % number
        (root / "all" / f"{number:06}.jpg").write_bytes(data[:2] + comment + data[2:])


def _write_pngs(photos, root, count, convert):
    """As `_copy`. Decoders ignore the number that follows the end of each file."""
    (root / "all").mkdir(parents=True)
    files = [encode(convert(Image.open(photo)), "PNG") for photo in photos]
    for number in range(count):
        (root / "all" / f"{number:06}.png").write_bytes(files[number % len(files)] + b"%06d" % number)


def _mask(photo):
    """Large regions of eight classes."""
    regions = photo.convert("L").resize((6, 6)).resize(photo.size)
    return regions.point(lambda value: value // 32)


def _mosaic(photos, rng):
    """12 megapixels with the detail of real photos, which an enlarged one would lack."""
    sheet = Image.new("RGB", (4000, 3000))
    for place in range(64):
        tile = Image.open(photos[rng.integers(len(photos))]).convert("RGB").resize((500, 375))
        sheet.paste(tile, (place % 8 * 500, place // 8 * 375))
    return sheet


def _as_a_phone_saves_it(path):
    """An MPO file, which is stored on its side and has a second, smaller image."""
    image, exif, target = Image.open(path), Image.Exif(), path.with_suffix(".mpo")
    exif[0x0112] = 6
    image.save(target, save_all=True, append_images=[image.resize((400, 300))], exif=exif, quality=90)
    return target


def _export_release(target):
    """Outside a clone there is no history, and that comparison then fails to run."""
    (target / "lit_prefetch").mkdir(parents=True)
    (target / "lit_prefetch/__init__.py").write_text("raise ImportError('the release is not in this git history')")
    archive = subprocess.run(["git", "archive", RELEASE, "lit_prefetch"], capture_output=True)
    if not archive.returncode:
        subprocess.run(["tar", "-x", "-C", target], input=archive.stdout, check=True)


def prepare(source, work):
    photos = sorted(path.resolve() for path in Path(source).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise SystemExit(f"{source} holds no JPEG photos; pass --photos FOLDER")
    photos = photos[: 4 * AT_LEAST]
    # A small set is repeated, so that an epoch is more than its start and end.
    count = -(-AT_LEAST // len(photos)) * len(photos) // 64 * 64
    _copy(photos, work / "photos", count)
    _write_pngs(photos, work / "png", count, lambda photo: photo.convert("RGB"))
    _write_pngs(photos, work / "masks", count, _mask)
    _link(photos, work / "tenfold", 10 * count)
    names = sorted(path.relative_to(work) for path in (work / "photos/all").iterdir())
    (work / "index.csv").write_text("".join(f"{name},a photo\n" for name in names))
    with tarfile.open(work / "photos.tar", "w") as shard:
        for name in names:
            shard.add(work / name, name.name)
    _export_release(work / "release")
    rng, large = np.random.default_rng(0), [work / f"large-{number}.jpg" for number in range(8)]
    for path in large:
        _mosaic(photos, rng).save(path, quality=90)
    _link(large, work / "large", 128)
    _link([_as_a_phone_saves_it(path) for path in large], work / "phone", 64)
    with open(work / "records", "wb") as records, open(work / "records.idx", "w") as index:
        for name in names:
            features = {"image/encoded": [(work / name).read_bytes()], "image/class/label": [0]}
            print(records.tell(), records.write(framed([example(features)])), file=index)
