"""``ImageFolder``: one folder a class."""

import os
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch._core.traits import KeptOn
from lit_prefetch._storage import files
from lit_prefetch.datasets.base import Transform
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.datasets.records import Records

_ENDINGS = "jpg jpeg jpe jfif mpo png apng webp avif bmp gif tif tiff ppm pgm pbm pnm"
EXTENSIONS = tuple(f".{ending}" for ending in _ENDINGS.split())
_TOOL_FOLDERS = {
    "__MACOSX",
    "@eaDir",
    "#recycle",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "__pycache__",
}


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in _TOOL_FOLDERS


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


class _FolderRecords(Records):
    thread_safe = known_code = True

    def __init__(self, root: str, labels: dict[str, int]) -> None:
        # One block of bytes: a forked worker would copy a list of strings as it counts references.
        names, ends, targets = bytearray(), [0], []
        for folder, label in labels.items():
            for name in _images_in(root, folder):
                names += os.fsencode(name)
                ends.append(len(names))
                targets.append(label)
        if not targets:
            raise DataError(f"{root} holds no images in class folders, such as {root}/cat/1.jpg")
        self._names, self._ends = bytes(names), np.array(ends, np.int64)
        self.root, self.targets = root, np.array(targets, np.int64)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[str, int]:
        name = os.fsdecode(self._names[self._ends.item(index) : self._ends.item(index + 1)])
        return f"{self.root}/{name}", int(self.targets[index])

    def labels(self, indices: Sequence[int]) -> list[int]:
        return [int(self.targets[index]) for index in indices]

    def fingerprint(self) -> str:
        return digest(self._names, self.targets)


class ImageFolder(ImageRecords):
    """``root/<class>/**/<image>`` as ``(image, label)``, with classes numbered in sorted order.

    Args:
        transform: A built-in crop, or any function of a Pillow image. Without one, the image is a uint8
            tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"``.
        classes: The class names to number by, so that a split which lacks a class keeps the labels.
    """

    root = KeptOn[str]("records")
    targets = KeptOn[NDArray[np.int64]]("records")

    def __init__(
        self,
        root: files.PathLike,
        transform: Transform | None = None,
        cache: int | str | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        root = files.absolute(root)
        folders = subfolders(root)
        self.classes = folders if classes is None else list(classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in folders if name not in self.class_to_idx]:
            raise DataError(f"{root} has the folders {unknown}, which are not among the classes")
        super().__init__(_FolderRecords(root, {n: self.class_to_idx[n] for n in folders}), transform, cache=cache)
        if classes is None and (empty := [folders[n] for n in np.setdiff1d(range(len(folders)), self.targets)]):
            warnings.warn(
                f"{root} has the folders {empty}, which hold no images but count as classes and shift the labels; "
                "remove them, or confirm them with classes=",
                stacklevel=2,
            )
