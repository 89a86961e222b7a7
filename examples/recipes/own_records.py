"""Return each image's path or bytes, and leave the decoding to `ImageRecords`.

A plain list of such pairs works too.
"""

from pathlib import Path

import lightning as L
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageRecords, Records
from lit_prefetch.images import Normalize, RandomResizedCrop


class Pets(Records):
    thread_safe = True  # Several threads may call __getitem__ at once.

    def __init__(self):
        self.paths = sorted(Path("photos/train").glob("*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index], int(self.paths[index].parent.name == "dog")


if __name__ == "__main__":
    train = ImageRecords(Pets(), RandomResizedCrop(224), cache="8GB")
    data = PrefetchDataModule(train, batch_size=64, device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Classifier(2), data)
