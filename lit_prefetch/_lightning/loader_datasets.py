"""The datasets behind a loader."""

from typing import Any

from lit_prefetch._core import dataset_parts
from lit_prefetch.datasets.image_records import ImageRecords


def datasets_of(loader: object) -> list[Any]:
    """Return the loader's dataset, or those of its ``Mixture``."""
    dataset = getattr(loader, "dataset", None)
    return list(dataset.values()) if type(dataset) is dict else [dataset]


def image_datasets_of(loader: object) -> list[ImageRecords]:
    """Return the built-in image datasets among the parts of the loader's datasets. One may occur several times."""
    parts = (part for dataset in datasets_of(loader) for part in dataset_parts.parts(dataset))
    return [part for part in parts if isinstance(part, ImageRecords)]
