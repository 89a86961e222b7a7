"""Wrap the loader that the `Trainer` has prepared. `get_eval_dataloader` can be wrapped in the same way."""

import torch
from timm.data import create_transform
from torchvision.datasets import ImageFolder
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

from lit_prefetch import Prefetcher

EPOCHS = 10


class PrefetchingTrainer(Trainer):
    def get_train_dataloader(self):
        return Prefetcher(super().get_train_dataloader(), cache="auto", report=True)


def collate(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


if __name__ == "__main__":
    train = ImageFolder("photos/train", create_transform(224, is_training=True))
    config = ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], num_labels=len(train.classes))
    arguments = TrainingArguments("runs", num_train_epochs=EPOCHS, dataloader_num_workers=2)
    PrefetchingTrainer(ResNetForImageClassification(config), arguments, collate, train).train()
