"""What a loader's images need from its reader: their caches, and the place where they are decoded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch

from lit_prefetch._prefetch.deferred import Receiver
from lit_prefetch._prefetch.source import BatchSource
from lit_prefetch._utils import dataset_parts
from lit_prefetch.images._backends.gpu import NO_GPU, gpu_backend, gpu_steps, may_have_backend
from lit_prefetch.images._cache.cache import ImageCache, share_with_node
from lit_prefetch.images._deferred.file_packer import FilePacker
from lit_prefetch.images._deferred.packer import Packer
from lit_prefetch.images._fusing.loader_fusing import FusingSource, not_in_use


class Reception(NamedTuple):
    receiver: Receiver
    # Why the GPU does not decode, though that was asked for.
    obstacle: str | None = None

    def message(self) -> str:
        return not_in_use(self.obstacle)


def check_decode(decode: object) -> str:
    name = decode.strip().lower() if isinstance(decode, str) else None
    if name not in ("cpu", "gpu"):
        raise ValueError(f"decode must be 'cpu' or 'gpu', not {decode!r}")
    return name


def _obstacle(source: BatchSource, device: torch.device, moves_early: bool) -> str | None:
    if not may_have_backend(device):
        return NO_GPU
    if not moves_early:
        return "Lightning or a hook takes each batch on the host (transfer=False, a transfer hook or dataloader_iter)"
    capabilities = source.capabilities()
    if not capabilities.can_send_files and not capabilities.can_record:
        if capabilities.has_processes:
            return f"{source.name} hands its images to other code on the host"
        advice = "set worker_type='process'" if capabilities.has_workers else "give it num_workers"
        return f"{source.name} has no worker processes, and only those record a script's calls; {advice}"
    backend = gpu_backend(device)
    if isinstance(backend, str):
        return backend
    if capabilities.can_record and isinstance(source, FusingSource):
        kinds = gpu_steps(backend)
        if isinstance(kinds, str):
            return None if capabilities.can_send_files else kinds
        for fusing in source.fusings:
            fusing.gpu_steps = kinds
    return None


def choose_reception(source: BatchSource, device: torch.device, decode: str, moves_early: bool = True) -> Reception:
    """``moves_early`` says whether our transfer is the first to get each batch. This may compile the GPU's kernels."""
    obstacle = None
    if decode == "gpu":
        obstacle = _obstacle(source, device, moves_early)
        if obstacle is None:
            return Reception(Receiver.DECODER)
    return Reception(Receiver.DEVICE if moves_early and device.type == "cuda" else Receiver.HOST, obstacle)


class FileReader(Protocol):
    @property
    def can_send_files(self) -> bool: ...

    def sample(self, index: int, packer: FilePacker | None = None) -> Any: ...

    def take_files(self, rows: dict[int, int], packer: FilePacker) -> dict[int, Callable[[], Any]]: ...


class ImageDataset(ABC):
    """The base of ``datasets.ImageRecords``. Code that only looks for one then imports no dataset or storage."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _own_image_cache(self) -> ImageCache | None: ...

    @abstractmethod
    def _file_reader(self) -> FileReader | None:
        """Return ``None`` if a subclass's code gets the samples."""


def datasets_of(loader: object) -> list[Any]:
    """Return the loader's dataset, or those of its ``Mixture``."""
    dataset = getattr(loader, "dataset", None)
    return list(dataset.values()) if type(dataset) is dict else [dataset]


def image_datasets_of(loader: object) -> list[ImageDataset]:
    """Return the built-in image datasets among the parts of the loader's datasets. One may occur several times."""
    parts = (part for dataset in datasets_of(loader) for part in dataset_parts.parts(dataset))
    return [part for part in parts if isinstance(part, ImageDataset)]


def caches_of(loader: object, cache: ImageCache | None) -> list[ImageCache]:
    """Return the loader's cache, and those that its built-in datasets have of their own, each once."""
    caches = [cache, *(dataset._own_image_cache() for dataset in image_datasets_of(loader))]
    return list(dict.fromkeys(found for found in caches if found is not None))


def share_caches(loader: object, cache: ImageCache | None) -> None:
    """Share the loader's cache, and those of its datasets, with the other ranks of the node."""
    for found in caches_of(loader, cache):
        share_with_node(found, size_is_per_rank=found is not cache)


def _file_reader_of(part: object) -> FileReader | None:
    return part._file_reader() if isinstance(part, ImageDataset) else None


def can_send_files(dataset: object) -> bool:
    readers = map(_file_reader_of, dataset_parts.open_parts(dataset))
    return any(reader is not None and reader.can_send_files for reader in readers)


class SendingFiles:
    """Stands for a dataset while one batch loads. Its samples must go straight to the packer's collation."""

    def __init__(self, dataset: object, packer: Packer) -> None:
        self._dataset = dataset
        self._files = packer.files

    def __getitem__(self, index: Any) -> Any:
        part, index = dataset_parts.locate(self._dataset, index)
        reader = _file_reader_of(part)
        return part[index] if self._files is None or reader is None else reader.sample(index, self._files)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """A ``DataLoader`` calls this. The samples still draw their random numbers in order."""
        taken: dict[int, Callable[[], Any]] = {}
        for part, rows in dataset_parts.group_by_part(self._dataset, range(len(indices)), indices):
            reader = _file_reader_of(part)
            if self._files is not None and reader is not None:
                with suppress(Exception):  # Loading the sample alone raises it, with the file's name.
                    taken |= reader.take_files(rows, self._files)
        return [taken[row]() if row in taken else self[index] for row, index in enumerate(indices)]
