"""Train on image folders on the tuned path. Usage: datamodule.py [FOLDER with train/ and val/]"""

import sys
from pathlib import Path

import lightning as L

from lit_prefetch import PrefetchDataModule
from lit_prefetch.app.model import ConvNet
from lit_prefetch.app.shapes import shapes_folder
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import CenterCrop, Normalize, RandomResizedCrop

if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else shapes_folder()
    train = ImageFolder(root / "train", RandomResizedCrop(32, scale=(0.5, 1.0)), cache="1GB")
    val = ImageFolder(root / "val", CenterCrop(32), classes=train.classes)
    data = PrefetchDataModule(train, val, batch_size=64, device_transform=Normalize())
    L.Trainer(max_epochs=2).fit(ConvNet(len(train.classes)), data)
