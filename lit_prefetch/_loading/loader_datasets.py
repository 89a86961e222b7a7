"""The datasets behind a loader."""

from typing import Any

from lit_prefetch._core import dataset_parts
from lit_prefetch.datasets.image_records import ImageRecords, own_cache
from lit_prefetch.images._caching.node import share_with_node
from lit_prefetch.images.cache import ImageCache


def datasets_of(loader: object) -> list[Any]:
    """Return the loader's dataset, or those of its ``Mixture``."""
    dataset = getattr(loader, "dataset", None)
    return list(dataset.values()) if type(dataset) is dict else [dataset]


def image_datasets_of(loader: object) -> list[ImageRecords]:
    """Return the built-in image datasets among the parts of the loader's datasets. One may occur several times."""
    parts = (part for dataset in datasets_of(loader) for part in dataset_parts.parts(dataset))
    return [part for part in parts if isinstance(part, ImageRecords)]


def dataset_caches(loader: object) -> list[ImageCache]:
    """Return the caches that the loader's built-in datasets have of their own, each once."""
    caches = (own_cache(dataset) for dataset in image_datasets_of(loader))
    return list(dict.fromkeys(cache for cache in caches if cache is not None))


def share_caches(loader: object, cache: ImageCache | None) -> None:
    """Share the loader's cache, and those of its datasets, with the other ranks of the node."""
    if cache is not None:
        share_with_node(cache, size_is_per_rank=False)
    for of_dataset in dataset_caches(loader):
        share_with_node(of_dataset, size_is_per_rank=True)
