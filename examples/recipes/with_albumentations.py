"""Pass an albumentations pipeline as it is.

Each sample gets its own repeatable draws, whichever worker loads it.
"""

import albumentations as A
import lightning as L
from albumentations.pytorch import ToTensorV2
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageFolder
from lit_prefetch.images import Normalize

if __name__ == "__main__":
    augment = A.Compose([A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.ColorJitter(), ToTensorV2()])
    train = ImageFolder("photos/train", augment)
    data = PrefetchDataModule(train, batch_size=64, device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Classifier(len(train.classes)), data)
