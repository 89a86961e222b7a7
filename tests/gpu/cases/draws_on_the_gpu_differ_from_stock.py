"""A loader that draws from the GPU's generator, as timm's does to erase, gives stock's batches beside a step
that draws nothing.
"""

import lightning as L
import torch
from timm.data import create_loader
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lit_prefetch import PrefetchCallback
from tests.gpu.common import DEVICE, Watcher, each, photos, trainer


class Noisy:
    def __init__(self, device):
        self.rows = torch.zeros(48, 4, device=device)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return (self.rows[index] + torch.randn_like(self.rows[index]),)


def timms(erasing):
    options = {
        "re_prob": erasing,
        "re_mode": "pixel",
        "num_workers": 2,
        "persistent_workers": False,
        "device": torch.device(DEVICE),
    }
    return create_loader(ImageFolder(photos(count=96)), 64, 8, is_training=True, **options)


def differences(make):
    def fit(*callbacks):
        L.seed_everything(0, workers=True, verbose=False)
        trainer(*callbacks, max_epochs=2).fit(model := Watcher(lambda batch: batch[0].clone()), make())
        return model.seen

    stock = fit()
    if not all(map(torch.equal, stock, fit())):
        return print("skipped: stock does not repeat itself, as with timm 1.0.29")
    wrong = sum(not torch.equal(a, b) for a, b in zip(stock, fit(PrefetchCallback(report=False)), strict=True))
    return wrong and f"{wrong} of {len(stock)} batches differ"


each(
    {
        "control: noise on the CPU": lambda: differences(lambda: DataLoader(Noisy("cpu"), 4)),
        "control: timm without erasing": lambda: differences(lambda: timms(0)),
        "noise on the GPU": lambda: differences(lambda: DataLoader(Noisy(DEVICE), 4)),
        "timm with erasing": lambda: differences(lambda: timms(0.5)),
    }
)
