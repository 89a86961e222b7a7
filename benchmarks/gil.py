"""How much of a sample holds the GIL, and what one loading thread costs a step of small operations."""

import statistics
import threading
import time
from collections import deque
from unittest.mock import patch

from benchmarks import fit, loaders
from lit_prefetch import Loader
from lit_prefetch.datasets import ImageFolder, IndexFile, TFRecordImages
from lit_prefetch.images import RandomResizedCrop
from lit_prefetch.images._backends.cpu import cpu_backend


class _Timed:
    """Sums the CPU time inside a library of the kernel."""

    def __init__(self, functions):
        self.functions, self.seconds = functions, 0.0

    def __getattr__(self, name):
        def call(*arguments):
            began = time.thread_time()
            getattr(self.functions, name)(*arguments)
            self.seconds += time.thread_time() - began

        return call


def seconds_in_all_and_with_the_gil(work):
    """All CPU time outside the kernel counts as holding the GIL, which is an upper bound."""
    backend = cpu_backend()
    kernel, decoder = _Timed(backend._c), _Timed(backend._decoder)
    with patch.multiple(backend, _c=kernel, _decoder=decoder), patch.object(backend.files, "_c", kernel):
        began = time.thread_time()
        work()
        total = time.thread_time() - began
    return total, total - kernel.seconds - decoder.seconds


def _cores(data):
    loader = Loader(data, loaders.BATCH, True)

    def three_epochs():
        for _ in range(3):
            deque(loader, maxlen=0)

    list(loader)
    total, with_the_gil = seconds_in_all_and_with_the_gil(three_epochs)
    return total / with_the_gil


def _slowdown(data):
    def steps():
        began = time.perf_counter()
        for _ in range(20):
            fit.small_operations()
        return time.perf_counter() - began

    def load(stop):
        while not stop.is_set():
            for _ in zip(loader, iter(stop.is_set, True), strict=False):
                pass

    loader, ratios = Loader(data, loaders.BATCH, True), []
    for _ in range(15):
        alone, thread = steps(), threading.Thread(target=load, args=(stop := threading.Event(),))
        thread.start()
        ratios.append(steps() / alone)
        stop.set()
        thread.join()
    return statistics.median(ratios)


def measure(work):
    crop = RandomResizedCrop(loaders.SIZE)
    folder = ImageFolder(work / "photos", crop)
    return {
        "Cores before the GIL is full: a folder": _cores(folder),
        "The same from TFRecord": _cores(TFRecordImages(work / "records", crop)),
        "The same from an index file": _cores(IndexFile(work / "index.csv", transform=crop)),
        "The same from the cache": _cores(ImageFolder(work / "photos", crop, "8GB")),
        "3,000 small operations beside one loading thread, times as long": _slowdown(folder),
    }
