"""The host's work for each image under `decode="gpu"`, which limits that path. It needs Triton, and no GPU."""

import statistics
from collections import deque
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from benchmarks.gil import seconds_in_all_and_with_the_gil
from lit_prefetch import Loader, Prefetcher
from lit_prefetch.datasets import ImageFolder, TarImages
from lit_prefetch.images import CenterCrop, RandomResizedCrop, Views
from lit_prefetch.images._backends import self_check
from lit_prefetch.images._backends.triton.backend import TritonBackend, Tuning
from tests.images.stand_ins import using

BATCH = 256


class HostOnly(TritonBackend):
    """Makes the kernels' tables, and stops where the copy to the device would start."""

    def __init__(self):
        super().__init__(torch.device("cpu"), self_check.pass_order(), Tuning())

    def _queue(self, part, *_):
        return torch.zeros(len(part.file_table), dtype=torch.int32)

    def _queue_rows(self, *_):
        pass


class CountingLaunches(TritonBackend):
    def __init__(self):
        super().__init__(torch.device("cpu"), self_check.pass_order(), Tuning())
        self.launches = 0

    def launch(self, *_, **__):
        self.launches += 1


def _microseconds(loader, decode):
    """For an image: the CPU time, and the part of it that holds the GIL. All of it runs on this thread."""
    # The copy that gives each view of `Views` its own tensor is the device's work too.
    no_copy = patch.object(torch.Tensor, "clone", lambda tensor: tensor)
    with using(HostOnly()), no_copy, Prefetcher(loader, "cpu", depth=0, decode=decode) as batches:
        deque(batches, maxlen=0)
        epochs = [seconds_in_all_and_with_the_gil(lambda: deque(batches, maxlen=0)) for _ in range(3)]
    return [1e6 * statistics.median(seconds) / len(loader.dataset) for seconds in zip(*epochs, strict=True)]


def _launches(data, batch_size):
    backend = CountingLaunches()
    with using(backend), Prefetcher(Loader(data, batch_size), "cpu", depth=0, decode="gpu") as batches:
        next(iter(batches))
    return backend.launches


def measure(work):
    crop = RandomResizedCrop(224)
    folder = ImageFolder(work / "photos", crop)
    loaders = {
        "a folder": Loader(folder, BATCH, True),
        "batches of 32": Loader(folder, 32, True),
        "CenterCrop": Loader(ImageFolder(work / "photos", CenterCrop(224)), BATCH),
        "two views": Loader(ImageFolder(work / "photos", Views([crop, crop])), BATCH, True),
        "a tar shard": Loader(TarImages(work / "photos.tar", crop, label=None), BATCH, True),
        "DataLoader": DataLoader(folder, BATCH, True),
    }
    figures = {}
    for name, loader in loaders.items():
        on_cpu, _ = _microseconds(loader, "cpu")
        total, with_the_gil = _microseconds(loader, "gpu")
        figures[f"decode=gpu, {name}: times less CPU time (target 15)"] = on_cpu / total
        figures[f"decode=gpu, {name}: microseconds an image"] = total
        figures[f"decode=gpu, {name}: those that hold the GIL (target under 20)"] = with_the_gil
    for size in (8, 256, 1024):
        figures[f"decode=gpu: Triton launches for a batch of {size} (target 16 at most)"] = _launches(folder, size)
    return figures
