"""``ImageFolder``: one folder a class."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters import libraries
from lit_prefetch._storage.store import READ_TIMEOUT, RETRIES, Store
from lit_prefetch._utils import files
from lit_prefetch._utils.daemon_threads import in_parallel
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError, warn
from lit_prefetch.datasets._base import Transform
from lit_prefetch.datasets._images.files import Names, PathRecords
from lit_prefetch.datasets.image_records import ImageRecords, RecordsSetting
from lit_prefetch.images.view import MAX_PIXELS

_ENDINGS = "jpg jpeg jpe jfif mpo png apng webp avif bmp gif tif tiff ppm pgm pbm pnm jp2 j2k tga"
_NEED_A_PLUGIN = tuple(libraries.PILLOW_PLUGINS)
EXTENSIONS = (*(f".{ending}" for ending in _ENDINGS.split()), *_NEED_A_PLUGIN)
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


def images_among(names: Iterable[str]) -> list[str]:
    """Raise for a photo that Pillow has no plugin for. Leaving it out would change the dataset in silence."""
    images = [name for name in names if name.lower().endswith(EXTENSIONS)]
    for name in images:
        if name.lower().endswith(_NEED_A_PLUGIN):
            ending = "." + name.lower().rpartition(".")[2]
            if not libraries.pillow_can_open(ending):
                package = libraries.PILLOW_PLUGINS[ending]
                raise DataError(f"Pillow cannot open {name}; pip install {package}, or move the {ending} files away")
    return images


def _list(store: Store, folder: str) -> tuple[list[str], list[str]]:
    """The visible subfolders and files of a folder, each sorted."""
    found = [entry for entry in store.list(folder) if _visible(entry.name)]
    folders = [entry.name for entry in found if entry.is_folder]
    names = [entry.name for entry in found if not entry.is_folder]
    return folders, names


def _list_root(store: Store, root: str) -> tuple[list[str], list[str]]:
    try:
        return _list(store, root)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no folder {root}; give one with a subfolder for each class") from None


def subfolders(store: Store, root: str) -> list[str]:
    folders, _ = _list_root(store, root)
    return folders


def _files_in(store: Store, root: str, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    path = files.join(root, folder)
    real = path if files.is_url(path) else os.path.realpath(path)
    if real not in above:  # Otherwise it is a link to a folder that holds it.
        folders, names = _list(store, path)
        yield from (f"{folder}/{name}" for name in names)
        for name in folders:
            yield from _files_in(store, root, f"{folder}/{name}", (*above, real))


def files_under(store: Store, root: str) -> list[str]:
    """Return the path from ``root`` of each visible file at any depth, those beside its subfolders first."""
    folders, files_in_root = _list_root(store, root)
    found = in_parallel(lambda folder: list(_files_in(store, root, folder)), folders, "Listing")
    return [*files_in_root, *(name for group in found for name in group)]


class ImageFolder(ImageRecords):
    """``root/<class>/**/<image>`` as ``(image, label)``, with classes numbered in sorted order.

    A folder that holds images and no subfolder is unlabelled, and each label is -1.

    It reads JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF, PNM, TGA and JPEG 2000 files. HEIC needs ``pillow-heif``, and JPEG
    XL ``pillow-jxl-plugin``. Other files, hidden ones and folders such as ``__MACOSX`` are skipped.

    Args:
        root: A local folder or a URL.
        transform: A built-in crop, or any function of a Pillow image. Without one, the image is a uint8
            tensor of 3 x H x W.
        cache: A memory budget for decoded images, such as ``"8GB"`` or ``"auto"``.
        classes: The class names to number by, so that a split which lacks a class keeps the labels.
        max_pixels: A larger image is refused before it is decoded.
        storage_options: For the fsspec file system of a URL, such as credentials and an endpoint.
        retries: How often a request is made again after a transient error, with pauses from 0.1 s up to 10 s.
        read_timeout: Seconds after which a request counts as stalled, and is made again.
        disk_cache: A budget such as ``"200GB"`` for keeping what was read from a URL on local disk.
    """

    root = RecordsSetting[str]()
    targets = RecordsSetting[NDArray[np.int64]]()

    def __init__(
        self,
        root: files.PathLike,
        transform: Transform | None = None,
        cache: int | str | None = None,
        *,
        classes: Sequence[str] | None = None,
        max_pixels: int = MAX_PIXELS,
        storage_options: Mapping[str, Any] | None = None,
        retries: int = RETRIES,
        read_timeout: float | None = READ_TIMEOUT,
        disk_cache: int | str | None = None,
    ) -> None:
        store = Store(storage_options, retries, read_timeout, disk_cache)
        root = files.without_final_slash(store.path(root))
        folders, files_in_root = _list_root(store, root)
        self.classes = folders if classes is None else list(classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in folders if name not in self.class_to_idx]:
            raise DataError(f"{root} has the folders {unknown}, which are not among the classes")
        found = in_parallel(lambda folder: images_among(_files_in(store, root, folder)), folders, "Listing")
        names = [name for group in found for name in group] if folders else images_among(files_in_root)
        if not names:
            raise DataError(f"{root} holds no images in class folders, such as {root}/cat/1.jpg")
        labels = (
            np.repeat([self.class_to_idx[name] for name in folders], list(map(len, found)))
            if folders
            else [UNLABELLED] * len(names)
        )
        records = PathRecords(store, root, Names.of(names), np.asarray(labels, np.int64))
        super().__init__(records, transform, cache=cache, max_pixels=max_pixels)
        if classes is None:
            _warn_of_empty_classes(root, dict(zip(folders, found, strict=True)))
        elif self.classes and not folders:
            warn(
                f"{root} has no class folders, so every image is unlabelled (-1) in spite of classes=; "
                "move the images into a folder for each class, or give their labels to ImageTable"
            )


def _warn_of_empty_classes(root: str, images: Mapping[str, list[str]]) -> None:
    empty = [folder for folder, names in images.items() if not names]
    if empty:
        warn(
            f"{root} has the folders {empty}, which hold no images but count as classes and shift the labels; "
            "remove them, or confirm them with classes="
        )
