"""Keys for the state of a dataset or a transform. Workers and batches from before a change of key are stale."""

import zlib

import torch
from torch.utils.data import Dataset, Subset

from lit_prefetch._adapters.torch_internals import edit_count
from lit_prefetch._core.dataset_parts import index_bytes, parts
from lit_prefetch._core.lengths import length_of
from lit_prefetch._sources.settings import Settings
from lit_prefetch.datasets.image_records import ImageRecords, image_reader, own_cache

# A longer container holds data, and not settings.
_MOST_SETTINGS = 32


def attributes_key(value: object, depth: int = 4) -> object:
    """Return a key that changes when code sets a public attribute of the object, or of its transforms."""
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return id(value), edit_count(value)
    if not depth or isinstance(value, type):
        return id(value)
    if isinstance(value, list | tuple | dict):
        settings = _settings_in(value)
        return [attributes_key(item, depth - 1) for item in settings] if settings else id(value)
    attributes = getattr(value, "__dict__", {}).copy()
    public = {name: item for name, item in attributes.items() if not name.startswith("_")}
    return id(value), {name: attributes_key(item, depth - 1) for name, item in public.items()}


def _settings_in(container: list[object] | tuple[object, ...] | dict[object, object]) -> list[object]:
    """Return the items if they are settings or transforms. A log or a cache, which loading itself fills, gives none."""
    if len(container) > _MOST_SETTINGS:
        return []
    # Work on copies, as a loading thread may be adding to the container.
    if isinstance(container, dict):
        has_names = all(isinstance(key, str) and key.isidentifier() for key in list(container))
        return list(container.values()) if has_names else []
    items = list(container)
    if isinstance(container, tuple) or all(callable(item) or isinstance(item, Dataset) for item in items):
        return items
    return []


def data_key(settings: Settings) -> object:
    """Return a key for a loader's datasets and its ``collate_fn``."""
    return [*map(_dataset_key, settings.datasets().values()), attributes_key(settings.collate_fn)]


def _dataset_key(dataset: object) -> object:
    """Return ``attributes_key``, with checksums of the arrays that a user may fill in place."""
    key = [attributes_key(dataset), length_of(dataset)]
    for part in parts(dataset):
        if isinstance(part, Subset):
            key.append(zlib.crc32(index_bytes(part.indices)))
        if isinstance(part, ImageRecords):
            reader = image_reader(part)
            key += [attributes_key(reader.records), id(own_cache(part))]
            targets = vars(reader.records).get("targets")
            if targets is not None:
                key.append(zlib.crc32(index_bytes(targets)))
    return key
