"""Lightning's PyTorch profiler and the learning-rate finder work beside the side stream."""

import os

from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.tuner import Tuner

from lit_prefetch import PrefetchDataModule
from lit_prefetch.app.model import ConvNet
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop
from tests.gpu.common import each, photos, trainer


def data():
    splits = ImageFolder(photos(), RandomResizedCrop(64)), ImageFolder("photos", CenterCrop(64))
    return PrefetchDataModule(*splits, batch_size=4, device_transform=Normalize(channels_last=True), report=False)


def profiled():
    trainer(profiler=PyTorchProfiler(".", "profile", profile_memory=True, record_shapes=True), max_epochs=2).fit(
        ConvNet(2), data()
    )
    return not os.path.getsize("fit-profile.txt")


def finds_a_rate():
    Tuner(run := trainer(max_epochs=2)).lr_find(model := ConvNet(2), datamodule=(module := data()), num_training=20)
    run.fit(model, module)


each({"profiler": profiled, "lr_find": finds_a_rate})
