"""Unchanged scripts under `decode="gpu"`: their bytes and their speed. On the CPU, Pillow stands in for the kernels."""

import copy
import functools
import importlib.util

import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader
from torchvision import models
from torchvision import transforms as t
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.gpu_check.common import small_net
from benchmarks.gpu_check.decode import BATCH, counts_of, item, keep_to
from benchmarks.gpu_check.speed import on_device, rate
from lit_prefetch import PrefetchCallback, Prefetcher
from lit_prefetch._utils.nesting import leaves
from lit_prefetch.images import Normalize

GOAL = 0.95
STATISTICS = (Normalize().mean, Normalize().std)


def _transforms(size):
    bilinear = t.InterpolationMode.BILINEAR
    crop = [t.RandomResizedCrop(size), t.RandomHorizontalFlip()]
    floats = [t.ToTensor(), t.Normalize(*STATISTICS)]
    found = {
        "crop and flip": t.Compose([*crop, *floats]),
        "reference recipe": t.Compose(
            [*crop, t.TrivialAugmentWide(interpolation=bilinear), *floats, t.RandomErasing(0.1, value="random")]
        ),
        "augmented before the crop": t.Compose(
            [t.ColorJitter(0.4, 0.4, 0.4, 0.1), t.RandomRotation(30), *crop, *floats]
        ),
        "v2 in bfloat16": v2.Compose(
            [v2.Resize((size, size)), v2.AutoAugment(), v2.ToImage(), v2.ToDtype(torch.bfloat16, True)]
        ),
    }
    if importlib.util.find_spec("lightly"):
        from lightly.transforms import SimCLRTransform

        found["SimCLR"] = SimCLRTransform(size)
    return found


def _loaders(setting, workers, count=None):
    """Return, by name, the function that makes each script's loader."""

    def photos(transform=None):
        folder = ImageFolder(setting.photos, transform)
        folder.samples = folder.samples[:count]
        return folder

    def stock(transform):
        return DataLoader(photos(transform), setting.batch, True, num_workers=workers, pin_memory=setting.gpu)

    def timms():
        from timm.data import create_loader

        augment = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "interpolation": "bicubic"}
        options = {"num_workers": workers, "device": setting.device}
        return create_loader(photos(), setting.size, setting.batch, True, **augment, **options)

    loaders = {name: functools.partial(stock, transform) for name, transform in _transforms(setting.size).items()}
    return loaders | ({"timm's RandAugment": timms} if importlib.util.find_spec("timm") else {})


def _batches(loader):
    seed_everything(0, verbose=False)
    return [
        [(x.stride(), x.cpu().flatten().view(torch.uint8).numpy().tobytes()) for x in leaves(batch)] for batch in loader
    ]


@item
def exact(setting):
    results = {}
    for name, make_loader in _loaders(setting, min(4, setting.cpus), 4 * setting.batch).items():
        with Prefetcher(make_loader(), setting.device, decode="gpu") as ours:
            pairs = zip(_batches(ours), _batches(make_loader()), strict=True)
            results[name] = {"wrong batches": sum(a != b for a, b in pairs), **counts_of(ours)}
        yield name, results[name]
    assert all(result["on the GPU"] and not result["wrong batches"] for result in results.values())


def _speeds(setting, make_net, cores):
    setting = copy.copy(setting)
    if setting.gpu:
        setting.batch, setting.steps = BATCH, setting.batch * setting.steps // BATCH
    net = (make_net() if setting.gpu else small_net()).to(memory_format=torch.channels_last)
    yield "already on the device", (limit := rate(setting, net, on_device(setting)))
    yield "cores", (cores := keep_to(cores))
    for name, make_loader in _loaders(setting, cores).items():
        if name in ("crop and flip", "reference recipe", "timm's RandAugment"):
            found = rate(setting, net, make_loader(), PrefetchCallback(decode="gpu", report=False))
            yield name, {"images/s": found, "of the limit": round(found / limit, 3), "goal met": found >= GOAL * limit}


@item
def resnet50(setting):
    return _speeds(setting, models.resnet50, cores=4)


@item
def resnet18(setting):
    return _speeds(setting, models.resnet18, cores=12)
