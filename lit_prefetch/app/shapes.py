"""A small data set of drawn shapes, so that the first run needs no download."""

import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from lit_prefetch._storage.disk_cache import cache_folder

CLASSES = ("circle", "cross", "square", "triangle")
_SIDE = 64
_PER_CLASS = {"train": 256, "val": 48}


def _draw(shape: str, rng: np.random.Generator) -> Image.Image:
    image = Image.fromarray((rng.integers(0, 70, 3) + rng.integers(0, 40, (_SIDE, _SIDE, 3))).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    colour = tuple(rng.integers(140, 256, 3).tolist())
    x, y = rng.integers(26, 39, 2).tolist()
    radius = int(rng.integers(12, 20))
    left = x - radius
    top = y - radius
    right = x + radius
    bottom = y + radius
    if shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    else:
        pen.line((left, y, right, y), colour, 7)
        pen.line((x, top, x, bottom), colour, 7)
    return image


def shapes_folder() -> Path:
    """The folder with ``train/`` and ``val/``. It is written once, into the cache."""
    root = cache_folder() / "shapes-v1"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            partial = root.with_name("shapes-partial")
            rng = np.random.default_rng(0)
            shutil.rmtree(partial, ignore_errors=True)
            for split, count in _PER_CLASS.items():
                for shape in CLASSES:
                    (partial / split / shape).mkdir(parents=True)
                    for number in range(count):
                        _draw(shape, rng).save(partial / split / shape / f"{number}.jpg", quality=90)
            partial.rename(root)
    return root
