"""Prepare the loader first, and then wrap it. Start the script with `accelerate launch` or `torchrun`."""

import torch
from accelerate import Accelerator
from classifier import Classifier
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lit_prefetch import Prefetcher

EPOCHS = 10

if __name__ == "__main__":
    accelerator = Accelerator(gradient_accumulation_steps=2)
    train = ImageFolder("photos/train", create_transform(224, is_training=True))
    net = Classifier(len(train.classes)).net
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(train, 64, shuffle=True, num_workers=2))
    loader = Prefetcher(loader, cache="auto", report=True)
    for _ in range(EPOCHS):
        for images, labels in loader:
            with accelerator.accumulate(net):
                accelerator.backward(torch.nn.functional.cross_entropy(net(images), labels))
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
