"""A worker's CPU time for a sample of an unchanged script, stock against `decode="gpu"`. It needs no GPU."""

import itertools
import statistics
import zlib
from pathlib import Path

import psutil
import torch
from lightning.pytorch import seed_everything

from benchmarks.fused import SCRIPTS
from benchmarks.gpu_host import HostOnly
from lit_prefetch import Prefetcher
from lit_prefetch._utils.nesting import count_samples, leaves
from tests.images.stand_ins import WithoutKernels, using

TARGETS = {
    "own_dataset": ("Own dataset; crop and flip", 15),
    "own_validation": ("Resize and centre crop", 15),
    "reference_recipe": ("torchvision's reference recipe", 6),
    "timm": ("timm's loader with RandAugment", 10),
    "simclr": ("lightly's SimCLR", 14),
    "hugging_face_images": ("Hugging Face datasets", 12),
    "web_dataset": ("webdataset", 8),
}


def _loader(name, work, is_ours):
    seed_everything(0, verbose=False)
    loader = SCRIPTS[name](work / "photos")
    return Prefetcher(loader, "cpu", decode="gpu") if is_ours else loader


def first_batches(loader, count=3):
    tensors = [x for batch in itertools.islice(loader, count) for x in leaves(batch)]
    return [(x.dtype, x.stride(), zlib.crc32(x.cpu().numpy().tobytes())) for x in tensors]


def _seconds_of(workers):
    """The time of all their threads. The kernel gives it in nanoseconds here, and elsewhere in ticks."""
    files = [file for worker in workers for file in Path(f"/proc/{worker.pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _microseconds(loader, epochs):
    """The workers are persistent, and the first epoch starts them."""
    others = set(psutil.Process().children())
    sum(1 for _ in loader)
    workers = set(psutil.Process().children()) - others
    figures = []
    for _ in range(epochs):
        before = _seconds_of(workers)
        samples = sum(map(count_samples, loader))
        figures.append(1e6 * (_seconds_of(workers) - before) / samples)
    return statistics.median(figures)


def measure(work, names=TARGETS):
    torch.set_num_threads(1)
    figures = {}
    for name in names:
        title, target = TARGETS[name]
        with using(WithoutKernels()):
            assert first_batches(_loader(name, work, False)) == first_batches(_loader(name, work, True)), name
        stock = _microseconds(_loader(name, work, False), epochs=1)
        with using(HostOnly()):
            ours = _microseconds(_loader(name, work, True), epochs=5)
        figures[f"{title}: times less CPU time in a worker (target {target})"] = stock / ours
        figures[f"{title}: microseconds a sample"] = ours
    return figures
