"""Cut eight views from one decode of each photo.

A view may also be a whole torchvision pipeline. The loss is only a stand-in for your method's.
"""

import lightning as L
import torch
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize, RandomResizedCrop, Views


class Student(Classifier):
    def training_step(self, batch):
        views, _ = batch
        target = self.net(views[0]).detach().softmax(1)
        return sum(torch.nn.functional.cross_entropy(self.net(view), target) for view in views[1:])


if __name__ == "__main__":
    large, small = RandomResizedCrop(224, scale=(0.4, 1)), RandomResizedCrop(96, scale=(0.05, 0.4))
    train = ImageFolder("photos/train", Views([large] * 2 + [small] * 6))
    data = PrefetchDataModule(train, batch_size=64, device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Student(256), data)
