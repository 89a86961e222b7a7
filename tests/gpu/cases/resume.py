"""A stopped run reaches the unbroken run's weights, with dropout on the GPU, a random device_transform and
mixed precision.
"""

import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

from lit_prefetch import PrefetchCallback, PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from tests.gpu.common import DEVICE, each, photos
from tests.gpu.resuming import fit, resumes


def net():
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.Dropout(0.3), nn.Flatten(), nn.Linear(512, 2))


folder = photos()
mix = v2.Compose([v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)]), v2.GaussianNoise(clip=False)])
floats = v2.Compose(
    [
        v2.RandomResizedCrop(64),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomErasing(0.2),
        v2.ToPureTensor(),
    ]
)


def users(workers, callback=True, **options):
    loading = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": True}
    loaders = [DataLoader(datasets.ImageFolder(folder, floats), 4, shuffle, **loading) for shuffle in (True, False)]
    return [PrefetchCallback(resume=True, report=False, **options)] * callback, loaders


def ours():
    transforms = {"train": lambda batch: mix(Normalize()(batch)), "val": Normalize()}
    splits = ImageFolder(folder, RandomResizedCrop(64)), ImageFolder(folder, CenterCrop(64))
    return [], [PrefetchDataModule(*splits, batch_size=4, device_transform=transforms, report=False)]


def moves_to_the_cpu():
    fit(net, lambda: users(0), stop=11)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fit(net, lambda: users(0), resume=True, accelerator="cpu")
    return DEVICE == "cuda" and not any("another kind of device" in str(w.message) for w in said) and "no warning"


each(
    {
        "equals stock": lambda: not torch.equal(fit(net, lambda: users(0)), fit(net, lambda: users(0, False))),
        "no workers": lambda: resumes(net, lambda: users(0)),
        "persistent workers and MixUp": lambda: resumes(net, lambda: users(1, device_transform={"train": mix})),
        "DataModule, 16-mixed": lambda: resumes(net, ours, precision="16-mixed" if DEVICE == "cuda" else "bf16-mixed"),
        "from the GPU to the CPU": moves_to_the_cpu,
    }
)
