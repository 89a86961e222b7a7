"""Compare datasets: with the one in a checkpoint, and with the other splits."""

import itertools
from collections.abc import Iterable, Sized

from torch.utils.data import Subset

from lit_prefetch._core.dataset_parts import index_bytes, is_stream, parts
from lit_prefetch._core.errors import DataError
from lit_prefetch._core.keys import digest
from lit_prefetch._core.overrides import method_of
from lit_prefetch.datasets._base import BuiltIn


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


def label_corrections(dataset: object) -> list[str]:
    """Return how earlier releases labelled the dataset's parts differently."""
    found = (vars(part).get("_builtin_correction") for part in parts(dataset) if isinstance(part, BuiltIn))
    return [correction for correction in found if correction]


def check_classes(datasets: Iterable[object]) -> None:
    """Raise if a split lacks a class, and therefore numbers the others differently."""
    numberings = {}
    for dataset in datasets:
        for part in parts(dataset):
            numbering = getattr(part, "class_to_idx", None)
            if isinstance(numbering, dict):
                numberings[id(numbering)] = numbering
    for fewer, more in itertools.permutations(numberings.values(), 2):
        if not fewer.keys() < more.keys():
            continue
        for name, label in fewer.items():
            if label != more[name]:
                raise DataError(
                    f"the class {name!r} has the label {more[name]} in one split and {label} in another, which lacks "
                    f"{sorted(more.keys() - fewer.keys())[:5]}; build it as ImageFolder(..., classes=train.classes)"
                )
