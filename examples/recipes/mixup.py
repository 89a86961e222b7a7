"""Fine-tune with timm's augmentation, MixUp and CutMix.

The mixing runs on the device, ahead of the step.
"""

import lightning as L
from classifier import Classifier
from timm.data import create_transform
from torchvision.transforms import v2

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageFolder

if __name__ == "__main__":
    train = ImageFolder("photos/train", create_transform(224, is_training=True, auto_augment="rand-m9-mstd0.5"))
    val = ImageFolder("photos/val", create_transform(224), classes=train.classes)
    count = len(train.classes)
    mix = v2.RandomChoice([v2.MixUp(num_classes=count), v2.CutMix(num_classes=count)])
    data = PrefetchDataModule(train, val, batch_size=64, device_transform={"train": mix})
    L.Trainer(max_epochs=10).fit(Classifier(count), data)
