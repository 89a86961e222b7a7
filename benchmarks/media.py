"""The recipes for audio, video and volumes: a data-bound fit with `cached`, without it, and with MONAI's cache."""

import os
import sys
import time
import zlib
from types import ModuleType

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from benchmarks.fit import Steps, timed_fit
from benchmarks.loaders import pss
from lit_prefetch import PrefetchCallback
from tests import media
from tests.helpers import ROOT

# A cached epoch is short, so more are timed.
STOCK_EPOCHS, CACHED_EPOCHS = 3, 12
# By name: the recipe's file, its dataset, its batch size, and what writes its files.
RECIPES = {
    "audio": ("audio.py", "Recordings", 32, lambda: media.write_audio("audio", 512, seconds=10)),
    "videos": ("video.py", "Clips", 8, lambda: media.write_videos("videos", 96, 50, 240, 320)),
    "scans": ("volumes.py", "Scans", 4, lambda: media.write_scans("scans", 48, 128)),
}


def _recipe(file):
    module = sys.modules["recipe"] = ModuleType("recipe")
    exec((ROOT / "examples/recipes" / file).read_text(), vars(module))
    return module


def _with_monais_cache(recipe, dataset, copies):
    """The recipe's function fills a `CacheDataset`. By default that copies each volume for the next steps."""
    from monai.data import CacheDataset
    from monai.transforms import Lambda

    # The plain function stands for the random crop, which the recipe's dataset does. With no such step, none is copied.
    steps = [Lambda(recipe.load_volume, track_meta=False), lambda volume: volume]
    volumes = CacheDataset(dataset.paths, steps, num_workers=2, progress=False, copy_cache=copies)
    numbers = {path: number for number, path in enumerate(dataset.paths)}
    recipe.load_volume = lambda path: volumes[numbers[path]]


class Model(Steps):
    def __init__(self, checks):
        super().__init__(int)
        self.checks, self.sums = checks, []

    def training_step(self, batch):
        if self.checks:
            self.sums.append([zlib.crc32(part.contiguous().numpy()) for part in batch])
        return self.layer(batch[0].flatten(1)[:, :4].float()).sum()


def _fit(name, side, checks):
    file, kind, batch_size, _ = RECIPES[name]
    recipe = _recipe(file)
    began = time.perf_counter()
    dataset = getattr(recipe, kind)()
    if side.startswith("monai"):
        _with_monais_cache(recipe, dataset, copies=side == "monai")
    before_fit = time.perf_counter() - began
    facts = {}
    watch = LambdaCallback(
        on_fit_start=lambda *_: facts.update(began=time.perf_counter()),
        on_train_batch_start=lambda *_: facts.setdefault("first_batch", time.perf_counter() - facts["began"]),
        on_train_end=lambda *_: facts.update(memory=pss()),
    )
    ours = [PrefetchCallback(report=False, cache="auto")] if side == "cached" else []
    loader = DataLoader(dataset, batch_size, True, num_workers=2, persistent_workers=True)
    model = Model(checks)
    seed_everything(0, workers=True, verbose=False)
    epochs = STOCK_EPOCHS if side == "stock" else CACHED_EPOCHS
    rates = timed_fit(model, loader, epochs=2 if checks else epochs, callbacks=[*ours, watch])
    return {**rates, "first_batch": before_fit + facts["first_batch"], "memory": facts["memory"]}, model.sums


def measure(name, work, side):
    """`side` is "stock", "cached", "monai" or "monai_without_copies"."""
    torch.set_num_threads(1)
    os.chdir(work)
    if not os.path.exists(name):
        RECIPES[name][3]()
    rates, _ = _fit(name, side, checks=False)
    if side != "stock":
        assert _fit(name, side, checks=True)[1] == _fit(name, "stock", checks=True)[1], "the batches differ"
    return rates
