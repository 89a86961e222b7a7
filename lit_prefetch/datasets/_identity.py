"""Compare datasets: with the one in a checkpoint, with an earlier state, and with the other splits."""

import itertools
import os
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import Subset

from lit_prefetch._core.dataset_parts import group_by_part, index_bytes, is_stream, parts
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch._core.overrides import method_of
from lit_prefetch.datasets._base import BuiltIn
from lit_prefetch.datasets.image_records import ImageRecords, image_reader
from lit_prefetch.datasets.records import ShardRecords


def fingerprint(dataset: object) -> str:
    """Return the text by which a checkpoint knows a dataset: its length, and a hash of any built-in part's samples."""
    name = type(dataset).__name__
    if is_stream(dataset) or not isinstance(dataset, Sized):
        return name
    hashed = [method_of(part, BuiltIn.fingerprint)().encode() for part in parts(dataset) if isinstance(part, BuiltIn)]
    hashed += [index_bytes(part.indices) for part in parts(dataset) if isinstance(part, Subset)]
    if not hashed:
        return f"{name} of {len(dataset)}"
    return f"{name} of {len(dataset)} ({digest(*hashed)})"


def image_files(dataset: object, indices: Sequence[Any]) -> list[str]:
    """Return the files of their own that these samples of a built-in dataset have. A shard guards itself."""
    paths = []
    for part, inner_indices in group_by_part(dataset, range(len(indices)), indices):
        records = image_reader(part).records if isinstance(part, ImageRecords) else None
        if records is None or (isinstance(records, ShardRecords) and not records.may_name_files):
            continue
        for index in inner_indices.values():
            with suppress(Exception):  # Loading the sample names its error.
                source, _ = records[index]
                if not isinstance(source, bytes):
                    paths.append(os.fspath(source))
    return paths


def label_corrections(dataset: object) -> list[str]:
    """Return how earlier releases labelled the dataset's parts differently."""
    found = (vars(part).get("_builtin_correction") for part in parts(dataset) if isinstance(part, BuiltIn))
    return [correction for correction in found if correction]


def _class_key(name: object) -> str:
    """The folder ``07`` and a table's 7 are one class."""
    text = str(name)
    return str(int(text)) if text.isascii() and text.isdigit() else text


def _numbering(class_to_idx: dict[Any, int]) -> dict[str, int]:
    by_key = {_class_key(name): label for name, label in class_to_idx.items()}
    tells_spellings_apart = len(by_key) < len(class_to_idx)
    return {str(name): label for name, label in class_to_idx.items()} if tells_spellings_apart else by_key


def check_classes(datasets: Iterable[object]) -> None:
    """Raise if one split's classes are all among another's, and it numbers them differently."""
    numberings = {}
    for dataset in datasets:
        for part in parts(dataset):
            class_to_idx = getattr(part, "class_to_idx", None)
            if isinstance(class_to_idx, dict):
                numberings[id(class_to_idx)] = _numbering(class_to_idx)
    for fewer, more in itertools.permutations(numberings.values(), 2):
        if not fewer.keys() <= more.keys():
            continue
        for name, label in fewer.items():
            if label != more[name]:
                lacking = sorted(more.keys() - fewer.keys())[:5]
                cause = f"which lacks {lacking}" if lacking else "which has its classes in another order"
                raise DataError(
                    f"the class {name!r} has the label {more[name]} in one split and {label} in another, {cause}; "
                    "build the other splits with classes=train.classes"
                )
