"""Notice that a dataset, a transform or a file has changed since workers copied it, or batches were loaded early."""

import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from lit_prefetch._adapters.torch_internals import edit_count
from lit_prefetch._loader.settings import Settings
from lit_prefetch._utils.dataset_parts import index_bytes, parts
from lit_prefetch._utils.file_versions import FileVersion, local_version
from lit_prefetch._utils.files import is_url
from lit_prefetch._utils.iterators import length_of
from lit_prefetch._utils.object_graph import CONTAINERS, is_a, own_attributes
from lit_prefetch.datasets.image_records import ImageRecords
from lit_prefetch.samplers.order import Sampler

# A longer container holds data, and not settings.
_MAX_SETTINGS = 32
# A longer sequence among a sampler's inputs is compared by identity.
_LONGEST_COMPARED = 64


def attributes_key(value: Any, depth: int = 4) -> object:
    """Return a key that changes when code sets a public attribute of the object, or of its transforms."""
    if is_a(value, (str, int, float, type(None))):
        return repr(value)
    if is_a(value, torch.Tensor):
        return id(value), edit_count(value)
    if not depth or is_a(value, type):
        return id(value)
    if is_a(value, CONTAINERS):
        settings = _settings_in(value)
        return [attributes_key(item, depth - 1) for item in settings] if settings else id(value)
    attributes = own_attributes(value)
    public = {name: item for name, item in attributes.items() if not name.startswith("_")}
    return id(value), {name: attributes_key(item, depth - 1) for name, item in public.items()}


def _settings_in(container: list[object] | tuple[object, ...] | dict[object, object]) -> list[object]:
    """Return the items if they are settings or transforms. A log or a cache, which loading itself fills, gives none."""
    if len(container) > _MAX_SETTINGS:
        return []
    # Work on copies, as a loading thread may be adding to the container.
    if isinstance(container, dict):
        has_names = all(type(key) is str and key.isidentifier() for key in list(container))
        return list(container.values()) if has_names else []
    items = list(container)
    if isinstance(container, tuple) or all(callable(item) or is_a(item, Dataset) for item in items):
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
            reader = part._image_reader()
            key += [attributes_key(reader.records), id(part._own_image_cache())]
            targets = vars(reader.records).get("targets")
            if targets is not None:
                key.append(zlib.crc32(index_bytes(targets)))
    return key


def inputs_key(sampler: Sampler, dataset: object) -> list[object]:
    """Return a value that changes with the sampler's inputs, even if an array is filled in place."""
    return [_key_of(value) for value in sampler._order_inputs(dataset)]


def _key_of(value: object) -> object:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Sized) and len(value) > _LONGEST_COMPARED:
        return id(value)
    return repr(value)


class ChangeWatch:
    """The ``DataWatch`` of a ``Loader``. It follows a key of the datasets, and the files that are read."""

    def __init__(self, first_key: object, current_key: Callable[[], object]) -> None:
        self.is_open = True
        # Checking a remote file would take a request, which is what loading it again takes.
        self.can_tell = True
        self._first_key = first_key
        self._current_key = current_key
        self._versions: dict[str, FileVersion | None] = {}

    def add(self, paths: list[str]) -> None:
        """Call before the files are read."""
        for path in paths:
            if is_url(path):
                self.can_tell = False
            elif path not in self._versions:
                self._versions[path] = local_version(path, settled=True)

    def finish(self) -> bool:
        self.is_open = False
        if not self.can_tell or self._current_key() != self._first_key:
            return False
        versions = self._versions.copy()  # A loading thread may be adding to it.
        return all(local_version(path) == then for path, then in versions.items())
