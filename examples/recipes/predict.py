"""Label the JPEG files below `new_photos` with the checkpoint of `resume.py`."""

from pathlib import Path

import lightning as L
import torch
from classifier import Classifier

from lit_prefetch import PrefetchDataModule
from lit_prefetch.datasets import ImageFolder, ImageRecords
from lit_prefetch.images import CenterCrop, Normalize


class Labeller(Classifier):
    def predict_step(self, batch):
        images, _ = batch
        return self.net(images).argmax(1)


if __name__ == "__main__":
    classes = ImageFolder("photos/train").classes
    paths = sorted(path for path in Path("new_photos").rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = ImageRecords([(path, -1) for path in paths], CenterCrop(224))
    data = PrefetchDataModule(predict=photos, batch_size=64, device_transform=Normalize())
    batches = L.Trainer(devices=1).predict(Labeller(len(classes)), data, ckpt_path="checkpoints/last.ckpt")
    for path, label in zip(paths, torch.cat(batches), strict=True):
        print(path, classes[label])
