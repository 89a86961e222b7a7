"""Run this again after SIGTERM or an error, and it goes on to the same weights as an unbroken run.

The dataset and the loader are stock PyTorch.
"""

import sys

import lightning as L
from classifier import Classifier
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lit_prefetch import PrefetchCallback

if __name__ == "__main__":
    train = ImageFolder("photos/train", create_transform(224, is_training=True))
    loader = DataLoader(train, 64, shuffle=True, num_workers=2)
    saving = [ModelCheckpoint("checkpoints", save_last=True), OnExceptionCheckpoint("checkpoints")]
    trainer = L.Trainer(max_epochs=10, callbacks=[PrefetchCallback(resume=True), *saving])
    try:
        trainer.fit(Classifier(len(train.classes)), loader, ckpt_path="last")
    except SIGTERMException:
        sys.exit(143)  # Lightning's own status is 0, which a scheduler takes for a finished job.
