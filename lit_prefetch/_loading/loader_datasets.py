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


def caches_of(loader: object, cache: ImageCache | None) -> list[ImageCache]:
    """Return the loader's cache, and those that its built-in datasets have of their own, each once."""
    caches = [cache, *map(own_cache, image_datasets_of(loader))]
    return list(dict.fromkeys(found for found in caches if found is not None))


def share_caches(loader: object, cache: ImageCache | None) -> None:
    """Share the loader's cache, and those of its datasets, with the other ranks of the node."""
    for found in caches_of(loader, cache):
        share_with_node(found, size_is_per_rank=found is not cache)
