"""Which images of a folder or a table are trained on, scored and predicted."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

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
NO_TEST_DATA = "there is no test data; {}. To score the validation data, use validate"


class Splits(NamedTuple):
    train: Any = None
    # What the mode scores or labels. In a fit it is the validation data.
    evaluated: Any = None
    # Only for a purpose that `takes_all`. It may be a function that builds the dataset.
    test: Any = None


@dataclass(frozen=True)
class Purpose:
    """What the data is loaded for."""

    # The default is for a user's own app, which may run any mode.
    mode: str = "any"
    # A checkpoint's classes, by which labels are numbered.
    classes: Sequence[str] | None = None
    # If set, `val_fraction` applies only to the data with this fingerprint, and any other data is scored whole.
    divides_only: str | None = None
    # Whether the run has a checkpoint of other data, and has not asked for the demo's.
    refuses_demo: bool = False

    @property
    def takes_all(self) -> bool:
        return self.mode != "fit" and not self.evaluates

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
        return Splits(train, for_val())
    rows: Any = np.arange(len(train))
    is_same_data = purpose.divides_only is not None and purpose.divides_only == train._hash_of_samples()
    is_other_data = purpose.divides_only is not None and not is_same_data
    if purpose.mode == "test" and is_same_data:
        raise DataError(NO_TEST_DATA.format("these images are those that the fit trained and validated on"))
    if purpose.mode == "test" or is_other_data:
        log.info("Scoring all %d labelled images. Any that the fit trained on count too.", labelled.sum())
        return Splits(None, Subset(for_val(), rows[labelled]))
    held = _held_out(train.targets, fraction)
    trained = labelled & ~held
    if trained.all():
        return Splits(train)
    if purpose.evaluates:
        log.info("Scoring the %d of %d images that data.val_fraction=%s holds out.", held.sum(), len(rows), fraction)
    return Splits(Subset(train, rows[trained]), Subset(for_val(), rows[held]) if held.any() else None)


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
        return Splits(None, _every_image(store, root, eval_crop, classes or subfolders(store, train_root), **limits))
    is_val_a_class = not has_train and any(name in (classes or ()) for name in _VAL_FOLDERS)
    has_val = val_root is not None and not is_val_a_class
    test_root = files.join(root, "test")
    has_test = "test" in inside and (has_train or bool(classes and "test" not in classes))
    if purpose.mode == "test" and not has_test and (has_train or (has_val and classes)):
        raise DataError(NO_TEST_DATA.format(f"{root} has no folder test/"))
    if purpose.mode == "test" and has_test:
        known = classes or subfolders(store, train_root)
        return Splits(None, ImageFolder(test_root, eval_crop, classes=known, **storage))
    if purpose.evaluates and classes and val_root is not None and has_val:
        return Splits(None, ImageFolder(val_root, eval_crop, classes=classes, **storage))

    train = ImageFolder(train_root, preprocessing.train_crop(), cache, classes=classes, **storage)
    if has_train and val_root is not None:
        splits = Splits(train, ImageFolder(val_root, eval_crop, classes=train.classes, **storage))
    else:
        splits = divided(
            train, partial(ImageFolder, train_root, eval_crop, classes=classes, **storage), fraction, purpose
        )
    if has_test and purpose.takes_all:
        return splits._replace(test=partial(ImageFolder, test_root, eval_crop, classes=train.classes, **storage))
    return splits
