"""``ImageFolder``: one folder a class."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lit_prefetch._core import files
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch.datasets.base import Images, Transform

_ENDINGS = "jpg jpeg jpe jfif mpo png apng webp avif bmp gif tif tiff ppm pgm pbm pnm"
EXTENSIONS = tuple(f".{ending}" for ending in _ENDINGS.split())


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _list(folder: str) -> tuple[list[str], list[str]]:
    """The visible subfolders and files of a folder, each sorted."""
    if files.is_url(folder):
        fs, inner = files.filesystem(folder)
        found = [(e["name"].rstrip("/").rsplit("/", 1)[-1], e["type"] == "directory") for e in fs.ls(inner, True)]
    else:
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir()) for entry in entries]
    found = sorted(entry for entry in found if _visible(entry[0]))
    return [name for name, is_folder in found if is_folder], [name for name, is_folder in found if not is_folder]


def subfolders(root: str) -> list[str]:
    try:
        return _list(root)[0]
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no folder {root}; give one with a subfolder for each class") from None


def _images_in(root: str, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    path = files.join(root, folder)
    real = path if files.is_url(path) else os.path.realpath(path)
    if real not in above:  # Else it is a link to a folder that holds it.
        folders, names = _list(path)
        yield from (f"{folder}/{name}" for name in names if name.lower().endswith(EXTENSIONS))
        for name in folders:
            yield from _images_in(root, f"{folder}/{name}", (*above, real))


class ImageFolder(Images):
    """``root/<class>/**/<image>`` as ``(image, label)``, with classes numbered in sorted order.

    Args:
        transform: A built-in crop, or any function of a Pillow image. Without one, the image is a uint8
            tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"``.
        classes: The class names to number by, so that a split which lacks a class keeps the labels.
    """

    def __init__(
        self,
        root: files.PathLike,
        transform: Transform | None = None,
        cache: int | str | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(transform, cache)
        self.root = files.absolute(root)
        folders = subfolders(self.root)
        self.classes = folders if classes is None else list(classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in folders if name not in self.class_to_idx]:
            raise DataError(f"{self.root} has the folders {unknown}, which are not among the classes")
        # One block of bytes: a forked worker would copy a list of strings as it counts references.
        names, ends, labels = bytearray(), [0], []
        for folder in folders:
            for name in _images_in(self.root, folder):
                names += os.fsencode(name)
                ends.append(len(names))
                labels.append(self.class_to_idx[folder])
        if not labels:
            raise DataError(f"{self.root} holds no images in class folders, such as {self.root}/cat/1.jpg")
        self._names, self._ends = bytes(names), np.array(ends, np.int64)
        self.targets = np.array(labels, np.int64)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index = self._checked(index)
        return self._image(index), int(self.targets[index])

    def sample_path(self, index: int) -> str:
        return f"{self.root}/{os.fsdecode(self._names[self._ends[index] : self._ends[index + 1]])}"

    def _image_bytes(self, index: int) -> bytes:
        return files.read(self.sample_path(index))

    def _fingerprint(self) -> str:
        return digest(self._names, self.targets)
