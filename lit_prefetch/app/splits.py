"""Which images of a folder or a table are trained on, scored and predicted."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from lit_prefetch._storage.store import Store
from lit_prefetch._utils import files
from lit_prefetch._utils.dataset_parts import UNLABELLED
from lit_prefetch._utils.errors import DataError, log
from lit_prefetch._utils.keys import Indices, shuffled
from lit_prefetch.app.preprocessing import Preprocessing
from lit_prefetch.datasets import ImageFolder, ImageRecords, ImageTable
from lit_prefetch.datasets._images.files import Names, PathRecords
from lit_prefetch.datasets.image_folder import files_under, images_among, subfolders
from lit_prefetch.images.crops import Crop

STORE_OPTIONS = ("storage_options", "retries", "read_timeout", "disk_cache")
_VAL_FOLDERS = ("val", "valid", "validation")
# A training set, and the data that is scored or predicted. Either may be `None`.
Splits = tuple[Any, Any]


@dataclass(frozen=True)
class Purpose:
    """What the data is loaded for."""

    mode: str = "fit"
    # A checkpoint's classes, by which labels are numbered.
    classes: Sequence[str] | None = None
    # If set, `val_fraction` applies only to the data with this fingerprint, and any other data is scored whole.
    divides_only: str | None = None

    @property
    def evaluates(self) -> bool:
        return self.mode in ("validate", "test", "predict")


def _held_out(labels: Indices, fraction: float) -> NDArray[np.bool_]:
    """Return a mask of the validation samples. It is the same in every run, and leaves each class a training image."""
    if not 0 <= fraction < 1:
        raise ValueError(f"data.val_fraction must be from 0 to below 1, not {fraction}")
    order = shuffled(0, len(labels))
    order = order[labels[order] != UNLABELLED]
    held = np.zeros(len(labels), bool)
    order = order[np.argsort(labels[order], kind="stable")]
    for members in np.split(order, np.cumsum(np.bincount(labels[order]))[:-1]):
        if fraction and len(members) > 1:
            held[members[: min(len(members) - 1, max(1, round(len(members) * fraction)))]] = True
    return held


def divided(train: ImageFolder | ImageTable, for_val: Callable[[], Any], fraction: float, purpose: Purpose) -> Splits:
    """``for_val`` makes the same samples as ``train``, with the crop for evaluation."""
    if train.targets.ndim > 1:
        raise ValueError("data.val_fraction needs one column of labels; set data.val_table")
    labelled = train.targets != UNLABELLED
    if not labelled.any():
        return train, for_val()
    rows: Any = np.arange(len(train))
    if purpose.divides_only not in (None, train._hash_of_samples()):
        log.info(
            "Scoring all %d labelled images, as they are not the set that the fit divided. Any that it trained on "
            "count too.",
            labelled.sum(),
        )
        return None, Subset(for_val(), rows[labelled])
    held = _held_out(train.targets, fraction)
    trained = labelled & ~held
    if trained.all():
        return train, None
    if purpose.evaluates:
        log.info("Scoring the %d of %d images that data.val_fraction=%s holds out.", held.sum(), len(rows), fraction)
    return Subset(train, rows[trained]), Subset(for_val(), rows[held]) if held.any() else None


def fingerprint_if_divided(train: object) -> str:
    """Return the fingerprint of the data that ``divided`` took this training set from, or else an empty text."""
    if isinstance(train, Subset) and isinstance(train.dataset, ImageFolder | ImageTable):
        return train.dataset._hash_of_samples()
    return ""


def _warn_of_other_files(names: set[str]) -> None:
    """Some may be photos, as a camera's raw files are."""
    endings = Counter(PurePosixPath(name).suffix.lower() or "no ending" for name in sorted(names))
    if endings:
        log.warning(
            "These files get no prediction, as they are not in an image format that is read: %s",
            ", ".join(f"{count} with {ending}" for ending, count in endings.most_common(5)),
        )


def _every_image(store: Store, root: str, crop: Crop, classes: Sequence[str] | None, **limits: Any) -> ImageRecords:
    """An image inside a folder that is named for a class has that label, and any other is unlabelled."""
    root = files.without_final_slash(store.path(root))
    found = files_under(store, root)
    names = images_among(found)
    _warn_of_other_files(set(found) - set(names))
    if not names:
        raise DataError(f"{root} holds no images")
    numbers = {name: number for number, name in enumerate(classes or ())}
    labels = [next((numbers[part] for part in name.split("/")[:-1] if part in numbers), UNLABELLED) for name in names]
    return ImageRecords(PathRecords(store, root, Names.of(names), np.asarray(labels, np.int64)), crop, **limits)


def of_folder(
    root: str, fraction: float, preprocessing: Preprocessing, purpose: Purpose, cache: int | str | None, **storage: Any
) -> Splits:
    store = Store(**{key: value for key, value in storage.items() if key in STORE_OPTIONS})
    root = files.absolute(root)
    inside = subfolders(store, root)
    val_root = next((files.join(root, name) for name in _VAL_FOLDERS if name in inside), None)
    # A `train` without subfolders is the class of that name, as in CIFAR-100.
    has_train = "train" in inside and bool(subfolders(store, files.join(root, "train")))
    train_root = files.join(root, "train") if has_train else root
    eval_crop = preprocessing.eval_crop()
    classes = purpose.classes

    if purpose.mode == "predict":
        limits = {key: value for key, value in storage.items() if key not in STORE_OPTIONS}
        return None, _every_image(store, root, eval_crop, classes or subfolders(store, train_root), **limits)
    is_val_a_class = not has_train and any(name in (classes or ()) for name in _VAL_FOLDERS)
    if purpose.evaluates and classes and val_root is not None and not is_val_a_class:
        return None, ImageFolder(val_root, eval_crop, classes=classes, **storage)
    train = ImageFolder(train_root, preprocessing.train_crop(), cache, classes=classes, **storage)
    if has_train and val_root is not None:
        return train, ImageFolder(val_root, eval_crop, classes=train.classes, **storage)
    return divided(train, lambda: ImageFolder(train_root, eval_crop, classes=classes, **storage), fraction, purpose)
