"""Each piece of the report's advice: make a fit that gets it, follow it, and time both.

Two are left out. `make gpu-check` times `decode="gpu"`, and no benchmark can add CPUs to its machine.
"""

import time
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as t

from benchmarks.fit import Steps, timed_fit
from benchmarks.fused import CLASSIC, VALIDATION, OpenCvPhotos, Photos
from lit_prefetch import PrefetchCallback, cached
from lit_prefetch._lightning import report
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.images._backends import cpu

KEPT = {"num_workers": 2, "persistent_workers": True}


class Made:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Serial:
    batch_size = 8

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for start in range(0, len(self.dataset), self.batch_size):
            yield torch.stack([self.dataset[start + row] for row in range(self.batch_size)])


class Model(Steps):
    def training_step(self, batch):
        return self.layer(leaves(batch)[0].flatten()[:4].float()).sum()


def compute(index):
    return torch.full((4,), float(sum(number * index for number in range(60_000))))


def fetch(index):
    time.sleep(0.02)
    return torch.zeros(4)


class Smooth:
    def __init__(self, passes):
        self.passes = passes

    def __call__(self, image):
        for _ in range(self.passes):
            image = (image + image.roll(1, -1)) / 2
        return image


def cases(work):
    """By the words of each piece: a function that makes the fit's loader and options, after following it or before."""
    photos = work / "photos"
    floats = torch.rand(3, 512, 512)
    small = floats.byte()

    def with_opencv(image):
        return {"image": torch.from_numpy(np.ascontiguousarray(image[:32, :32]))}

    def plain(dataset, batch_size=32, epochs=3, callback=None, **options):
        return DataLoader(dataset, batch_size, **(options or KEPT)), epochs, callback or {}

    return {
        "persistent_workers=True": lambda after: plain(
            Made(8, compute), 2, 40, num_workers=2, persistent_workers=after
        ),
        "give the dataset to a DataLoader": lambda after: (
            plain(Made(400, compute), 8) if after else (Serial(Made(400, compute)), 3, {})
        ),
        "num_workers=0": lambda after: plain(
            Made(20_000, lambda index: small[0, 0, :4]), 16, **({"num_workers": 0} if after else KEPT)
        ),
        "raise num_workers from 0 to 2": lambda after: plain(Made(400, compute), 8, num_workers=2 * after),
        "as the workers mostly wait": lambda after: plain(Made(128, fetch), 4, num_workers=8 if after else 2),
        "speed up Smooth": lambda after: plain(
            Photos(photos, t.Compose([CLASSIC, Smooth(4 if after else 16)])), epochs=1
        ),
        "leave fuse on": lambda after: plain(Photos(photos, VALIDATION), epochs=2, callback={"fuse": after}),
        "build the whole image kernel": lambda after: plain(Photos(photos, VALIDATION), epochs=2),
        "so that later epochs decode nothing": lambda after: plain(
            Photos(photos, VALIDATION), epochs=4, callback={"cache": "1GB" if after else None}
        ),
        "pass cache='auto', as decoding": lambda after: plain(
            OpenCvPhotos(photos, with_opencv), epochs=4, callback={"cache": "auto" if after else None}
        ),
        "@lit_prefetch.cached": lambda after: plain(
            Made(400, cached(compute) if after else compute), 8, callback={"cache": "auto" if after else None}
        ),
        "return smaller samples": lambda after: plain(Made(800, lambda index: small if after else floats), 16),
    }


def rate(loader, epochs, options, reports=False):
    callback = PrefetchCallback(report=reports, **options)
    return timed_fit(Model(int), loader, epochs=epochs, callbacks=[callback])["rate"] * loader.batch_size


def advice_and_rate(make):
    """The rate is from a fit without a report, whose profile would slow so short a run."""
    said = []
    with patch.object(report, "say", said.extend):
        rate(*make(False), reports=True)
    return said[-1], rate(*make(False))


def without_the_kernel(make):
    cpu.cpu_backend.cache_clear()
    try:
        with patch.object(cpu, "load", side_effect=OSError("it was not built")):
            return advice_and_rate(make)
    finally:
        cpu.cpu_backend.cache_clear()


def measure(work):
    torch.set_num_threads(1)
    figures = {}
    for words, make in cases(work).items():
        advice, before = without_the_kernel(make) if "kernel" in words else advice_and_rate(make)
        assert words in advice, f"expected {words!r}, and got {advice!r}"
        figures[f"After the advice: {words}"] = rate(*make(True)) / before
    return figures
