"""The sizes, photos, model and trainer that the items share."""

import logging
import os
import platform
import time
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
import torchvision
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torchvision import transforms as t

import lit_prefetch
from lit_prefetch._utils.limits import usable_cpus
from lit_prefetch.images import Normalize
from lit_prefetch.images._backends.cpu import cpu_backend

NEEDS_GPU = ("skipped", "needs a GPU")


class Setting:
    def __init__(self, work, device, photos):
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        self.gpu, self.source, self.photos, self.cpus = device == "cuda", photos, work / "photos", usable_cpus()
        self.device = torch.device("cuda:0" if self.gpu else "cpu")
        self.batch, self.size, self.steps = (128, 224, 150) if self.gpu else (2, 32, 6)

    def now(self):
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def busy(self, cycles):
        """Keep the current stream busy."""
        if self.gpu:
            torch.cuda._sleep(cycles)

    def stock_photos(self, *last_steps):
        floats = [t.ToTensor(), t.Normalize(Normalize().mean, Normalize().std)]
        steps = t.Compose([t.RandomResizedCrop(self.size), t.RandomHorizontalFlip(), *floats, *last_steps])
        return torchvision.datasets.ImageFolder(self.photos, steps)

    def fit(self, model, data, **options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        Trainer(accelerator=self.device.type, devices=1, **{"max_epochs": 1, **quiet, **options}).fit(model, data)
        return model


def small_net():
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1000))


class Floats:
    """Images that cost nothing to make."""

    def __init__(self, count, size):
        self.count, self.pool = count, torch.randn(16, 3, size, size, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.pool[index % 16], index % 1000


class Model(LightningModule):
    """Calls `watch(model, batch)` in each step."""

    def __init__(self, net=None, watch=lambda *_: None):
        super().__init__()
        self.net, self.watch = small_net() if net is None else net, watch

    def training_step(self, batch):
        self.watch(self, batch)
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def _made_photo(path, rng):
    """Detail at several scales, so that it costs about what a photo of its size does to decode."""
    layers = (Image.fromarray(rng.integers(0, 256, (375 // n, 500 // n, 3), np.uint8)) for n in (64, 16, 4, 2))
    pixels = sum(np.asarray(layer.resize((500, 375), Image.Resampling.BICUBIC), np.float32) for layer in layers) / 4
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=95)
    return path


def machine(setting):
    """Also lays out the photos for the other items."""
    yield "versions", {m.__name__: m.__version__ for m in (torch, torchvision, lightning, lit_prefetch)}
    yield "python", platform.python_version()
    assert torch.cuda.is_available() or not setting.gpu, "torch sees no GPU"
    yield "device", torch.cuda.get_device_name() if setting.gpu else "CPU"
    yield "cpus", setting.cpus
    yield "image path", cpu_backend().name
    assert cpu_backend().operations is not None or "LIT_PREFETCH_KERNEL" in cpu_backend().name, (
        f"every image speed would be that of {cpu_backend().name}. `make gpu-check` builds the kernel in this clone, "
        "which needs a C compiler. To measure without it, set LIT_PREFETCH_KERNEL=pillow."
    )
    (folder := setting.photos / "all").mkdir(parents=True)
    if setting.source:
        found = sorted(p.resolve() for p in Path(setting.source).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
        assert found, f"{setting.source} holds no JPEG photos"
    else:
        rng = np.random.default_rng(0)
        found = [_made_photo(folder.parent.with_name(f"{n}.jpg"), rng) for n in range(setting.batch)]
    for number in range(setting.batch * setting.steps):
        os.symlink(found[number % len(found)], folder / f"{number:06}.jpg")
    yield "photos", f"{len(found)} {'given' if setting.source else 'made'}"
