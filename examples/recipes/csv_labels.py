"""Train on `labels.csv`, which has the columns `id` and `breed`. Each breed is drawn equally often."""

import lightning as L
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageTable
from lit_prefetch.images import Normalize, RandomResizedCrop
from lit_prefetch.samplers import Weighted

if __name__ == "__main__":
    crop = RandomResizedCrop(224)
    train = ImageTable("labels.csv", crop, path="id", label="breed", root="photos/train", suffix=".jpg")
    data = PrefetchDataModule(train, batch_size=64, sampler=Weighted(), device_transform=Normalize())
    L.Trainer(max_epochs=10).fit(Classifier(len(train.classes)), data)
