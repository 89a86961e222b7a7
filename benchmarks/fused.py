"""Unchanged image scripts: a data-bound `Trainer.fit` on a stock `DataLoader`, with and without the callback."""

import zlib

import torch
from lightning.pytorch import seed_everything
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as t
from torchvision.datasets import ImageFolder

from benchmarks.fit import Steps, timed_fit
from lit_prefetch import PrefetchCallback

FLOATS = [t.ToTensor(), t.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
CLASSIC = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), *FLOATS])


class Photos:
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), 0


def _timm(root):
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "interpolation": "bicubic"}
    return ImageFolder(root, create_transform(224, is_training=True, **options))


def _trivial_augment(root):
    crop = t.RandomResizedCrop(224, interpolation=t.InterpolationMode.BICUBIC)
    return ImageFolder(root, t.Compose([crop, t.RandomHorizontalFlip(), t.TrivialAugmentWide(), *FLOATS]))


SCRIPTS = {
    "classic": lambda root: ImageFolder(root, CLASSIC),
    "trivial_augment": _trivial_augment,
    "timm": _timm,
    "validation": lambda root: ImageFolder(root, t.Compose([t.Resize(256), t.CenterCrop(224), *FLOATS])),
    "own_dataset": lambda root: Photos(root, CLASSIC),
    "nothing_to_fuse": lambda root: Photos(root, lambda image: CLASSIC(image)),
}


class Model(Steps):
    def __init__(self, checks):
        super().__init__(int)
        self.checks, self.sums = checks, []

    def training_step(self, batch):
        if self.checks:
            self.sums.append([(x.dtype, x.stride(), zlib.crc32(x.numpy().tobytes())) for x in batch])
        return self.layer(batch[0][:, 0, 0, :4]).sum()


def _run(name, work, ours, checks=False, **options):
    seed_everything(0, workers=True, verbose=False)
    loader = DataLoader(SCRIPTS[name](work / "photos"), 64, True, num_workers=2, persistent_workers=True)
    model = Model(checks)
    return timed_fit(model, loader, callbacks=[PrefetchCallback(report=False)] * ours, **options), model.sums


def measure(name, work, ours):
    torch.set_num_threads(1)
    stock, fused = (_run(name, work, side, True, limit_train_batches=3)[1] for side in (False, True))
    assert stock and stock == fused, "the batches differ"
    return _run(name, work, ours, epochs=3)[0]
